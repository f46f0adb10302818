"""CosmoFlow's raw universes, cut into cubes and written as TFRecords under the reference's names."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from mlhpc.benchmarks.cosmoflow.data import SUFFIX, TARGETS, write_file
from mlhpc.core.data import hdf5
from mlhpc.core.data.conversion import Conversion, Converter, files_under
from mlhpc.core.data.jobs import Job, Stages
from mlhpc.core.data.source import SPLITS, damaged
from mlhpc.errors import InputError

_LARGEST_SIDE, _MOST_CHANNELS = 4096, 64  # official universes have 512 and 4


def find(source: Path) -> list[Path]:
    return sorted(files_under(source, ("hdf5",)), key=str)


@contextlib.contextmanager
def _universe(path: Path) -> Iterator[Any]:
    try:
        with hdf5.open_file(path) as file:
            yield file
    except (OSError, KeyError, ValueError, RuntimeError, AttributeError) as error:
        raise damaged(path, f"is not a whole universe with `full` and `unitPar` ({error})") from None


def _name(path: Path, cube: int) -> str:
    return f"{path.parent.name}_{path.name.removesuffix('hdf5').removesuffix('.')}_{cube:03}{SUFFIX}"


def _cut(output: Path, path: Path, shape: tuple[int, ...], options: Conversion) -> None:
    """Cut a universe into cubes and write them, with one in memory at a time. `output` is written last."""
    side = options.side
    corners = itertools.product(*(range(0, size - side + 1, side) for size in shape[:3]))
    for number, corner in enumerate(corners):
        with _universe(path) as file:
            if file["full"].shape != shape:
                raise damaged(path, f"has the shape {file['full'].shape}, where the first universe has {shape}")
            if file["full"].dtype.kind not in "iu" or file["unitPar"].nbytes > 16 * TARGETS:
                raise damaged(path, f"has no whole numbers in `full`, or more than {TARGETS} numbers in `unitPar`")
            counts, targets = file["full"][tuple(slice(start, start + side) for start in corner)], file["unitPar"][()]
        if not 0 <= counts.min() <= counts.max() < 2**15:
            raise damaged(path, "has counts that are not whole numbers from 0 to 32767")
        if np.size(targets) != TARGETS or not np.isfinite(targets).all():
            raise damaged(path, f"has no {TARGETS} finite numbers in `unitPar`")
        write_file(output.with_name(_name(path, number)), counts, targets, options.gzip)


def _splits(source: Path, paths: list[Path], share: float) -> list[str]:
    """Assign whole universes to the splits, since the cubes of one universe share a label."""
    named = [path.relative_to(source).parts[0] for path in paths]
    if set(named) <= {*SPLITS, "test"}:
        return named
    count = max(round(share * len(paths)), int(share > 0 and len(paths) > 1))
    held_out = set(np.random.RandomState(0).permutation(len(paths))[:count])
    return [SPLITS[number in held_out] for number in range(len(paths))]


def plan(source: Path, paths: list[Path], root: Path, options: Conversion) -> Stages:
    with _universe(paths[0]) as file:
        shape = file["full"].shape
    if len(shape) != 4 or min(shape[:3]) < options.side:
        raise InputError(f"{paths[0]} has the shape {shape}, which holds no cube of side {options.side}; lower --side")
    if max(shape[:3]) > _LARGEST_SIDE or shape[3] > _MOST_CHANNELS:
        limit = f"{_LARGEST_SIDE:,} cells a side and {_MOST_CHANNELS} channels"
        raise InputError(f"{paths[0]} has the shape {shape}, above the limit of {limit}")
    last = int(np.prod([size // options.side for size in shape[:3]])) - 1
    jobs = [
        Job(root / split / _name(path, last), _cut, (path, shape, options))
        for path, split in zip(paths, _splits(source, paths, options.validation_share), strict=True)
    ]
    (name, times), *_ = Counter(job.output.name for job in jobs).most_common(1)
    if times > 1:
        first, second, *_ = (job.arguments[0] for job in jobs if job.output.name == name)
        raise InputError(f"{first} and {second} would both be written as {name}; rename one")
    return [jobs]


CONVERTER = Converter(find, plan, growth=lambda path: 0.2, options=("side", "gzip", "validation_share"))
