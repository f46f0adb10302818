"""Generating synthetic data sets of any size."""

from pathlib import Path
from typing import Any

from mlhpc.core.config.registry import Description
from mlhpc.core.config.settings import Generate
from mlhpc.core.data.generated import generation
from mlhpc.data_prep import runner


def generate(description: Description, root: Path, recipe: Generate, workers: int | None) -> dict[str, Any] | None:
    """Run this rank's part of the generation, and return a summary on rank 0."""
    root = root.absolute()

    def plan() -> runner.Preparation:
        stages = generation(description.data_format(), root, recipe)
        size = recipe.sample_bytes * (recipe.train + recipe.validation)
        return runner.Preparation({"command": "generate", "benchmark": description.name, **vars(recipe)}, stages, size)

    return runner.make(root, plan, workers)
