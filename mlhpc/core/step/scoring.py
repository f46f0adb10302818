"""One step of validation."""

from typing import Any

import torch
from torch import nn

from mlhpc.core.benchmark.base import Batch, Benchmark, Totals
from mlhpc.core.kernels import float16


@torch.no_grad()
def score_batch(benchmark: Benchmark[Any], model: nn.Module, batch: Batch) -> list[Totals]:
    """Return the totals of each of the batch's pieces."""
    with benchmark.hardware.autocast(), float16.fast_products(benchmark.hardware, benchmark.settings.compile):
        return [benchmark.score(model, piece) for piece in benchmark.pieces(batch)]
