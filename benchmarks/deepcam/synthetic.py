"""Synthetic weather: smooth noise in 16 fields, and a round storm and a moisture band whose cores are the labels."""

from pathlib import Path

import numpy as np

from mlhpc.benchmarks.deepcam import statistics
from mlhpc.benchmarks.deepcam.data import SUFFIX, write_group
from mlhpc.benchmarks.deepcam.settings import DeepCamRecipe
from mlhpc.core.data.jobs import Job, Stages
from mlhpc.core.data.source import Sample, Source, sample_random

_PREFIX = "data-generated-"
# Per channel: a typical value, a typical swing, and how many swings the storm and the band add.
_CHANNELS = np.array(
    [
        (25, 15, 0.5, 1),  # TMQ
        (0, 10, 0, 1),  # U850
        (0, 8, 0, 1),  # V850
        (0, 6, 0, 0.5),  # UBOT
        (0, 5, 0, 0.5),  # VBOT
        (0.01, 0.004, 0, 1),  # QREFHT
        (97_000, 2000, -1, 0),  # PS
        (101_000, 2000, -1, 0),  # PSL
        (218, 4, 1, 0),  # T200
        (255, 5, 1, 0),  # T500
        (2e-7, 2e-7, 1, 1),  # PRECT
        (285, 5, 0, 0),  # TS
        (284, 5, 0, -0.5),  # TREFHT
        (200, 100, -1, 0),  # Z1000
        (11_800, 200, 1, 0),  # Z200
        (62, 2, 0, 0),  # ZBOT
    ],
    np.float32,
)
_NOISE, _WAVES = 0.08, 4


def weather(random: np.random.RandomState, height: int, width: int) -> Sample:
    unit = min(height, width)
    row, column = np.arange(height)[:, None] / unit, np.arange(width) / unit
    (storm_row, storm_column), (band_row, band_column) = random.uniform(0.25, 0.75, (2, 2)) * (height, width) / unit
    from_storm = np.hypot(row - storm_row, column - storm_column) / random.uniform(0.2, 0.3)
    angle = random.uniform(0, np.pi)
    from_band = ((row - band_row) * np.cos(angle) - (column - band_column) * np.sin(angle)) / random.uniform(0.14, 0.2)
    storm, band = 1 / (1 + from_storm**4), 1 / (1 + from_band**4)  # each is a half at the edge of its core

    def waves(positions: np.ndarray) -> np.ndarray:
        return np.sin(positions.reshape(-1, 1) * random.uniform(2, 12, _WAVES) + random.uniform(0, 2 * np.pi, _WAVES))

    typical, swing, *effects = _CHANNELS.T
    patterns = np.dstack([storm, band, waves(row)[:, None] * waves(column)]).astype(np.float32)
    mixing = np.vstack([*effects, random.normal(0, _NOISE, (_WAVES, len(_CHANNELS)))]).astype(np.float32)
    fields = np.einsum("ijp,pc->ijc", patterns, mixing * swing) + typical
    return {"data": fields, "labels_0": np.select([storm > 0.5, band > 0.5], [1, 2]).astype(np.int64)}


def _write(output: Path, recipe: DeepCamRecipe, number: int) -> None:
    write_group(output, weather(sample_random(recipe.seed, output.parent.name, number), recipe.height, recipe.width))


def is_generated(source: Source, index: int) -> bool:
    return source.path(index).name.startswith(_PREFIX)


def generate(root: Path, recipe: DeepCamRecipe) -> Stages:
    train, validation = (
        [Job(root / split / f"{_PREFIX}{number:08}{SUFFIX}", _write, (recipe, number)) for number in range(count)]
        for split, count in (("train", recipe.train), ("validation", recipe.validation))
    )
    return [train + validation, *statistics.stages(root, [job.output for job in train])]
