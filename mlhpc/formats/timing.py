"""Timed training steps: what each rank records of them, and the figures that follow for the whole run."""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mlhpc.formats import versions

TIMING_FILE = "timing.json"


@dataclass
class Updates:
    """One rank's training, with an entry for each optimiser update. The four times are seconds, and add up to it."""

    wait: list[float] = field(default_factory=list)  # for batches
    passes: list[float] = field(default_factory=list)  # forward and backward, and the loop around them
    optimizer: list[float] = field(default_factory=list)
    exchange: list[float] = field(default_factory=list)  # in collectives, which includes waiting for later ranks
    samples: list[float] = field(default_factory=list)
    load: list[float] = field(default_factory=list)  # elements in the batches


@dataclass(frozen=True)
class Timing:
    """The figures of all ranks together. A step is one batch on every rank."""

    ranks: int
    nodes: int
    steps: int
    seconds: float
    samples_per_second: float
    samples_per_second_per_device: float
    step_seconds: float
    step_seconds_spread: float | None  # the standard deviation, which needs two updates
    noise: float | None  # how far chance may have moved the rate, as a share of it, at 95% confidence
    data_wait_share: float
    rank_wait_share: float  # in collectives
    slow_nodes: list[dict[str, Any]]  # each with its `host`, its slowest `rank`, and its `slowness` against the rest
    hosts: list[str]
    epoch_samples: int  # between two validations

    def write(self, folder: Path) -> None:
        versions.TIMING.write(folder / TIMING_FILE, dataclasses.asdict(self))

    @classmethod
    def read(cls, folder: Path) -> "Timing":
        return versions.from_fields(cls, versions.TIMING.read(folder / TIMING_FILE))
