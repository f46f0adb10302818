"""Synthetic universes: Poisson counts in a log-normal field, whose mean density evolves as the four targets say."""

from pathlib import Path

import numpy as np
from scipy import ndimage

from mlhpc.benchmarks.cosmoflow.data import SUFFIX, TARGETS, write_file
from mlhpc.benchmarks.cosmoflow.settings import CosmoFlowRecipe
from mlhpc.core.data.jobs import Job, Stages
from mlhpc.core.data.source import Source, sample_random

_PREFIX = "generated_univ_"
# What each target adds to the log of the mean density at the four times: level, trend, bend and wiggle.
_HISTORY = 0.6 * np.array([[1, 1, 1, 1], [1, 1, -1, -1], [1, -1, -1, 1], [1, -1, 1, -1]])
_LOG_DENSITY = 0.3
_CONTRAST = np.array([0.9, 0.8, 0.6, 0.4])  # structure has grown most by the latest time, which comes first


def universe(random: np.random.RandomState, side: int) -> tuple[np.ndarray, np.ndarray]:
    targets = random.uniform(-1, 1, TARGETS).astype(np.float32)
    field = ndimage.gaussian_filter(random.standard_normal((side,) * 3), 1.0, mode="wrap")
    field = (field - field.mean()) / field.std()
    density = np.exp(field[..., None] * _CONTRAST + (_LOG_DENSITY + targets @ _HISTORY - _CONTRAST**2 / 2))
    return np.minimum(random.poisson(density), 2**15 - 1).astype(np.int16), targets


def _write(output: Path, recipe: CosmoFlowRecipe, number: int) -> None:
    write_file(output, *universe(sample_random(recipe.seed, output.parent.name, number), recipe.side))


def is_generated(source: Source, index: int) -> bool:
    return source.path(index).name.startswith(_PREFIX)


def generate(root: Path, recipe: CosmoFlowRecipe) -> Stages:
    return [
        [
            Job(root / split / f"{_PREFIX}a{number:08}_000{SUFFIX}", _write, (recipe, number))
            for split, count in (("train", recipe.train), ("validation", recipe.validation))
            for number in range(count)
        ]
    ]
