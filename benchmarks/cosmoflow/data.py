"""CosmoFlow's official files: `train/` and `validation/`, with one TFRecord per sample."""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mlhpc.benchmarks.cosmoflow import tfrecord
from mlhpc.benchmarks.cosmoflow.settings import OFFICIAL_SHAPE, CosmoFlowData
from mlhpc.core.data.source import (
    Complain,
    FileSource,
    Sample,
    SampleSpec,
    Traits,
    damaged,
    shaped,
    split_folder,
    usual,
)
from mlhpc.errors import InputError
from mlhpc.utils.files import replacing

SUFFIX = ".tfrecord"
TARGETS = 4
_MOST_FRAMING = 1024  # bytes of a payload beside its counts; the official files have 55


@contextlib.contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise damaged(path, f"cannot be read ({error.strerror})") from None
    except tfrecord.BadTfRecord as error:
        raise damaged(path, str(error)) from None


def read_file(path: Path) -> tuple[np.ndarray, np.ndarray]:
    with _blaming(path):
        counts, targets = tfrecord.parse(tfrecord.read_payload(path))
    if len(targets) != TARGETS or not np.isfinite(targets).all():
        raise damaged(path, f"has the targets {targets[:8]}, not {TARGETS} finite numbers")
    if not counts.size or counts.min() < 0:
        raise damaged(path, "has negative counts" if counts.size else "has no counts")
    return counts, targets


def write_file(path: Path, counts: np.ndarray, targets: np.ndarray, compressed: bool = True) -> None:
    with replacing(path) as aside:
        aside.write_bytes(tfrecord.encode(counts, targets, compressed))


class Cubes(FileSource):
    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        return usual(self._cube_shape, self.count)

    def _cube_shape(self, index: int) -> tuple[int, ...]:
        with _blaming(self.path(index)):
            length = tfrecord.stated_length(self.path(index))
        if 0 < length - 2 * math.prod(OFFICIAL_SHAPE) < _MOST_FRAMING:  # an official run reads no sample off the clock
            return OFFICIAL_SHAPE
        size = read_file(self.path(index))[0].size
        side = round((size / 4) ** (1 / 3))
        if 4 * side**3 != size:
            raise InputError(
                f"{self.path(index)} holds {size:,} counts, which make no cube with 4 channels; set data.sample_shape"
            )
        return side, side, side, 4

    def read(self, index: int) -> Sample:
        counts, targets = read_file(self.path(index))
        if counts.size != math.prod(self.shape):
            raise damaged(self.path(index), f"has {counts.size:,} counts, where samples have the shape {self.shape}")
        return {"x": counts.reshape(self.shape), "y": targets}

    def glance(self, index: int) -> None:
        with _blaming(self.path(index)):
            tfrecord.check_length(self.path(index))


def split(settings: CosmoFlowData, name: str, complain: Complain) -> Cubes:
    assert settings.dir is not None
    try:
        return Cubes(split_folder(settings.dir, name), SUFFIX)
    except InputError as error:
        if any(settings.dir.glob(f"{name}/*.npy*")):
            raise InputError(f"{error}. That is NVIDIA's layout; name the TFRecords that it was made from") from None
        if any(any(settings.dir.glob(f"{'*/' * depth}*.hdf5")) for depth in range(3)):
            raise InputError(
                f"{settings.dir} holds raw universes, not TFRecords; "
                f"run `mlhpc data convert cosmoflow {settings.dir} DST` and set data.dir=DST"
            ) from None
        raise


def spec(facts: dict[str, Any]) -> SampleSpec:
    return {"x": ("int16", tuple(facts["shape"])), "y": ("float32", (TARGETS,))}


def probe(settings: CosmoFlowData, sources: Sequence[Any]) -> Traits:
    shape = tuple(settings.sample_shape or sources[0].shape)
    for source in sources:
        source.shape = shape
    return shaped(shape, OFFICIAL_SHAPE)
