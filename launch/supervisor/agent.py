"""The agent: the small parent of one rank, which is what a launcher really starts.

It sets the rank's affinity and GPUs, reports how the rank ended, and ends it when the supervisor says so. Launchers
differ in all three. If the supervisor is lost with its node, the agent lets a healthy run finish.

It runs as `python -m mlhpc.launch.supervisor.agent SPEC [INDEX SEED SLOT [OVERLAPS]]`. With no run named, it is a task
of the single step, and takes run after run from its slot's note.
"""

import contextlib
import dataclasses
import json
import math
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from types import FrameType

from mlhpc.cluster import cpus, gpus, rank_env
from mlhpc.cluster.kernel_caches import cache_variables
from mlhpc.core.distributed import barrier
from mlhpc.errors import MlhpcError, RunError
from mlhpc.formats import notes
from mlhpc.formats.control import OPEN_BARRIERS, STOP_SECONDS, JobSpec, RunFiles
from mlhpc.launch.config.layout import Layout
from mlhpc.launch.supervisor import on_node
from mlhpc.utils import process
from mlhpc.utils.signals import STOPPED_STATUSES


def _out_word(folder: Path) -> str:
    if "${" not in str(folder):
        return f"out={folder}"
    from mlhpc.core.config import overrides  # late, since a launch has an agent for every rank

    return overrides.words({"out": str(folder)})[0]


class _Silence:
    """Measures how long a note has stayed the same, not counting time in which this process was suspended."""

    def __init__(self) -> None:
        self.seconds, self.written, self._looked = 0.0, None, math.inf

    def update(self, note: notes.Note, period: float) -> None:
        passed, self._looked = min(max(0.0, time.monotonic() - self._looked), period + 5), time.monotonic()
        written = note.get("time", self.written)
        self.seconds, self.written = self.seconds + passed if written == self.written else 0.0, written


class Agent:
    def __init__(self, spec: JobSpec) -> None:
        self._spec, self._layout = spec, Layout(**spec.layout)
        self._parent = os.getppid()
        self._stopping = False
        self._supervisor, self._run_silence, self._looked = _Silence(), _Silence(), time.monotonic()
        for number in process.STOP_SIGNALS:
            signal.signal(number, self._stop)

    def _stop(self, number: int, frame: FrameType | None) -> None:
        self._stopping = True

    @property
    def _is_orphan(self) -> bool:
        return self._supervisor.seconds > self._spec.lease_seconds

    def _must_stop(self, is_root: bool, run: RunFiles | None = None) -> bool:
        """Tell whether to stop. Rank 0 can stop the other ranks, so their agents seldom read the notice."""
        spec = self._spec
        period = spec.poll_seconds if is_root else spec.lease_seconds / 2
        if time.monotonic() - self._looked >= period:
            self._looked, notice = time.monotonic(), notes.read(spec.notice)
            self._supervisor.update(notice, period)
            self._stopping |= notice.get("stop", False)
            if self._is_orphan and notice:  # without one it is the file system that has gone, and nothing is known
                self._stand_in(notice, is_root, run, period)
        return self._stopping or os.getppid() != self._parent

    def _stand_in(self, notice: notes.Note, is_root: bool, run: RunFiles | None, period: float) -> None:
        """Take over from a lost supervisor: open the barriers, and end a run that has no heartbeat."""
        if is_root and not notice.get("barriers", {}).keys() >= OPEN_BARRIERS.keys():
            notes.write(self._spec.notice, {**notice, "barriers": OPEN_BARRIERS})
        if run is not None:
            silence = self._run_silence
            silence.update(notes.read(run.heartbeat), period)
            # To `mlhpc status` a run that has not begun by now is lost too. A single read may see a half-written note.
            self._stopping |= silence.seconds > (self._spec.lease_seconds if silence.written else 3 * period)

    def _environment(self, run: RunFiles, slot: int, rank: int) -> dict[str, str]:
        spec, layout = self._spec, self._layout
        first = slot % layout.lanes * layout.depth
        environment = cache_variables() if layout.on_gpus else {}
        environment |= on_node.rank_environment(spec.env, rank, layout.depth)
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
            if own := cpus.equal_part(task, layout.ranks_per_node):
                os.sched_setaffinity(0, own)

    def _watch(self, child: subprocess.Popen[bytes], index: int, rank: int, slot_note: Path | None) -> bool:
        """Wait for the rank to end, and return True if it did so by itself."""
        deadline = None
        while not process.ended_within(child, self._spec.poll_seconds):
            withdrawn = slot_note is not None and notes.read(slot_note).get("index", index) != index
            if deadline is None and self._must_stop(rank == 0, self._spec.files(index)):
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
                    [*self._spec.command, *own, _out_word(run.folder), f"seed={seed}"],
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
            if by_itself and status not in (0, *STOPPED_STATUSES):
                fault = {"text": process.ending(status), "status": status}
        if fault and not notes.read(run.fault):
            notes.write(run.fault, {**fault, "text": f"rank {rank} (on {socket.gethostname()}) {fault['text']}"})
        process.kill_descendants(os.getpid())
        if rank == 0:
            notes.write(run.done, {"status": status})
        if status in STOPPED_STATUSES:  # at a failure the launcher would kill the ranks that are still saving
            return 0
        return status if status >= 0 else 128 - status

    def run_once(self, index: int, seed: int, slot: int, overlaps: int = 0) -> int:
        if overlaps:
            self._spec = dataclasses.replace(self._spec, shares_gpus=True, pins=True)
        place = rank_env.discover()
        if place.size != self._layout.ranks:
            raise RunError(
                f"the launch asked for {self._layout.ranks} ranks, but this process is one of {place.size} "
                f"({place.source or 'no known launcher has set its rank'}); check the launcher and its arguments"
            )
        self._pin(slot, place.rank)
        return self.run(index, seed, slot, place.rank)

    def serve(self) -> int:
        node = self._spec.hosts.index(os.environ["SLURMD_NODENAME"])
        slot, rank = self._layout.locate(node, int(os.environ["SLURM_LOCALID"]))
        self._pin(slot, rank)
        note, last = self._spec.slot_note(slot), None
        while not (self._must_stop(rank == 0) or self._is_orphan or (order := notes.read(note)).get("leave")):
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
