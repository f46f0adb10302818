"""Which data a run trained on, judged by its log and its folder and not by what its authors say."""

import contextlib
import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from mlhpc.core.data.source import GENERATED_MARK
from mlhpc.errors import InputError
from mlhpc.formats import reasons, versions
from mlhpc.formats.reasons import Deviation
from mlhpc.formats.run_folder import RunFolder
from mlhpc.rules import OFFICIAL
from mlhpc.submission.reading.records import StoredRun
from mlhpc.submission.reading.run import Run
from mlhpc.utils.values import count

OFFICIAL_DATA = "official data"
OTHER_DATA = "other data"


class Lineage(NamedTuple):
    """The identity of a data set, which is equal for runs on the same data."""

    label: str
    origin: str | None = None  # tells apart the sets that one label may stand for


def digest(value: object) -> str:
    return hashlib.blake2b(ascii(value).encode(), digest_size=4).hexdigest()


def _data_settings(record: StoredRun | None) -> Mapping[str, Any]:
    with contextlib.suppress(InputError):
        if record and isinstance(data := record.settings().get("data"), Mapping):
            return data
    return {}


def _places(data: Mapping[str, Any]) -> list[str]:
    return [str(value) for key, value in data.items() if value and str(key).endswith("dir") and key != "stage_dir"]


def _recipe(record: StoredRun | None) -> Mapping[str, Any] | None:
    data = _data_settings(record)
    if record is None or not data:
        return None
    for folder in (RunFolder(record.folder).generated_data, *map(Path, _places(data))):
        with contextlib.suppress(InputError):
            mark = versions.GENERATED.read(folder / GENERATED_MARK)
            return {key: value for key, value in mark.items() if key != "format"}
    return data["generate"] if not _places(data) and isinstance(data.get("generate"), Mapping) else None


def recipe_of(run: Run, record: StoredRun | None) -> Mapping[str, Any] | None:
    """Return the settings that generated a run's data, if it was generated and they can still be found."""
    return _recipe(record) if reasons.find(run.deviations, Deviation.GENERATED_DATA) else None


def of(run: Run, record: StoredRun | None, benchmark: str, fallback: str) -> Lineage:
    """Identify a run's data, which is of `benchmark`. `fallback` names unofficial data that nothing else does."""
    counts = {"train": count(run.value("train_samples")), "validation": count(run.value("eval_samples"))}
    other_shape = reasons.find(run.deviations, Deviation.SAMPLE_SHAPE)
    shapes = [f"samples have the shape {other_shape.value}"] if other_shape else []
    generated, rules = reasons.find(run.deviations, Deviation.GENERATED_DATA), OFFICIAL.get(benchmark)
    if rules and not generated and not shapes:
        wholes = (rules.train_samples, rules.eval_samples)
        if all(
            None in (logged, whole) or logged == whole for logged, whole in zip(counts.values(), wholes, strict=True)
        ):
            return Lineage(OFFICIAL_DATA)

    size = " + ".join("?" if logged is None else f"{logged:,}" for logged in counts.values()) + " samples"
    recipe = recipe_of(run, record)
    if recipe is not None:
        told = sorted(f"{key} {value}" for key, value in recipe.items() if str(counts.get(key, "")) != str(value))
        return Lineage(f"generated data ({', '.join([size, *told])})")
    places = _places(_data_settings(record))
    label = f"{'generated data' if generated else OTHER_DATA} ({'; '.join([size, *shapes])})"
    return Lineage(label, digest(places) if places else fallback)
