"""DeepCAM's samples, split as the official set was and given their `stats.h5`. The splits hold links, not copies."""

import os
from pathlib import Path

import numpy as np

from mlhpc.benchmarks.deepcam import statistics
from mlhpc.benchmarks.deepcam.data import STATISTICS, SUFFIX
from mlhpc.core.data.conversion import Conversion, Converter
from mlhpc.core.data.jobs import Job, Stages
from mlhpc.errors import InputError

_FOLDERS = ("train", "validation", "test")


def find(source: Path) -> list[Path]:
    """Return the samples that are not split yet, or the split ones if they lack their statistics."""
    if not (source / "train").is_dir():
        return sorted(source.glob(f"data*{SUFFIX}"))
    if (source / STATISTICS).exists():
        return []
    return [path for folder in _FOLDERS for path in sorted((source / folder).glob(f"[!.]*{SUFFIX}"))]


def _link(output: Path, path: Path) -> None:
    """Make a hard link, which outlives the source, or a symbolic one if that fails, as across file systems."""
    try:
        os.link(path.resolve(), output)
    except OSError:
        output.symlink_to(path.resolve())


def plan(source: Path, paths: list[Path], root: Path, options: Conversion) -> Stages:
    if paths[0].parent == source:
        if len(paths) < 10:
            raise InputError(f"{source} has {len(paths)} samples, and a split of 80, 10 and 10% needs 10 or more")
        paths = [paths[number] for number in np.random.RandomState(12345).permutation(len(paths))]
        ends = np.cumsum([len(paths) * 8 // 10, len(paths) // 10])
        folders = [_FOLDERS[which] for which in ends.searchsorted(np.arange(len(paths)), "right")]
    else:
        folders = [path.parent.name for path in paths]
    links = [Job(root / folder / path.name, _link, (path,)) for folder, path in zip(folders, paths, strict=True)]
    train = sorted(path for folder, path in zip(folders, paths, strict=True) if folder == "train")
    if not train:
        raise InputError(f"{source / 'train'} holds no *{SUFFIX} files")
    return [links, *statistics.stages(root, train)]


CONVERTER = Converter(find, plan, growth=lambda path: 0)
