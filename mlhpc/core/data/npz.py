"""The data of a plug-in: `train/` and `validation/`, with a file per sample and the same arrays in each."""

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mlhpc.core.config.settings import DataSettings, Generate
from mlhpc.core.data.jobs import Job, Stages
from mlhpc.core.data.packed import MAX_RECORD_BYTES
from mlhpc.core.data.source import (
    GENERATED_MARK,
    SPLITS,
    Complain,
    DataFormat,
    FileSource,
    Sample,
    SampleSpec,
    Traits,
    damaged,
    sample_random,
    spec_of,
    split_folder,
    usual,
)
from mlhpc.errors import InputError
from mlhpc.utils.files import replacing

NUMPY = ".npz"
Reader = Callable[[Path], Mapping[str, Any]]
Generator = Callable[[np.random.RandomState], Mapping[str, Any]]


def _read_numpy(path: Path) -> Mapping[str, Any]:
    with path.open("rb") as stream:
        if stream.read(2) != b"PK":
            raise ValueError("not an archive from numpy.savez")
    with np.load(path, allow_pickle=False) as arrays:
        if (size := sum(member.file_size for member in arrays.zip.infolist())) > MAX_RECORD_BYTES:
            raise ValueError(f"it unpacks to {size:,} bytes, above the limit of {MAX_RECORD_BYTES:,}")
        return dict(arrays)


def _as_sample(given: Any) -> Sample:
    """Convert a sample to arrays that torch can take. NumPy's usual float64 becomes float32."""
    if not isinstance(given, Mapping) or not given:
        raise ValueError(f"a sample must be a dictionary of arrays, not {given!r:.40}")
    sample = {}
    for name in sorted(given):
        array = np.asarray(given[name])
        if array.dtype.kind not in "biufc":
            raise ValueError(f"{name} holds {array.dtype.name}, not numbers")
        kind = array.dtype.newbyteorder("=")
        array = np.require(array, np.float32 if kind == np.float64 else kind, ["C", "W"])
        if not np.isfinite(array).all():
            raise ValueError(f"{name} holds values that are not finite")
        sample[str(name)] = array
    return sample


def _read_file(path: Path, reader: Reader) -> Sample:
    try:
        return _as_sample(reader(path))
    except Exception as error:  # a user's reader may raise anything
        raise damaged(path, f"cannot be read ({type(error).__name__}: {error})") from None


class _Samples(FileSource):
    def __init__(self, folder: Path, suffix: str, reader: Reader) -> None:
        super().__init__(folder, suffix)
        self._reader = reader

    @functools.cached_property
    def usual_spec(self) -> SampleSpec:
        return usual(lambda index: spec_of(self._load(index)), self.count)

    def _load(self, index: int) -> Sample:
        return _read_file(self.path(index), self._reader)

    def read(self, index: int) -> Sample:
        sample = self._load(index)
        if spec_of(sample) != self.usual_spec:
            raise damaged(self.path(index), f"holds {spec_of(sample)}, where samples hold {self.usual_spec}")
        return sample


def _probe(settings: DataSettings, sources: Sequence[Any]) -> Traits:
    spec = sources[0].usual_spec
    for source in sources:
        source.usual_spec = spec
    shapes = {name: list(shape) for name, (_, shape) in spec.items()}
    return Traits({"shapes": shapes, "dtypes": {name: kind for name, (kind, _) in spec.items()}})


def _spec(facts: dict[str, Any]) -> SampleSpec:
    return {name: (facts["dtypes"][name], tuple(shape)) for name, shape in facts["shapes"].items()}


def _write(output: Path, generator: Generator, seed: int, number: int) -> None:
    made = generator(sample_random(seed, output.parent.name, number))
    try:
        arrays: dict[str, Any] = _as_sample(made)
    except ValueError as error:
        raise InputError(f"the benchmark's generate function gave a bad sample: {error}") from None
    with replacing(output) as aside, aside.open("wb") as stream:
        np.savez(stream, **arrays)


def data_format(benchmark: str, suffix: str, reader: Reader | None, generator: Generator | None) -> DataFormat:
    """Return a plug-in's data format. Generated samples are always `.npz` files, whatever the real ones are."""

    def split(settings: DataSettings, name: str, complain: Complain) -> _Samples:
        assert settings.dir is not None
        folder = split_folder(settings.dir, name)
        if (settings.dir / GENERATED_MARK).exists():
            return _Samples(folder, NUMPY, _read_numpy)
        return _Samples(folder, suffix, reader or _read_numpy)

    def generate(root: Path, recipe: Generate) -> Stages:
        if generator is None:
            raise InputError(
                f"{benchmark} cannot generate data; set data.dir to a folder with train/ and validation/, "
                f"each with a *{suffix} file per sample"
            )
        return [
            [
                Job(root / name / f"{number:08}{NUMPY}", _write, (generator, recipe.seed, number))
                for name in SPLITS
                for number in range(getattr(recipe, name))
            ]
        ]

    def read_file(path: Path) -> Sample:
        is_generated = (path.absolute().parent.parent / GENERATED_MARK).exists()
        return _read_file(path, reader if reader and path.name.endswith(suffix) and not is_generated else _read_numpy)

    return DataFormat(split, _probe, generate, spec=_spec, read_file=read_file, suffixes=(suffix, NUMPY))
