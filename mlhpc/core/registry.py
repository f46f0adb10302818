"""Finding benchmarks, ours included, through the entry-point group `mlhpc.benchmarks`."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import entry_points
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mlhpc.core.settings import Settings
from mlhpc.errors import InputError, suggest
from mlhpc.rules import BenchmarkRules

if TYPE_CHECKING:
    from mlhpc.core.benchmark import Benchmark
    from mlhpc.core.data import DataFormat

GROUP = "mlhpc.benchmarks"


@dataclass(frozen=True)
class Description:
    """All that is known of a benchmark without importing torch."""

    name: str
    summary: str
    rules: BenchmarkRules
    settings: type[Settings]
    presets: Path  # a folder of YAML files, mini.yaml among them
    batch_size: int  # per rank, where the settings leave it open
    tunable: tuple[str, ...]  # the names under `hparams` that the closed division may change, beside the batch
    data_format: Callable[[], "DataFormat"]  # these two import late
    benchmark: Callable[[], "type[Benchmark[Any]]"]
    translator: Callable[[], Any] | None = None  # of the reference's command lines; imports late too

    @property
    def preset_names(self) -> list[str]:
        names = [path.stem for path in self.presets.glob("[!._]*.yaml")]
        return sorted(names, key=lambda name: (int(re.sub(r"\D", "", name) or 0), name))


def names() -> list[str]:
    return sorted({entry.name for entry in entry_points(group=GROUP)})


def find(name: str) -> Description:
    for entry in entry_points(group=GROUP, name=name):
        return entry.load()
    raise InputError(f"unknown benchmark {name!r}; {suggest(name, names())}")
