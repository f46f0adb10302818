"""The agent: the small parent of one rank, which is what a launcher really starts.

It sets the rank's affinity and GPUs, reports how the rank ended, and ends it when the supervisor says so. Launchers
differ in all three. It runs as `python -m mlhpc.launch.supervisor.agent SPEC [INDEX SEED SLOT [OVERLAPS]]`. With no run
named, it is a task of the single step, and takes run after run from its slot's note.
"""

import contextlib
import dataclasses
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from types import FrameType

from mlhpc.cluster import gpus, rank_env
from mlhpc.cluster.kernel_caches import cache_variables
from mlhpc.core.distributed import barrier
from mlhpc.errors import MlhpcError
from mlhpc.formats import notes
from mlhpc.formats.control import STOP_SECONDS, JobSpec, RunFiles
from mlhpc.launch.config.layout import Layout
from mlhpc.utils import process


class Agent:
    def __init__(self, spec: JobSpec) -> None:
        self._spec, self._layout = spec, Layout(**spec.layout)
        self._parent = os.getppid()
        self._stopping = False
        self._beat: float | None = None
        self._looked = time.monotonic()
        self._silence = 0.0
        for number in process.STOP_SIGNALS:
            signal.signal(number, self._stop)

    def _stop(self, number: int, frame: FrameType | None) -> None:
        self._stopping = True

    def _must_stop(self, is_root: bool) -> bool:
        """Tell whether to stop. Rank 0 can stop the other ranks, so their agents seldom read the notice."""
        period = self._spec.poll_seconds if is_root else self._spec.lease_seconds / 10
        if time.monotonic() - self._looked >= period:
            passed, self._looked = min(time.monotonic() - self._looked, period + 5), time.monotonic()
            notice = notes.read(self._spec.notice)
            self._silence = self._silence + passed if notice.get("time", self._beat) == self._beat else 0
            self._beat = notice.get("time", self._beat)
            self._stopping |= notice.get("stop", False) or self._silence > self._spec.lease_seconds
        return self._stopping or os.getppid() != self._parent

    def _environment(self, run: RunFiles, slot: int, rank: int) -> dict[str, str]:
        spec, layout = self._spec, self._layout
        first = slot % layout.lanes * layout.depth
        environment = {**(cache_variables() if layout.on_gpus else {}), **os.environ, **spec.env}
        if spec.names_ranks:
            environment |= {"MLHPC_RANK": str(rank), "MLHPC_RANKS": str(layout.ranks), "MLHPC_RUN": str(run.folder)}
        if layout.on_gpus and spec.shares_gpus:
            environment |= gpus.gpu_variables(environment, first, layout.depth)
        share = max(1, (os.cpu_count() or 1) // layout.ranks_per_node)
        share = min(share, layout.cpus_per_rank or share)
        environment[rank_env.CORES_VARIABLE] = str(share)
        if (threads := environment.get("OMP_NUM_THREADS", "")).isdecimal():
            environment["OMP_NUM_THREADS"] = str(min(int(threads), share))
        ticket = barrier.Ticket(
            str(spec.notice), str(run.heartbeat), spec.poll_seconds, spec.heartbeat_seconds, spec.untimed_seconds
        )
        return {**environment, barrier.TICKET_VARIABLE: json.dumps(vars(ticket))}

    def _pin(self, slot: int, rank: int) -> None:
        layout = self._layout
        if self._spec.pins and hasattr(os, "sched_setaffinity"):
            task = slot % layout.lanes * layout.depth + rank % layout.depth
            if cpus := gpus.cpus_of(task, layout.ranks_per_node):
                os.sched_setaffinity(0, cpus)

    def _watch(self, child: subprocess.Popen[bytes], index: int, rank: int, slot_note: Path | None) -> bool:
        """Wait for the rank to end, and return True if it did so by itself."""
        deadline = None
        while not process.ended_within(child, self._spec.poll_seconds):
            withdrawn = slot_note is not None and notes.read(slot_note).get("index", index) != index
            if deadline is None and self._must_stop(rank == 0):
                deadline = time.monotonic() + self._spec.stop_seconds
                child.terminate()
                child.send_signal(signal.SIGCONT)
            if withdrawn or (deadline is not None and time.monotonic() > deadline):
                child.kill()
                process.ended_within(child, STOP_SECONDS)
                return False
        return deadline is None and not self._stopping

    def run(self, index: int, seed: int, slot: int, rank: int, slot_note: Path | None = None) -> int:
        run, fault, status = self._spec.files(index), notes.Note(), 1
        own = self._spec.words.get(str(index), [])
        try:
            with run.output.open("ab") if slot_note else contextlib.nullcontext() as output:
                child = subprocess.Popen(
                    [*self._spec.command, *own, f"out={run.folder}", f"seed={seed}"],
                    env=self._environment(run, slot, rank),
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    close_fds=False,  # MPI's process manager hands its socket down
                    preexec_fn=process.on_parent_death(signal.SIGKILL),
                )
        except (OSError, ValueError) as error:
            fault = {"text": f"could not be started: {error}", "status": None}
        else:
            by_itself = self._watch(child, index, rank, slot_note)
            status = 1 if child.returncode is None else child.returncode
            if by_itself and status:
                fault = {"text": process.ending(status), "status": status}
        if fault and not notes.read(run.fault):
            notes.write(run.fault, {**fault, "text": f"rank {rank} (on {socket.gethostname()}) {fault['text']}"})
        process.kill_descendants(os.getpid())
        if rank == 0:
            notes.write(run.done, {"status": status})
        return status if status >= 0 else 128 - status

    def run_once(self, index: int, seed: int, slot: int, overlaps: int = 0) -> int:
        if overlaps:
            self._spec = dataclasses.replace(self._spec, shares_gpus=True, pins=True)
        rank = rank_env.discover().rank
        self._pin(slot, rank)
        return self.run(index, seed, slot, rank)

    def serve(self) -> int:
        node = self._spec.hosts.index(os.environ["SLURMD_NODENAME"])
        slot, rank = self._layout.locate(node, int(os.environ["SLURM_LOCALID"]))
        self._pin(slot, rank)
        note, last = self._spec.slot_note(slot), None
        while not self._must_stop(rank == 0) and not (order := notes.read(note)).get("leave"):
            if order.get("index") not in (None, last):
                last = order["index"]
                self.run(last, order["seed"], slot, rank, note)
            time.sleep(self._spec.poll_seconds)
        return 0


def main(words: list[str]) -> int:
    process.adopt_orphans()
    try:
        agent = Agent(JobSpec.read(Path(words[0])))
        return agent.run_once(*map(int, words[1:])) if words[1:] else agent.serve()
    except MlhpcError as error:
        print(f"mlhpc: error: {error} [on {socket.gethostname()}]", file=sys.stderr)
        return error.exit_status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
