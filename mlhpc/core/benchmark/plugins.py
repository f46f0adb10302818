"""Describing a benchmark of one's own, or a changed form of another, in one call and without torch."""

import dataclasses
import inspect
import math
import os
import pkgutil
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args, get_origin

from mlhpc import rules
from mlhpc.core.config import registry, schema
from mlhpc.core.config.registry import Description
from mlhpc.core.config.schema import setting
from mlhpc.core.config.settings import GpuDefaults, Hyperparameters, Settings
from mlhpc.errors import InputError

if TYPE_CHECKING:
    from mlhpc.core.benchmark.base import Benchmark
    from mlhpc.core.data.source import DataFormat

_PLAIN = (bool, int, float, str, Path)
_RISING = {"accuracy", "acc", "auc", "auroc", "dice", "f1", "iou", "miou", "precision", "psnr", "r2", "recall", "ssim"}


@dataclasses.dataclass
class _Hyperparameters(Hyperparameters):
    learning_rate: float = setting(0.001, "the optimiser's learning rate", at_least=0)


@dataclasses.dataclass
class _Settings(Settings):
    hparams: _Hyperparameters = dataclasses.field(default_factory=_Hyperparameters)


def _resolved(name: str, part: Any) -> Any:
    """Return the object itself, which may be given as "module:name" to put off its import."""
    if not isinstance(part, str):
        return part
    try:
        return pkgutil.resolve_name(part)
    except (Exception, SystemExit) as error:
        if isinstance(error, ImportError) and error.name == "torch":
            raise  # a login node may lack it, which is no fault of the plug-in
        raise InputError(f"the plug-in {name} cannot load {part}: {registry.cause(error)}; fix it") from None


def _late_benchmark(name: str, given: "str | type") -> Callable[[], "type[Benchmark[Any]]"]:
    def load() -> "type[Benchmark[Any]]":
        from mlhpc.core.benchmark.base import Benchmark

        found = _resolved(name, given)
        if not (isinstance(found, type) and issubclass(found, Benchmark)):
            raise InputError(f"the plug-in {name} names {given} as its benchmark; that must subclass mlhpc.Benchmark")
        if inspect.isabstract(found):
            raise InputError(f"the plug-in {name}: {given} must define {', '.join(sorted(found.__abstractmethods__))}")
        return found

    return load


def _with_hyperparameters(name: str, settings: type[Settings], own: type | None) -> type[Settings]:
    if own is None:
        return settings
    try:
        bases = (own if dataclasses.is_dataclass(own) else dataclasses.dataclass(own), type(settings().hparams))
        joined = dataclasses.make_dataclass("Hyperparameters", [], bases=bases)
        joined()
        kinds = {key: kind for key, kind, _ in schema.walk(joined)}
    except (AttributeError, NameError, TypeError, ValueError) as error:
        raise InputError(f"{name}: hparams must be a class of fields with types and defaults ({error})") from None
    if untyped := [key for key, value in vars(own).items() if isinstance(value, _PLAIN) and key[0] != "_"]:
        kinds = dict.fromkeys(untyped) | kinds
    for key, kind in kinds.items():
        parts = get_args(kind) if get_origin(kind) in (list, dict) else [kind]
        if not (dataclasses.is_dataclass(kind) or all(part in _PLAIN for part in parts)):
            raise InputError(
                f"{name}: hparams.{key} needs one of the types bool, int, float, str and Path, "
                "or a list[...] or dict[..., ...] of them; each may have `| None`"
            )
    section = ("hparams", joined, dataclasses.field(default_factory=joined))
    return dataclasses.make_dataclass("Settings", [section], bases=(settings,))


def _added_hparams(settings: type[Settings], base: type[Settings]) -> tuple[str, ...]:
    return tuple(name for name in vars(settings().hparams) if name not in vars(base().hparams))


def _check_name(name: str) -> None:
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]*", name)):
        raise InputError(f"{name!r} cannot name a benchmark, as it goes into paths; use letters, digits, - and _")
    if name.lower() in rules.OFFICIAL:
        raise InputError(f"{name} is the name of an MLPerf HPC benchmark; give yours another")


def _folder(name: str, presets: str | os.PathLike[str] | None) -> Path | None:
    if presets is not None and not os.path.isdir(presets):
        raise InputError(f"{name}: the presets {presets} are not a folder; is it among the package's data?")
    return None if presets is None else Path(presets).absolute()


def define(
    name: str,
    summary: str,
    *,
    benchmark: str | type,
    metric: str,
    target: float,
    higher_is_better: bool | None = None,
    generate: str | Callable[..., Any] | None = None,
    read: str | Callable[..., Any] | None = None,
    suffix: str = ".npz",
    hparams: type | None = None,
    presets: str | os.PathLike[str] | None = None,
    batch_size: int = 16,
    runs: int = 5,
) -> Description:
    """Describe a new benchmark. `benchmark`, `generate` and `read` may be given as "module:name", to be imported late.

    A run has converged once `metric`, the mean of what `benchmark.score` sums, reaches `target`. The data has a file
    per sample, which `read(path)` turns into a dictionary of arrays; `generate(random)` makes a synthetic one. The
    fields of `hparams` become settings, beside `hparams.learning_rate`. A time to solution takes `runs` runs.
    """
    _check_name(name)
    if not (isinstance(target, int | float) and 0 <= target < math.inf):
        raise InputError(f"{name}: target must be a number of at least 0, not {target!r}; shift or negate the metric")
    if not isinstance(higher_is_better, bool | None):
        raise InputError(f"{name}: higher_is_better must be True or False, not {higher_is_better!r}")
    words = set(re.findall("[a-z0-9]+", str(metric).lower()))
    if higher_is_better is None and words & _RISING and not words & {"error", "loss"}:
        # Otherwise the untrained model would meet the target, and the run would count as a success.
        raise InputError(f"{name}: say which way {metric} improves, with higher_is_better=True or False")
    for key, value, least in (("batch_size", batch_size, 1), ("runs", runs, 3)):  # a score drops two runs
        if not (isinstance(value, int) and value >= least):
            raise InputError(f"{name}: {key} must be a whole number of at least {least}, not {value!r}")

    def data_format() -> "DataFormat":
        from mlhpc.core.data import npz

        return npz.data_format(name, suffix, _resolved(name, read), _resolved(name, generate))

    key = "eval_accuracy" if higher_is_better else "eval_error"
    settings = _with_hyperparameters(name, _Settings, hparams)
    return Description(
        name=name,
        summary=summary,
        rules=rules.BenchmarkRules(rules.Target(key, metric, float(target), bool(higher_is_better)), runs),
        settings=settings,
        own_hparams=_added_hparams(settings, _Settings),
        presets=_folder(name, presets),
        batch_size=batch_size,
        tunable=(),
        data_format=data_format,
        benchmark=_late_benchmark(name, benchmark),
    )


def derive(
    name: str,
    summary: str,
    *,
    base: str,
    benchmark: str | type,
    hparams: type | None = None,
    presets: str | os.PathLike[str] | None = None,
) -> Description:
    """Describe a changed form of `base`, with that benchmark's data, target, settings and, by default, presets.

    `benchmark` is a subclass of `find(base).benchmark()`, or its "module:name". `hparams` adds settings.
    """
    _check_name(name)
    original = registry.find(base)
    # The base's precision and batch sizes on a GPU are known to suit only its own model.
    untuned = type("Settings", (original.settings,), {"GPU_DEFAULTS": GpuDefaults()})
    settings = _with_hyperparameters(name, untuned, hparams)
    return dataclasses.replace(
        original,
        name=name,
        summary=summary,
        base=original.base or original.name,
        settings=settings,
        own_hparams=original.own_hparams + _added_hparams(settings, original.settings),
        presets=_folder(name, presets) or original.presets,
        tunable=(),
        rates=None,
        benchmark=_late_benchmark(name, benchmark),
    )
