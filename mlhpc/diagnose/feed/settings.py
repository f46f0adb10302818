"""The settings that `mlhpc feed` adds to a benchmark's, and the accelerator that they describe."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from mlhpc.core.config import loader, overrides, schema
from mlhpc.core.config.registry import Description
from mlhpc.core.config.schema import setting
from mlhpc.core.config.settings import Settings
from mlhpc.errors import InputError, suggest

_WORKERS = 4  # MLPerf Storage's reader threads
_UTILISATION = 0.9  # what it asks of its other workloads
_GENERATED = 256  # samples; a training run's default would be over before the loaders had settled


@dataclass
class Feed:
    accelerator: str | None = setting(None, "the accelerator whose published rate to use; by default h100")
    samples_per_second: float | None = setting(None, "your own rate for one accelerator", at_least=0.001, at_most=1e9)
    utilisation: float | None = setting(None, "required busy share; by default as published, or 0.9", above=0, below=1)
    seconds: float = setting(5.0, "seconds to measure each number of accelerators", above=0, at_most=86400)
    accelerators: int | None = setting(None, "try only this many accelerators, over all ranks", at_least=1)
    most: int | None = setting(None, "try at most this many accelerators, over all ranks", at_least=1)

    def __post_init__(self) -> None:
        if self.accelerator and self.samples_per_second:
            raise InputError("give feed.accelerator for a published rate or feed.samples_per_second, not both")
        if self.accelerators and self.most:
            raise InputError("feed.accelerators tries one count and feed.most bounds a search; give only one")


@dataclass(frozen=True)
class Accelerator:
    """The accelerator that is emulated."""

    name: str | None  # of one with a published rate
    step_seconds: float
    batch_size: int
    workers: int
    utilisation: float  # that it must hold


def _accelerator(description: Description, settings: Settings, feed: Feed, batch_is_chosen: bool) -> Accelerator:
    published, name, rate = description.rates, None, feed.samples_per_second
    if rate is None:
        if published is None:
            raise InputError(
                f"no rate is published for {description.name}; give feed.samples_per_second=N, "
                f"the samples/s that `mlhpc train {description.name}` shows on one accelerator"
            )
        known = published.storage or published.training
        name = (feed.accelerator or next(iter(known))).lower()
        if name not in known:
            hint = suggest(name, known)
            raise InputError(f"feed.accelerator cannot be {name!r}; {hint} (or give feed.samples_per_second)")
        rate = known[name]
    size = settings.batch_size or description.batch_size
    if published and not batch_is_chosen:
        size = published.batch_size
    workers = _WORKERS if settings.data.workers is None else settings.data.workers
    utilisation = feed.utilisation or (published and published.utilisation) or _UTILISATION
    return Accelerator(name, size / rate, size, workers, utilisation)


def _refuse_launch_settings(description: Description, keys: Iterable[object]) -> None:
    for key in keys:
        if str(key).partition(".")[0] in ("site", "launch"):
            raise InputError(
                f"feed starts no ranks, so it takes no {key}; leave that out, and for several nodes run "
                f"`srun --nodes=N --ntasks-per-node=1 --exclusive mlhpc feed {description.name} ...`"
            )


def load(description: Description, files: loader.Files, words: Sequence[str]) -> tuple[Settings, Feed, Accelerator]:
    kind = loader.extended(description, feed=Feed)
    _refuse_launch_settings(description, map(overrides.key_of, words))
    layers = loader.read_layers(description, kind, files, words)
    for layer in layers:
        with layer.naming_origin():
            _refuse_launch_settings(description, layer.values)
    given = loader.resolve(description, kind, loader.merge(kind, layers))
    feed = schema.built(Feed, given.pop("feed", {}))
    settings = loader.combine(description, [{"data": {"generate": {"train": _GENERATED}}}, given])
    batch_is_chosen = "batch_size" in given or "preset" in given
    return settings, feed, _accelerator(description, settings, feed, batch_is_chosen)
