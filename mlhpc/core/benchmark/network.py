"""Making a benchmark's network, with the shapes of all its parameters known."""

from typing import Any

import numpy as np
import torch
from torch import nn

from mlhpc.core.benchmark.base import Benchmark
from mlhpc.errors import InputError


def new_model(benchmark: Benchmark[Any]) -> nn.Module:
    """Return a fresh network. Lazy layers, such as PyG's with -1 input channels, are shaped by a synthetic sample."""
    model, device = benchmark.model(), benchmark.hardware.device
    if not isinstance(model, nn.Module):
        raise InputError(f"{type(benchmark).__name__}.model must return a torch.nn.Module, not {model!r:.60}")
    if not any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        return model
    batch = benchmark.collate([benchmark.made_up(np.random.RandomState(0))])
    model.to(device).eval()
    with torch.no_grad():
        for piece in benchmark.pieces({name: tensor.to(device) for name, tensor in batch.items()}):
            benchmark.score(model, piece)
    return model.train()
