"""`launch.json`: the plan of a launch, and what became of every run. Several jobs may write it at once."""

import contextlib
import dataclasses
import os
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from mlhpc.errors import InputError
from mlhpc.formats import versions
from mlhpc.formats.run_folder import LAUNCH_FILE

Document = dict[str, Any]
T = TypeVar("T", bound="_Stored")
QUEUED, RUNNING = "queued", "running"
SUCCESS, ABORTED, FAILED, SKIPPED = "success", "aborted", "failed", "skipped"
SETTINGS_FILE = "launch.yaml"
_LOCK_SECONDS = 30


@dataclass
class _Stored:
    """An object in the file. Its fields are its keys, and any keys that a later release has added survive an edit."""

    unknown: Document = field(default_factory=dict, kw_only=True, repr=False)

    @classmethod
    def read(cls: type[T], stored: Document) -> T:
        names = {entry.name for entry in dataclasses.fields(cls)} - {"unknown"}
        unknown = {key: value for key, value in stored.items() if key not in names}
        return versions.from_fields(cls, {**stored, "unknown": unknown})

    def document(self) -> Document:
        return {key: value for key, value in vars(self).items() if key != "unknown"} | self.unknown


@dataclass
class Instance(_Stored):
    index: int
    seed: int
    supervisor: str
    status: str = QUEUED
    stop_reason: str | None = None  # the code of a `StopReason`, once the run has ended
    reason: str | None = None
    hosts: list[str] = field(default_factory=list)
    log: str | None = None  # where it was filed, relative to the launch's folder
    run_start: float | None = None  # Unix time
    seconds: float | None = None
    epochs: int | None = None
    eval_metric: float | None = None
    ran_its_course: bool = False  # to the target or to its last epoch
    interrupted: bool = False  # by a stop, or by the loss of its node or supervisor
    resumes: int = 0
    wall_seconds: float | None = None  # for which its latest attempt held a slot

    @property
    def is_open(self) -> bool:
        return self.status in (QUEUED, RUNNING)

    @property
    def missed_target(self) -> bool:
        """Tell whether it did all its work without converging, so that its time is still of use."""
        return self.ran_its_course and self.status == ABORTED

    def queue_for(self, supervisor: str) -> None:
        self.supervisor, self.status, self.stop_reason, self.reason = supervisor, QUEUED, None, None


@dataclass
class SupervisorEntry(_Stored):
    """One process that has supervised runs of the launch."""

    name: str
    job: str | None
    restart: int  # how often that job had been requeued
    runs: int  # that it set out to make
    host: str
    pid: int
    began: float
    lease: float  # the seconds of silence after which it counts as lost
    array: str | None = None  # the id of its job array
    of: int = 1  # the jobs in that array
    works_from: str | None = None  # the folder of its grid, relative to the launch's
    ended: float | None = None
    stopped: str | None = None  # why, if a signal stopped it
    refused: str | None = None  # why, if it found a fault before its first run
    requeued: bool = False


@dataclass
class LaunchRecord(_Stored):
    benchmark: str
    metric: str
    shape: Document  # the ranks and nodes of a run
    settings: Document  # what all runs have in common, by dotted key
    jobs: list[str]
    supervisors: list[SupervisorEntry]
    instances: list[Instance]
    rules: str | None = None
    trial: bool | None = None
    trial_because: list[str] | None = None
    deviations: list[Document] | None = None
    global_batch_size: int | None = None
    system: Document | None = None
    gate: Document | None = None  # when the start barrier opened, and for how many instances
    doctor: Document | None = None  # the result of the health check
    score: Document | None = None
    refusal: Document | None = None  # the job that ended before it could supervise, and the reason
    start: Document | None = None  # the commands that started the first run, and the ranks that a node had room for

    def put(self, changed: Iterable[Instance]) -> None:
        """Add the instances, or replace those that have the same index."""
        by_index = {instance.index: instance for instance in (*self.instances, *changed)}
        self.instances = [by_index[index] for index in sorted(by_index)]

    def document(self) -> Document:
        document = {key: value for key, value in super().document().items() if value is not None}
        return document | {key: [entry.document() for entry in document[key]] for key in ("supervisors", "instances")}


def exists(out: Path) -> bool:
    return os.path.lexists(out / LAUNCH_FILE)


def read(out: Path) -> LaunchRecord:
    path = out / LAUNCH_FILE
    document = versions.LAUNCH.read(path)
    kinds = {"benchmark": str, "metric": str, "settings": dict, "shape": dict, "jobs": list}
    with contextlib.suppress(AttributeError, KeyError, TypeError):
        if all(isinstance(document[key], kind) for key, kind in kinds.items()):
            document["supervisors"] = list(map(SupervisorEntry.read, document["supervisors"]))
            document["instances"] = list(map(Instance.read, document["instances"]))
            return LaunchRecord.read(document)
    raise InputError(f"{path} was not written by `mlhpc launch`, or has been edited; restore it, or use another folder")


def write(out: Path, record: LaunchRecord) -> None:
    versions.LAUNCH.write(out / LAUNCH_FILE, record.document())


@contextlib.contextmanager
def locked(out: Path, name: str = ".lock") -> Iterator[None]:
    """Hold the folder's lock, which is a directory because parallel file systems often have no file locks.

    A lock that stays unchanged for long was left by a dead job, and is broken.
    """
    lock, seen, since = out / name, None, time.monotonic()
    while True:
        try:
            lock.mkdir()
            break
        except FileExistsError:
            with contextlib.suppress(FileNotFoundError):
                if (changed := lock.stat().st_mtime_ns) != seen:
                    seen, since = changed, time.monotonic()
                elif time.monotonic() - since > _LOCK_SECONDS:
                    lock.rmdir()
            time.sleep(0.05)
    try:
        yield
    finally:
        with contextlib.suppress(FileNotFoundError):
            lock.rmdir()


@contextlib.contextmanager
def editing(out: Path) -> Iterator[LaunchRecord]:
    with locked(out):
        record = read(out)
        yield record
        write(out, record)
