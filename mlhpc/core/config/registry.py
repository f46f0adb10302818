"""Finding benchmarks, ours included, through the entry-point group `mlhpc.benchmarks`."""

import re
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mlhpc.core.config.published import Download, Rates
from mlhpc.core.config.settings import Settings
from mlhpc.errors import InputError, suggest
from mlhpc.rules import OFFICIAL, BenchmarkRules

if TYPE_CHECKING:
    from mlhpc.core.benchmark.base import Benchmark
    from mlhpc.core.benchmark.predictor import Predictor
    from mlhpc.core.data.conversion import Converter
    from mlhpc.core.data.source import DataFormat
    from mlhpc.core.translate.tables import Translator

GROUP = "mlhpc.benchmarks"


@dataclass(frozen=True)
class Description:
    """All that is known of a benchmark without importing torch."""

    name: str
    summary: str
    rules: BenchmarkRules
    settings: type[Settings]
    presets: Path | None  # a folder of YAML files. Without a mini.yaml, that preset is the defaults of `settings`
    batch_size: int  # per rank, where the settings leave it open
    tunable: tuple[str, ...]  # the names under `hparams` that the closed division may change, beside the batch
    data_format: Callable[[], "DataFormat"]  # these two import late
    benchmark: Callable[[], "type[Benchmark[Any]]"]
    translator: Callable[[], "Translator"] | None = None  # of the reference's command lines; imports late too
    base: str | None = None  # the benchmark that this is a changed form of, whose data and config files serve it too
    converter: Callable[[], "Converter"] | None = None  # of its raw data; imports late too
    own_hparams: tuple[str, ...] = ()  # the names under `hparams` that a plug-in adds
    downloads: tuple[Download, ...] = ()  # the first is the advised one
    rates: Rates | None = None
    predictor: Callable[[], "type[Predictor[Any]]"] | None = None  # what `mlhpc.load` gives; imports late too

    @property
    def official(self) -> bool:
        return OFFICIAL.get(self.name) == self.rules

    @property
    def preset_names(self) -> list[str]:
        names = {Settings.preset, *(path.stem for path in (self.presets.glob("[!._]*.yaml") if self.presets else ()))}
        return sorted(names, key=lambda name: (int(re.sub(r"\D", "", name) or 0), name))


def names() -> list[str]:
    return sorted({entry.name for entry in entry_points(group=GROUP)})


def cause(error: BaseException) -> str:
    """Say what went wrong in a plug-in's code, and where, on one line."""
    if isinstance(error, InputError):
        return str(error)
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
    where = f" in {frames[-1].filename}, line {frames[-1].lineno}" if frames else ""
    return f"{type(error).__name__}{where}: {' '.join(str(error).split())}"


def _origin(entry: EntryPoint) -> str:
    return f"{entry.value}, of the package {entry.dist.name}" if entry.dist else entry.value


def _load(entry: EntryPoint) -> Description:
    try:
        description = entry.load()
    except (Exception, SystemExit) as error:
        problem = cause(error)
    else:
        if not isinstance(description, Description):
            problem = "that is not what mlhpc.define or mlhpc.derive returns"
        elif description.name != entry.name:
            problem = f"it calls itself {description.name}, and its entry point must have the same name"
        else:
            return description
    raise InputError(f"the plug-in {entry.name} ({_origin(entry)}) is broken: {problem}; fix it, or uninstall it")


def _claims(name: str) -> tuple[list[EntryPoint], list[EntryPoint]]:
    """Return the entry points that count for a name, and those that a built-in benchmark shadows."""
    entries = list(entry_points(group=GROUP, name=name))
    ours = [entry for entry in entries if entry.value.startswith("mlhpc.")][:1]
    return ours or entries, [entry for entry in entries if ours and entry.value != ours[0].value]


def find(name: str) -> Description:
    """Return the installed benchmark of that name."""
    entries, _ = _claims(name)
    if not entries:
        raise InputError(f"unknown benchmark {name!r}; {suggest(name, names())}")
    if len({entry.value for entry in entries}) > 1:
        origins = "; ".join(sorted(map(_origin, entries)))
        raise InputError(f"several plug-ins are named {name} ({origins}); rename or uninstall all but one")
    return _load(entries[0])


def survey() -> tuple[list[Description], list[tuple[str, str]]]:
    """Return the benchmarks that load, and the name and fault of each that does not."""
    sound, broken = [], []
    for name in names():
        try:
            sound.append(find(name))
        except InputError as error:
            broken.append((name, str(error)))
        for entry in _claims(name)[1]:
            broken.append((name, f"the plug-in {name} ({_origin(entry)}) is ignored, as that name is taken; rename it"))
    return sound, broken
