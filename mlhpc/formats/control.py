"""The working files through which a supervisor directs the agents of its ranks."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mlhpc.errors import RunError

FORMAT = 3
OPEN_BARRIERS = {"staged": 0, "ready": 0}  # the `barriers` of a notice under which no run waits for another
SPEC_FILE = "job-spec.json"
SITE_VARIABLE = "MLHPC_SITE_ENV"  # site.env as JSON, for the tasks that read no job spec
STOP_SECONDS = 20  # for a run to save and leave once asked; Slurm's own KillWait is usually 30


def control_folder(out: Path, supervisor: str) -> Path:
    return out / ".control" / supervisor


def notice_file(out: Path, supervisor: str) -> Path:
    """Return the supervisor's note, which has its `time`, when the `barriers` open, and whether to `stop`."""
    return control_folder(out, supervisor) / "notice"


class RunFiles:
    """What a launch keeps in the folder of a run."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.output = folder / "output.txt"
        self.heartbeat = folder / ".heartbeat"  # from rank 0
        self.fault = folder / ".fault"  # from the agent of the first rank to fail
        self.done = folder / ".done"  # from rank 0's agent

    def create(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        self.output.touch()
        for note in (self.heartbeat, self.fault, self.done):
            note.touch()
            os.truncate(note, 0)  # an attempt that is being resumed has left its own


def run_files(out: Path, index: int) -> RunFiles:
    return RunFiles(out / "runs" / str(index))


@dataclass(frozen=True)
class JobSpec:
    """All that an agent needs to start its rank."""

    out: str
    supervisor: str
    command: list[str]  # of a rank, without its run's own words, folder and seed
    env: dict[str, str]
    layout: dict[str, Any]
    hosts: list[str]
    names_ranks: bool  # no launcher tells the ranks of a run which they are
    shares_gpus: bool  # no launcher divides a node's GPUs among the runs
    pins: bool  # no launcher sets the ranks' CPU affinity
    poll_seconds: float
    heartbeat_seconds: float
    lease_seconds: float  # of the supervisor's silence, after which the runs go on without it
    untimed_seconds: float
    stop_seconds: float
    # By index, for the runs that have words of their own, or a folder other than `out`/runs/<index>.
    words: dict[str, list[str]] = field(default_factory=dict)
    folders: dict[str, str] = field(default_factory=dict)

    def files(self, index: int) -> RunFiles:
        own = self.folders.get(str(index))
        return RunFiles(Path(own)) if own else run_files(Path(self.out), index)

    @property
    def folder(self) -> Path:
        return control_folder(Path(self.out), self.supervisor)

    @property
    def path(self) -> Path:
        return self.folder / SPEC_FILE

    @property
    def notice(self) -> Path:
        return notice_file(Path(self.out), self.supervisor)

    def slot_note(self, slot: int) -> Path:
        return self.folder / f"slot-{slot}"

    def write(self) -> None:
        self.path.write_text(json.dumps({"format": FORMAT, **vars(self)}))

    @classmethod
    def read(cls, path: Path) -> "JobSpec":
        try:
            document = json.loads(path.read_bytes())
        except OSError as error:
            raise RunError(f"cannot read {path}: {error.strerror}; every node must see the launch's out") from None
        if document.pop("format") != FORMAT:
            raise RunError("the ranks and the supervisor have different versions of mlhpc; install the same")
        return cls(**document)
