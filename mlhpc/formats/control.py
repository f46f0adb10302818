"""What a supervisor leaves for its keepers, and where the two meet."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mlhpc.errors import RunError

FORMAT = 2
STOP_SECONDS = 20  # for a run to save and leave once asked; Slurm's own KillWait is usually 30


def control_folder(out: Path, supervisor: str) -> Path:
    return out / ".control" / supervisor


def notice_file(out: Path, supervisor: str) -> Path:
    """The supervisor's note: its `time`, the `gates`, and whether to `stop`."""
    return control_folder(out, supervisor) / "notice"


class RunFiles:
    def __init__(self, out: Path, index: int) -> None:
        self.folder = out / "runs" / str(index)
        self.output = self.folder / "output.txt"
        self.pulse = self.folder / ".pulse"  # from rank 0
        self.fault = self.folder / ".fault"  # from the keeper of the first rank to fail
        self.done = self.folder / ".done"  # from rank 0's keeper

    def create(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        for path in (self.output, self.pulse, self.fault, self.done):
            path.touch()
        for note in (self.pulse, self.fault, self.done):
            os.truncate(note, 0)  # those of an attempt that is being resumed


@dataclass(frozen=True)
class Orders:
    out: str
    supervisor: str
    command: list[str]  # of a rank, but for its run's own words, folder and seed
    env: dict[str, str]
    layout: dict[str, Any]
    hosts: list[str]
    names_ranks: bool  # no launcher tells the ranks of a run which they are
    shares_gpus: bool  # no launcher divides a node's GPUs among the runs
    pins: bool
    poll_seconds: float
    pulse_seconds: float
    lease_seconds: float  # of the supervisor's silence, after which the ranks end
    untimed_seconds: float
    stop_seconds: float = STOP_SECONDS
    # By index, for the runs that have words of their own, or belong to another folder than `out`.
    words: dict[str, list[str]] = field(default_factory=dict)
    homes: dict[str, str] = field(default_factory=dict)

    def home(self, index: int) -> Path:
        return Path(self.homes.get(str(index), self.out))

    @property
    def folder(self) -> Path:
        return control_folder(Path(self.out), self.supervisor)

    @property
    def path(self) -> Path:
        return self.folder / "orders.json"

    @property
    def notice(self) -> Path:
        return notice_file(Path(self.out), self.supervisor)

    def slot_note(self, slot: int) -> Path:
        return self.folder / f"slot-{slot}"

    def write(self) -> None:
        self.path.write_text(json.dumps({"format": FORMAT, **vars(self)}))

    @classmethod
    def read(cls, path: Path) -> "Orders":
        try:
            document = json.loads(path.read_bytes())
        except OSError as error:
            raise RunError(f"cannot read {path}: {error.strerror}; every node must see the launch's out") from None
        if document.pop("format") != FORMAT:
            raise RunError("the ranks and the supervisor have different versions of mlhpc; install the same")
        return cls(**document)
