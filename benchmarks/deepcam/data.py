"""DeepCAM's official files: `train/` and `validation/` with one HDF5 file per sample, and `stats.h5`."""

import contextlib
import functools
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from mlhpc.benchmarks.deepcam.settings import OFFICIAL_SHAPE, DeepCamData
from mlhpc.core.data import hdf5
from mlhpc.core.data.source import (
    SPLITS,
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

SUFFIX = ".h5"
STATISTICS = "stats.h5"
CLASSES = 3
MAX_SAMPLE_BYTES = 2**31  # 38 times an official one


@contextlib.contextmanager
def reading(path: Path) -> Iterator[Any]:
    """Open a file, and give its `climate` group. Locking is off, since many parallel file systems refuse it."""
    try:
        with hdf5.open_file(path) as file:
            yield file["climate"]
    except (OSError, RuntimeError, KeyError, ValueError, TypeError, AttributeError) as error:
        if isinstance(error, OSError) and error.errno:
            raise damaged(path, f"cannot be read ({os.strerror(error.errno)})") from None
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
        raise damaged(
            path, f"has the shape {shape}, not rows, columns and channels of up to {MAX_SAMPLE_BYTES:,} bytes"
        )
    return shape


def _check_shape(path: Path, climate: Any, shape: tuple[int, ...]) -> None:
    found = climate["data"].shape, climate["labels_0"].shape
    if found != (shape, shape[:2]):
        raise damaged(path, f"has the shape {found[0]} with labels of {found[1]}, where samples have {shape}")


def spec(facts: Mapping[str, Any]) -> SampleSpec:
    shape = tuple(facts["shape"])
    return {"data": ("float32", shape), "labels": ("uint8", shape[:2])}


def read_file(path: Path, shape: tuple[int, ...]) -> Sample:
    sample: Sample = {"data": np.empty(shape, np.float32), "labels": np.empty(shape[:2], np.uint8)}
    _read_file_into(path, sample)
    return sample


def _read_file_into(path: Path, out: Sample) -> None:
    fields = out["data"]
    with reading(path) as climate:
        _check_shape(path, climate, fields.shape)
        climate["data"].read_direct(fields)
        labels = climate["labels_0"][()] if climate["labels_0"].dtype.kind in "iu" else None
    if labels is None or not 0 <= labels.min() <= labels.max() < CLASSES:
        raise damaged(path, "has labels other than the integers 0, 1 and 2")
    # One pass without a temporary; no physical value comes near to overflowing the sum.
    with np.errstate(all="ignore"):
        if not np.isfinite(np.einsum("i->", fields.reshape(-1))):
            raise damaged(path, "has values that are not finite")
    out["labels"][...] = labels


class Fields(FileSource):
    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        return usual(lambda index: stored_shape(self.path(index)), self.count)

    def glance(self, index: int) -> None:
        with reading(self.path(index)) as climate:
            _check_shape(self.path(index), climate, self.shape)

    def read(self, index: int) -> Sample:
        return read_file(self.path(index), self.shape)

    def read_into(self, index: int, out: Sample) -> None:
        _read_file_into(self.path(index), out)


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


def split(settings: DeepCamData, name: str, complain: Complain) -> Fields:
    root = settings.dir
    assert root is not None
    if not (root / name).exists() and root.name not in SPLITS and any(root.glob(f"data*{SUFFIX}")):
        raise InputError(f"{root} is not split yet; run `mlhpc data convert deepcam {root} DST` and set data.dir=DST")
    folder = split_folder(root, name)
    try:
        return Fields(folder, SUFFIX)
    except InputError as error:
        if any(folder.glob("*.npy")):
            raise InputError(f"{error}. That is NVIDIA's layout; name the HDF5 files that it was made from") from None
        raise


def probe(settings: DeepCamData, sources: Sequence[Any]) -> Traits:
    assert settings.dir is not None
    shape = sources[0].shape
    for source in sources:
        source.shape = shape
    return shaped(shape, OFFICIAL_SHAPE, **_ranges(settings.dir, shape[2]))
