"""What the experiments hand to the analysis: times in seconds, with nothing concluded from them yet."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path

from mlhpc.errors import InputError
from mlhpc.formats.timing import Updates
from mlhpc.formats.versions import MEASUREMENTS, from_fields
from mlhpc.utils import files

FILE = "measurements.json"


@dataclass
class CpuShare:
    """The processors that a rank has. It is stored under the key `seat`."""

    host: str
    threads: int
    workers: int
    cores: int  # whole physical cores, once the ranks on its machine have divided them
    cpus: float  # logical ones, divided likewise
    free_cpus: float | None = None  # what other work left of all that it may use


@dataclass
class Rank:
    seat: CpuShare
    updates: Updates
    same_batch: float  # a step on one batch that all ranks work on at once, without all-reduces
    same_batch_on_cores: float  # the same with a thread per core
    read: float  # a sample, straight after the flush
    read_cpu: float


@dataclass
class Lone:
    """The times of the fastest rank, measured while the others wait."""

    threads: list[int]
    steps: list[float]  # on that same batch, for each number of threads
    peak: float  # FLOP/s of dense products in the run's precision, on one core or GPU
    peak_fp32: float
    lanes: int  # float32 values in a vector register
    gpu_idle: float | None = None  # the share of a step in which the GPU runs no kernel


@dataclass
class NetworkTimes:
    gradient_bytes: int
    latency: float  # of a sum over all ranks
    bandwidth: float  # bytes a second that each rank sends in a large one
    within_node: float  # summing the gradients among a node's ranks, where there are several nodes


@dataclass
class Measurements:
    benchmark: str
    site: str
    device: str
    processor: str
    precision: str
    backend: str
    batch_size: int
    accumulation: int
    max_epochs: int
    data: str | None  # None if generated
    cached_because: str | None
    staging: float | None  # seconds on the clock per training sample
    operations: float  # per training sample
    counted: str  # "plain" or "executed"; see operations.py
    ranks: list[Rank]
    lone: Lone
    network: NetworkTimes | None

    @property
    def on_gpu(self) -> bool:
        return self.device != "cpu"

    def write(self, path: Path) -> None:
        files.write_text(path, json.dumps(MEASUREMENTS.stamped(dataclasses.asdict(self)), allow_nan=False) + "\n")


def rank_from(entry: dict) -> Rank:
    parts = {"seat": from_fields(CpuShare, entry["seat"]), "updates": from_fields(Updates, entry["updates"])}
    return from_fields(Rank, entry | parts)


def read(path: Path) -> Measurements:
    document = MEASUREMENTS.read(path)
    try:
        parts = {"ranks": list(map(rank_from, document["ranks"])), "lone": from_fields(Lone, document["lone"])}
        parts["network"] = document["network"] and from_fields(NetworkTimes, document["network"])
        return from_fields(Measurements, document | parts)
    except (KeyError, TypeError):
        raise InputError(f"{path} is damaged; run the assessment again") from None
