"""Counting the floating-point operations of a training step: its products and convolutions, a multiply-add as two.

On the meta device a model takes none of its short cuts for a processor, so the count is that of the plain operators,
and does not fall when a kernel learns to do less. A model that cannot run there is counted as it executes.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from mlhpc.core.benchmark.base import Benchmark
from mlhpc.core.data.source import Sample
from mlhpc.core.distributed.collectives import Group
from mlhpc.core.distributed.device import Hardware


def _convolution_backward(gradient: Tensor, x: Tensor, weight: Tensor, *rest: Any, out_val: Any) -> int:
    """Count a forward pass for each gradient. Torch's own formula takes a grouped weight's for a dense one's."""
    transposed, wanted = rest[4], rest[7]
    places = len(x) * math.prod((x if transposed else gradient).shape[2:])
    return 2 * places * weight.numel() * sum(wanted[:2])


_FORMULAS: dict[Any, Callable[..., int]] = {**flop_registry, torch.ops.aten.convolution_backward: _convolution_backward}


class FlopCounter(TorchDispatchMode):
    """Torch's FlopCounterMode hooks into modules, which a loss that takes gradients itself does not survive."""

    total = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if formula := _FORMULAS.get(func.overloadpacket):
            self.total += formula(*args, **(kwargs or {}), out_val=result)
        return result


def by_itself(given: Benchmark[Any], hardware: Hardware) -> Benchmark[Any]:
    """Return the same benchmark for a rank that makes no all-reduce."""
    return type(given)(given.settings, given.facts, given.batching, hardware, Group(device=hardware.device))


def _count_on(device: torch.device, given: Benchmark[Any], samples: Sequence[Sample]) -> float:
    benchmark = by_itself(given, dataclasses.replace(given.hardware, device=device, precision="fp32", graphs=False))
    with torch.device("meta" if device.type == "meta" else "cpu"):
        model = benchmark.model()
    parameters = [parameter for parameter in model.to(device).train().parameters() if parameter.requires_grad]
    batch = {name: tensor.to(device, copy=True) for name, tensor in benchmark.collate(samples).items()}
    with FlopCounter() as counter:
        for piece in benchmark.pieces(batch):
            benchmark.loss(model, piece).total.backward(inputs=parameters)
    return counter.total / len(samples)


def per_sample(benchmark: Benchmark[Any], samples: Sequence[Sample]) -> tuple[float, str]:
    """Return the mean count of a sample, and whether the count is of the `plain` operators or of those `executed`."""
    try:
        return _count_on(torch.device("meta"), benchmark, samples), "plain"
    except Exception:  # whatever a model raises when its shapes depend on values
        return _count_on(benchmark.hardware.device, benchmark, samples), "executed"
