"""`launch.json`: the plan, and what became of every run. Several jobs of one campaign may write it at once."""

import contextlib
import json
import os
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mlhpc.errors import InputError
from mlhpc.formats import versions
from mlhpc.formats.run_folder import LAUNCH_FILE

Document = dict[str, Any]
QUEUED, RUNNING = "queued", "running"
SUCCESS, ABORTED, FAILED, SKIPPED = "success", "aborted", "failed", "skipped"
_LOCK_SECONDS = 30


@dataclass
class Instance:
    index: int
    seed: int
    supervisor: str
    status: str = QUEUED
    stop_reason: str | None = None  # the code of a `StopReason`, once the run has ended
    reason: str | None = None
    hosts: list[str] = field(default_factory=list)
    log: str | None = None  # where it was put, relative to the launch's folder
    run_start: float | None = None  # Unix time
    seconds: float | None = None
    epochs: int | None = None
    eval_metric: float | None = None
    ran_its_course: bool = False  # to the target or to its last epoch
    interrupted: bool = False  # by a stop, or the loss of its node or supervisor: no fault of its own
    resumes: int = 0
    wall_seconds: float | None = None  # for which its latest attempt held a slot

    @property
    def is_open(self) -> bool:
        return self.status in (QUEUED, RUNNING)

    def queue_for(self, supervisor: str) -> None:
        self.supervisor, self.status, self.stop_reason, self.reason = supervisor, QUEUED, None, None


def instances(document: Document) -> list[Instance]:
    return [versions.from_fields(Instance, entry) for entry in document["instances"]]


def put(document: Document, changed: Iterable[Instance]) -> None:
    entries = {entry["index"]: entry for entry in document["instances"]}
    entries |= {instance.index: entries.get(instance.index, {}) | vars(instance) for instance in changed}
    document["instances"] = [entries[index] for index in sorted(entries)]


def exists(out: Path) -> bool:
    return os.path.lexists(out / LAUNCH_FILE)


def read(out: Path) -> Document:
    path = out / LAUNCH_FILE
    document = versions.LAUNCH.read(path)
    kinds = {"benchmark": str, "metric": str, "settings": dict, "shape": dict, "supervisors": list, "jobs": list}
    with contextlib.suppress(KeyError, TypeError):
        if all(isinstance(document[key], kind) for key, kind in kinds.items()):
            instances(document)
            return document
    raise InputError(f"{path} was not written by `mlhpc launch`, or has been edited; restore it, or use another folder")


def new(**plan: Any) -> Document:
    return json.loads(json.dumps({**plan, "jobs": [], "supervisors": [], "instances": []}))


@contextlib.contextmanager
def locked(out: Path) -> Iterator[None]:
    """By a folder, as parallel file systems often have no locks. One that stays the same for long is a dead job's."""
    lock, seen, since = out / ".lock", None, time.monotonic()
    while True:
        try:
            lock.mkdir()
            break
        except FileExistsError:
            with contextlib.suppress(FileNotFoundError):
                if seen != (seen := lock.stat().st_mtime_ns):
                    since = time.monotonic()
                elif time.monotonic() - since > _LOCK_SECONDS:
                    lock.rmdir()
            time.sleep(0.05)
    try:
        yield
    finally:
        with contextlib.suppress(FileNotFoundError):
            lock.rmdir()


def write(out: Path, document: Document) -> None:
    versions.LAUNCH.write(out / LAUNCH_FILE, document)


@contextlib.contextmanager
def editing(out: Path) -> Iterator[Document]:
    with locked(out):
        document = read(out)
        yield document
        write(out, document)
