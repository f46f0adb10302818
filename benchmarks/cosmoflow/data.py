"""CosmoFlow's official files: `train/` and `validation/`, with one TFRecord per sample."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mlhpc.benchmarks.cosmoflow import tfrecord
from mlhpc.benchmarks.cosmoflow.description import OFFICIAL_SHAPE, DataSettings
from mlhpc.core.data import Data, FileSource, Sample, damaged, split_folder, usual
from mlhpc.core.files import replacing
from mlhpc.errors import InputError

SUFFIX = ".tfrecord"
TARGETS = 4


def read_file(path: Path) -> tuple[np.ndarray, np.ndarray]:
    try:
        counts, targets = tfrecord.parse(tfrecord.read_payload(path))
    except OSError as error:
        raise damaged(path, f"cannot be read ({error.strerror})") from None
    except tfrecord.BadRecord as error:
        raise damaged(path, str(error)) from None
    if len(targets) != TARGETS or not np.isfinite(targets).all():
        raise damaged(path, f"has the targets {targets[:8]}, not {TARGETS} finite numbers")
    if not counts.size or counts.min() < 0:
        raise damaged(path, "has negative counts" if counts.size else "has no counts")
    return counts, targets


def write_file(path: Path, counts: np.ndarray, targets: np.ndarray, compressed: bool = True) -> None:
    with replacing(path) as aside:
        aside.write_bytes(tfrecord.encode(counts, targets, compressed))


class Cubes(FileSource):
    def __init__(self, folder: Path, shape: Sequence[int] | None) -> None:
        if not any(folder.glob(f"*{SUFFIX}")) and any(folder.rglob("*.hdf5")):
            raise InputError(
                f"{folder} holds raw universes, not TFRecords; run `mlhpc data convert cosmoflow {folder.parent} DST` "
                "and set data.dir=DST"
            )
        super().__init__(folder, SUFFIX)
        self.shape = tuple(shape or usual(self._cube_shape, self.count))

    def _cube_shape(self, index: int) -> tuple[int, ...]:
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


def open_data(settings: DataSettings, with_train: bool) -> Data:
    assert settings.dir is not None
    train = Cubes(split_folder(settings.dir, "train"), settings.sample_shape) if with_train else None
    validation = Cubes(split_folder(settings.dir, "validation"), train.shape if train else settings.sample_shape)
    shape = validation.shape
    departures = [] if shape == OFFICIAL_SHAPE else [f"samples have the shape {shape}, not {OFFICIAL_SHAPE}"]
    return Data(train, validation, {"shape": list(shape)}, departures)
