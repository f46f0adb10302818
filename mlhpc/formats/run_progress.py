"""What a run is doing now. Rank 0 prints it and keeps it in a note, from which `mlhpc status` reads it."""

import time
from dataclasses import asdict, dataclass, field
from pathlib import Path

from mlhpc.formats import notes
from mlhpc.formats.versions import from_fields
from mlhpc.utils.text import duration, number

PREPARING, WARMING_UP, STAGING, WAITING = "preparing", "warming up", "staging", "waiting to start"
TRAINING, VALIDATING, SAVING = "training", "validating", "saving"


@dataclass
class RunProgress:
    benchmark: str = ""
    phase: str = PREPARING
    epoch: int | None = None  # counted from 1; None until training begins
    max_epochs: int | None = None
    step: int = 0  # of this epoch
    steps_per_epoch: int = 0
    train_loss: float | None = None  # of the latest update
    lr: float | None = None
    samples_per_second: float | None = None
    epoch_seconds_left: float | None = None
    seconds_left: float | None = None  # until max_epochs or max_steps; the target may come sooner
    time: float = field(default_factory=time.time)  # when this was written

    def write(self, path: Path) -> None:
        notes.write(path, {**asdict(self), "time": time.time()})

    @classmethod
    def read(cls, path: Path) -> "RunProgress | None":
        note = notes.read(path)
        return from_fields(cls, note) if note else None

    def __str__(self) -> str:
        if self.epoch is None:
            return self.phase
        place = f"step {self.step}/{self.steps_per_epoch}" if self.phase == TRAINING else self.phase
        parts = [f"epoch {self.epoch}/{self.max_epochs}", place]
        if self.train_loss is not None:
            parts.append(f"loss {self.train_loss:.4g}")
        if self.lr is not None:
            parts.append(f"lr {self.lr:.3g}")
        if self.samples_per_second is not None:
            parts.append(f"{number(self.samples_per_second)} samples/s")
        if self.epoch_seconds_left:
            in_epoch, in_all = duration(self.epoch_seconds_left, 2), duration(self.seconds_left, 2)
            parts.append(f"{in_epoch} left in the epoch, at most {in_all} in the run")
        elif self.seconds_left:
            parts.append(f"at most {duration(self.seconds_left, 2)} left in the run")
        return "  ".join(parts)
