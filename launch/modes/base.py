"""What every kind of launch can do: plan itself, submit itself to Slurm, run, and report its status."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from mlhpc.errors import InputError, MlhpcError
from mlhpc.formats.launch_record import Document
from mlhpc.launch.backends import batch, requeue
from mlhpc.launch.config.layout import Machine
from mlhpc.launch.config.request import Request
from mlhpc.launch.config.settings import THROUGHPUT, Say
from mlhpc.launch.modes.plan import Plan
from mlhpc.launch.supervisor.loop import Stop
from mlhpc.submission import Result
from mlhpc.utils import files
from mlhpc.utils.text import counted

if TYPE_CHECKING:
    from mlhpc.launch.modes.stage import Stage


@dataclass(frozen=True)
class Ending:
    """How a launch command has ended."""

    out: Path
    ok: bool
    results: list[Result] = field(default_factory=list)
    jobs: list[str] = field(default_factory=list)  # that it has submitted
    wants_report: bool = False


class Mode(ABC):
    """A kind of launch. `plan` comes first, and then either `submit` or `run`."""

    command: str | None = None  # the word after `mlhpc launch`, where that is not the request's metric
    overall: Plan  # for all its runs together, or for its largest size

    def __init__(self, request: Request, say: Say) -> None:
        self.request, self.say = request, say

    @abstractmethod
    def plan(self, machine: Machine) -> None:
        """Lay out the runs, and refuse what is known to fail. No file is changed."""

    @abstractmethod
    def stages(self) -> list["Stage"]:
        """Return the parts that run one after another, each under a supervisor of its own."""

    @abstractmethod
    def submit(self, after: Sequence[str]) -> tuple[Path, list[str]]:
        """Submit the launch to run `after` those jobs, and return its folder and the ids of its own."""

    @abstractmethod
    def run(self, stop: Stop) -> Ending:
        """Make the runs on the nodes at hand."""

    @staticmethod
    @abstractmethod
    def holds(out: Path) -> bool:
        """Tell whether a folder holds a launch of this kind."""

    @staticmethod
    @abstractmethod
    def has_result(out: Path) -> bool:
        """Tell whether the launch in a folder has given what it was for, such as a score."""

    @staticmethod
    @abstractmethod
    def status(out: Path) -> Document:
        """Return how the launch in a folder is going."""

    def record_refusal(self, error: MlhpcError) -> None:  # noqa: B027
        """Record for `mlhpc status` that a submitted job ended before its first run."""

    def summary(self) -> str:
        request, layout = self.request, self.overall.layout
        runs = counted(self.overall.runs, "instance" if request.metric == THROUGHPUT else "run")
        *smaller, largest = sorted(request.launch.ranks)
        ranks = ", then ".join([*map(str, smaller), counted(largest, "rank")])
        nodes = counted(layout.nodes, "node")
        if request.launch.spare_nodes:
            nodes += f" and {counted(request.launch.spare_nodes, 'spare')}"
        return f"{runs} of {request.description.name} with {ranks} each, {layout.slots} at a time on {nodes}"

    def jobs(self) -> list["Mode"]:
        """Return the parts that each have a batch script of their own."""
        return [self]

    def arguments(self) -> list[str]:
        """Return the arguments with which a batch script calls `mlhpc`."""
        return ["launch", self.command or self.request.metric, self.request.description.name]

    def script(self, array: int | None = None) -> str:
        plan = self.overall
        return batch.render(plan.request, plan.machine, plan.layout, self.arguments(), self.summary(), array)

    def _send(self, out: Path, after: Sequence[str]) -> str:
        job = batch.submit(self.script(), out, self.request, self.say, after)
        self.say(f"job {job}: {self.summary()}")
        return job

    def _requeue(self, stop: Stop) -> bool:
        """Requeue the job if Slurm has warned of its time limit. The score and the report wait for the last job."""
        if not (self.request.launch.requeues and stop.is_warning):
            return False
        if not any(stage.is_unfinished() for stage in self.stages()):
            return False
        return requeue.again(self.request, [home for stage in self.stages() for home in stage.homes()], self.say)


def withdraw(file: Path) -> None:
    """Remove the only file of a job that Slurm has refused, so that the same `out` serves the corrected command."""
    file.unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        file.parent.rmdir()


@contextlib.contextmanager
def undone_if_refused(file: Path) -> Iterator[None]:
    """Put a file back as it was if the job that it announces is refused."""
    before = file.read_text(encoding="utf-8") if file.exists() else None
    try:
        yield
    except InputError:
        if before is None:
            withdraw(file)
        else:
            files.write_text(file, before)
        raise
