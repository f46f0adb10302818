"""Starting and ending one run under each kind of site. Runs never share a launcher that one's failure could end."""

import contextlib
import dataclasses
import os
import shutil
import signal
import subprocess
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path

from mlhpc.cluster import slurm
from mlhpc.errors import InputError
from mlhpc.formats import notes
from mlhpc.formats.control import STOP_SECONDS, Orders, RunFiles
from mlhpc.launch.backends import commands
from mlhpc.launch.config.layout import Layout, Machine
from mlhpc.launch.config.request import Request
from mlhpc.utils import process

_STRAGGLER_SECONDS = 10  # after one task of a doctor has ended, for the others to do so


class Handle(ABC):
    """A run that has been started."""

    @abstractmethod
    def status(self) -> int | None:
        """The launcher's exit status, once it has one. It does not tell whether the run succeeded."""

    @abstractmethod
    def end(self) -> None:
        """Have the launcher end the run now."""

    @abstractmethod
    def abandon(self) -> None:
        """Do what can be done about a launcher that will not."""


class Processes(Handle):
    def __init__(
        self,
        starts: Sequence[tuple[list[str], Mapping[str, str]]],
        output: Path,
        gently: bool,
        errors: Path | None = None,
    ) -> None:
        self._gently, self._children = gently, list[subprocess.Popen[bytes]]()
        with output.open("ab") as stream, errors.open("ab") if errors else contextlib.nullcontext(stream) as apart:
            try:
                for words, environment in starts:
                    # In a session of its own, Ctrl-C reaches only the supervisor, which stops the runs in order.
                    child = subprocess.Popen(
                        words,
                        env=environment,
                        stdin=subprocess.DEVNULL,
                        stdout=stream,
                        stderr=apart,
                        start_new_session=True,
                        preexec_fn=process.on_parent_death(signal.SIGTERM),
                    )
                    self._children.append(child)
            except OSError:
                self.abandon()
                raise

    def status(self) -> int | None:
        statuses = [child.poll() for child in self._children]
        return None if None in statuses else next(filter(None, statuses), 0)

    def end(self) -> None:
        if not self._gently:
            self.abandon()
        for child in self._children:
            child.terminate()
            child.send_signal(signal.SIGCONT)

    def abandon(self) -> None:
        for child in self._children:
            if child.poll() is None:
                if os.path.basename(str(child.args[0])) != "srun":  # type: ignore[index]  # its helper cancels the step
                    process.kill_descendants(child.pid)
                child.kill()


class _Seated(Handle):
    """A run in a slot of the one step."""

    def __init__(self, step: Handle, note: Path, run: RunFiles) -> None:
        self._step, self._note, self._run = step, note, run

    def status(self) -> int | None:
        status = notes.read(self._run.done).get("status", self._step.status())
        if status is not None:
            self.end()  # for the ranks other than the first
        return status

    def end(self) -> None:
        notes.write(self._note, {"index": None})

    abandon = end


class Starter:
    """For site=local: the supervisor starts the ranks' keepers itself."""

    per_second = 200.0
    names_ranks, shares_gpus, asks_slurm = True, True, False
    overlaps = False  # Slurm has stopped dividing the nodes among new runs, so their keepers do

    def __init__(self, request: Request, machine: Machine, layout: Layout) -> None:
        self._request, self._layout, self._hosts = request, layout, list(machine.hosts)[: machine.nodes]
        self._environment = commands.environment(request.site)
        self.slots = len(self._hosts) // layout.width * layout.lanes  # spares included

    @property
    def pins(self) -> bool:
        return self._request.site.cpu_bind == "cores" or not (self._request.site.cpu_bind or self._layout.on_gpus)

    def hosts_of(self, slot: int) -> list[str]:
        return self._hosts[self._layout.nodes_of(slot)]

    def command(self, orders: Path, index: int, seed: int, slot: int) -> list[str]:
        return [*commands.keeper(self._request), str(orders), str(index), str(seed), str(slot)]

    def start(self, orders: Orders, run: RunFiles, index: int, seed: int, slot: int) -> Handle:
        words, ranks = self.command(orders.path, index, seed, slot), self._layout.ranks
        own = [{"MLHPC_RANK": str(rank), "MLHPC_RANKS": str(ranks)} for rank in range(ranks)]
        return Processes([(words, {**self._environment, **names}) for names in own], run.output, gently=False)

    def one_task_each(self, hosts: Sequence[str]) -> list[str]:
        """The words that start a program once on each of these nodes."""
        return []

    def lost_hosts(self) -> set[str]:
        return set()

    def close(self) -> None:
        pass


class _Launched(Starter):
    per_second = 20.0  # each is a request to Slurm's controller, or a login to every node
    names_ranks = False

    def start(self, orders: Orders, run: RunFiles, index: int, seed: int, slot: int) -> Handle:
        return Processes([(self.command(orders.path, index, seed, slot), self._environment)], run.output, gently=True)


class _Mpiexec(_Launched):
    def __init__(self, request: Request, machine: Machine, layout: Layout) -> None:
        super().__init__(request, machine, layout)
        path = os.pathsep.join([self._environment.get("PATH", ""), str(Path(sys.executable).parent)])
        program = shutil.which(request.site.mpiexec, path=path)
        if program is None:
            raise InputError(f"site=mpi needs {request.site.mpiexec}; load an MPI, or name it with site.mpiexec")
        try:
            said = subprocess.run([program, "--version"], capture_output=True, stdin=subprocess.DEVNULL, timeout=60)
        except (OSError, subprocess.SubprocessError) as error:
            raise InputError(f"{program} does not work: {error}") from None
        self._program, self._version = program, (said.stdout + said.stderr).decode(errors="replace")

    def command(self, orders: Path, index: int, seed: int, slot: int) -> list[str]:
        words = commands.mpiexec(self._version, self._request.site, self._layout, self.hosts_of(slot))
        return [self._program, *words, *super().command(orders, index, seed, slot)]

    def one_task_each(self, hosts: Sequence[str]) -> list[str]:
        spread = dataclasses.replace(self._layout, ranks=len(hosts), width=len(hosts))
        return [self._program, *commands.mpiexec(self._version, self._request.site, spread, hosts)]


class _Steps(_Launched):
    shares_gpus, pins, asks_slurm = False, False, True

    def command(self, orders: Path, index: int, seed: int, slot: int) -> list[str]:
        layout, overlap = self._layout, self.overlaps
        words = commands.srun(self._request, layout, self.hosts_of(slot), layout.depth, f"run-{index}", overlap)
        return [*words, "--kill-on-bad-exit=1", *super().command(orders, index, seed, slot), *["1"] * overlap]

    def one_task_each(self, hosts: Sequence[str]) -> list[str]:
        """It overlaps, so that a task which cannot be ended holds nothing that the runs need."""
        words = commands.srun(self._request, self._layout, hosts, 1, "doctor", overlap=True)
        return [*words, "--kill-on-bad-exit=0", "--no-kill", f"--wait={_STRAGGLER_SECONDS}"]

    def lost_hosts(self) -> set[str]:
        lost = set(self._hosts) - set(slurm.job_hosts(slurm.job_id() or "") or self._hosts)
        # Slurm never frees the CPUs of the steps that were running as the job lost a node.
        self.overlaps |= bool(lost) and not self._request.site.single_step
        return lost


class _OneStep(_Steps):
    per_second = Starter.per_second
    names_ranks = shares_gpus = True
    _step: Handle | None = None
    _notes: Sequence[Path] = ()

    def command(self, orders: Path, index: int, seed: int, slot: int) -> list[str]:
        layout = self._layout
        hosts = self._hosts[: self.slots // layout.lanes * layout.width]
        words = commands.srun(self._request, layout, hosts, layout.lanes * layout.depth, "runs")
        return [*words, "--kill-on-bad-exit=0", "--no-kill", *commands.keeper(self._request), str(orders)]

    def start(self, orders: Orders, run: RunFiles, index: int, seed: int, slot: int) -> Handle:
        if self._step is None:
            self._notes = [orders.slot_note(each) for each in range(self.slots)]
            for note in self._notes:
                note.touch()
            starts = [(self.command(orders.path, index, seed, slot), self._environment)]
            self._step = Processes(starts, Path(orders.out, commands.STEP_OUTPUT), gently=True)
        if not notes.write(self._notes[slot], {"index": index, "seed": seed}):
            raise OSError(f"cannot write {self._notes[slot]}")
        return _Seated(self._step, self._notes[slot], run)

    def close(self) -> None:
        if (step := self._step) is not None:
            for note in self._notes:
                notes.write(note, {"index": None, "leave": True})
            for action in (step.end, step.abandon):
                if not process.comes_true(lambda: step.status() is not None, STOP_SECONDS / 4):
                    action()


def choose(request: Request, machine: Machine, layout: Layout) -> Starter:
    site = request.site
    kind = {"local": Starter, "mpi": _Mpiexec, "slurm": _OneStep if site.single_step else _Steps}[site.kind]
    if site.kind == "slurm" and shutil.which("srun") is None:
        raise InputError("site=slurm needs srun, which is not on the PATH")
    return kind(request, machine, layout)
