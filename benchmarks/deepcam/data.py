"""DeepCAM's official files: `train/` and `validation/` with one HDF5 file per sample, and `stats.h5`."""

import contextlib
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from mlhpc.benchmarks.deepcam.description import OFFICIAL_SHAPE, DataSettings
from mlhpc.core.data import Data, FileSource, Sample, damaged, split_folder, usual
from mlhpc.core.files import replacing
from mlhpc.errors import InputError

SUFFIX = ".h5"
STATISTICS = "stats.h5"
CLASSES = 3
MAX_SAMPLE_BYTES = 2**31  # 38 times an official one


@contextlib.contextmanager
def reading(path: Path) -> Iterator[Any]:
    """The file's `climate` group. Locks are off: many parallel file systems refuse them."""
    try:
        with h5py.File(path, "r", locking=False) as file:
            yield file["climate"]
    except (OSError, RuntimeError, KeyError, ValueError, TypeError, AttributeError) as error:
        if getattr(error, "errno", None):
            raise damaged(path, f"cannot be read ({os.strerror(error.errno)})") from None  # type: ignore[attr-defined]
        cause = "is cut short" if "truncated" in str(error) else f"is damaged, or not DeepCAM's HDF5 ({error})"
        raise damaged(path, cause if path.stat().st_size else "is empty") from None


def write_group(path: Path, arrays: Mapping[str, Any]) -> None:
    with replacing(path) as aside, aside.open("w+b") as stream, h5py.File(stream, "w") as file:
        for name, array in arrays.items():
            file.create_dataset(f"climate/{name}", data=array, track_times=False)


def stored_shape(path: Path) -> tuple[int, ...]:
    with reading(path) as climate:
        shape = climate["data"].shape
    if len(shape) != 3 or not 0 < 4 * math.prod(shape) <= MAX_SAMPLE_BYTES:
        raise damaged(path, f"has the shape {shape}, not rows, columns and channels of up to {MAX_SAMPLE_BYTES:,} bytes")
    return shape


def read_file(path: Path, shape: tuple[int, ...]) -> Sample:
    fields = np.empty(shape, np.float32)
    with reading(path) as climate:
        stored, marks = climate["data"], climate["labels_0"]
        if (stored.shape, marks.shape) != (shape, shape[:2]):
            raise damaged(path, f"has the shape {stored.shape} with labels of {marks.shape}, where samples have {shape}")
        stored.read_direct(fields)
        labels = marks[()]
    if labels.dtype.kind not in "iu" or not 0 <= labels.min() <= labels.max() < CLASSES:
        raise damaged(path, "has labels other than the integers 0, 1 and 2")
    # One pass without a temporary; no physical value comes near to overflowing the sum.
    with np.errstate(all="ignore"):
        if not np.isfinite(np.einsum("i->", fields.reshape(-1))):
            raise damaged(path, "has values that are not finite")
    return {"data": fields, "labels": labels.astype(np.uint8)}


class Fields(FileSource):
    def __init__(self, folder: Path, shape: tuple[int, ...] | None = None) -> None:
        super().__init__(folder, SUFFIX)
        self.shape = shape or usual(lambda index: stored_shape(self.path(index)), self.count)

    def read(self, index: int) -> Sample:
        return read_file(self.path(index), self.shape)


def _ranges(root: Path, channels: int) -> dict[str, list[float]]:
    path = root / STATISTICS
    if not path.exists():
        raise InputError(
            f"{path} is missing; it comes with the download, or `mlhpc data convert deepcam {root} DST` computes it"
        )
    with reading(path) as climate:
        for name in ("minval", "maxval"):
            if climate[name].shape != (channels,):
                raise damaged(path, f"has {name} of shape {climate[name].shape}, but samples have {channels} channels")
        ranges = {name: climate[name][()].astype(np.float32) for name in ("minval", "maxval")}
    if not np.isfinite(list(ranges.values())).all():
        raise damaged(path, "has values that are not finite")
    return {name: values.tolist() for name, values in ranges.items()}


def open_data(settings: DataSettings, with_train: bool) -> Data:
    root = settings.dir
    assert root is not None
    if not (root / "validation").exists() and root.name not in ("train", "validation") and any(root.glob("data*.h5")):
        raise InputError(f"{root} is not split yet; run `mlhpc data convert deepcam {root} DST` and set data.dir=DST")
    train = Fields(split_folder(root, "train")) if with_train else None
    validation = Fields(split_folder(root, "validation"), train.shape if train else None)
    shape = validation.shape
    departures = [] if shape == OFFICIAL_SHAPE else [f"samples have the shape {shape}, not {OFFICIAL_SHAPE}"]
    return Data(train, validation, {"shape": list(shape), **_ranges(root, shape[2])}, departures)
