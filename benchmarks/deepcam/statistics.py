"""Computing `stats.h5` from the training files, in parts."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mlhpc.benchmarks.deepcam.data import STATISTICS, read_file, reading, stored_shape, write_group
from mlhpc.core.data.jobs import SCRATCH, Job, Stages

_FILES_PER_PART = 64


class _Summary:
    def __init__(self) -> None:
        self.count = 0
        self.sums: np.ndarray | float = 0.0
        self.low: np.ndarray | float = np.inf
        self.high: np.ndarray | float = -np.inf

    def add(self, count: int, mean: np.ndarray, sqmean: np.ndarray, minval: np.ndarray, maxval: np.ndarray) -> None:
        self.count, self.sums = self.count + int(count), self.sums + count * np.stack([mean, sqmean])
        self.low, self.high = np.minimum(self.low, minval), np.maximum(self.high, maxval)

    def write(self, path: Path, dtype: type) -> None:
        mean, sqmean = np.asarray(self.sums) / self.count
        values = {"mean": mean, "sqmean": sqmean, "minval": self.low, "maxval": self.high}
        write_group(path, {"count": np.int64(self.count), **{key: dtype(value) for key, value in values.items()}})


def _summarise(output: Path, paths: Sequence[Path], model: Path) -> None:
    summary, shape = _Summary(), stored_shape(model)
    for path in paths:
        fields = read_file(path, shape)["data"].reshape(-1, shape[2])
        sums = np.einsum("ij->j", fields, dtype=float), np.einsum("ij,ij->j", fields, fields, dtype=float)
        summary.add(1, sums[0] / len(fields), sums[1] / len(fields), fields.min(0), fields.max(0))
    summary.write(output, np.float64)


def _merge(output: Path, parts: Sequence[Path]) -> None:
    summary = _Summary()
    for part in parts:
        with reading(part) as climate:
            summary.add(**{name: values[()] for name, values in climate.items()})
    summary.write(output, np.float32)


def stages(root: Path, train_files: Sequence[Path]) -> Stages:
    starts = range(0, len(train_files), _FILES_PER_PART)
    parts = [
        Job(
            root / SCRATCH / f"stats-{start}.h5",
            _summarise,
            (train_files[start : start + _FILES_PER_PART], train_files[0]),
        )
        for start in starts
    ]
    return [parts, [Job(root / STATISTICS, _merge, ([part.output for part in parts],))]]
