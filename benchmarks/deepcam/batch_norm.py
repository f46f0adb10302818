"""Batch norm over a group of ranks, on any device and backend.

PyTorch's `SyncBatchNorm` refuses CPU tensors and MPI, waits for the device in every layer, and splits a compiled model.
Here every rank of a group has the same number of pixels, since an incomplete batch is dropped.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from mlhpc.core.distributed.collectives import Group
from mlhpc.core.kernels import traceable_collectives


def _dense(x: Tensor) -> Tensor:
    return x if x.is_contiguous(memory_format=torch.channels_last) else x.contiguous()


@functools.cache
def _counts(pixels: int, ranks: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.full((ranks,), pixels, dtype=dtype, device=device)


class _Fused(torch.autograd.Function):
    """Uses the kernels behind `SyncBatchNorm`, which only GPUs have."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, layer: Any, group: Group) -> Tensor:
        x, pixels = _dense(x), x.numel() // len(weight)
        means, inverses = group.all_gather(torch.stack(torch.batch_norm_stats(x, layer.eps))).unbind(1)
        counts = _counts(pixels, group.size, layer.running_mean.dtype, x.device)
        mean, inverse = torch.batch_norm_gather_stats_with_counts(
            x, means, inverses, layer.running_mean, layer.running_var, layer.momentum, layer.eps, counts
        )
        ctx.save_for_backward(x, weight, mean, inverse)
        ctx.group, ctx.counts = group, _counts(pixels, group.size, torch.int32, x.device)
        return torch.batch_norm_elemt(x, weight, bias, mean, inverse, layer.eps)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, mean, inverse), gradient = ctx.saved_tensors, _dense(gradient)
        *sums, for_weight, for_bias = torch.batch_norm_backward_reduce(
            gradient, x, mean, inverse, weight, True, True, True
        )
        total, moment = ctx.group.all_reduce(torch.stack(sums))
        for_x = torch.batch_norm_backward_elemt(gradient, x, mean, inverse, weight, total, moment, ctx.counts)
        return for_x, for_weight, for_bias, None, None


class _Portable(torch.autograd.Function):
    """Normalises by the group's mean and variance with common operators, which a CPU has and a compiler can fuse."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        mean: Tensor,
        variance: Tensor,
        eps: float,
        key: int,
        count: int,
    ) -> Tensor:
        ctx.save_for_backward(x, weight, mean, variance)
        ctx.eps, ctx.key, ctx.count = eps, key, count
        return functional.batch_norm(x, mean, variance, weight, bias, eps=eps)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, variance = ctx.saved_tensors
        inverse = torch.rsqrt(variance + ctx.eps)
        # As if the statistics were constants; then what flows through them, which needs the whole group's sums.
        for_x, for_weight, for_bias = torch.ops.aten.native_batch_norm_backward(
            gradient, x, weight, mean, variance, mean, inverse, False, ctx.eps, [True, True, True]
        )
        sums = traceable_collectives.all_reduce(torch.stack([for_weight, for_bias]), ctx.key)
        spread, shift = sums * (weight * inverse / ctx.count)
        slope = (spread * inverse).view(-1, 1, 1)
        for_x.sub_(torch.addcmul(shift.view(-1, 1, 1), x - mean.view(-1, 1, 1), slope))
        return for_x, for_weight, for_bias, None, None, None, None, None


class BatchNorm(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.bn = nn.BatchNorm2d(channels)  # the reference's keys have this extra level
        self.group: Group | None = None
        self.group_key = 0

    def forward(self, x: Tensor) -> Tensor:
        layer: Any = self.bn
        if not self.training or self.group is None:
            return layer(x)
        layer.num_batches_tracked.add_(1)
        if not x.is_cpu and not torch.compiler.is_compiling():
            return _Fused.apply(x, layer.weight, layer.bias, layer, self.group)

        # Means and variances are gathered. Summing squares would cancel badly where a mean is large.
        moments = torch.stack(torch.var_mean(x.detach().to(layer.weight.dtype), (0, 2, 3), correction=0))
        variances, means = traceable_collectives.all_gather(moments, self.group_key, self.group.size).unbind(1)
        mean, variance = means.mean(0), variances.mean(0) + means.var(0, correction=0)
        count = self.group.size * x.numel() // len(mean)
        layer.running_mean.lerp_(mean, layer.momentum)
        layer.running_var.lerp_(variance * (count / (count - 1)), layer.momentum)
        return _Portable.apply(x, layer.weight, layer.bias, mean, variance, layer.eps, self.group_key, count)


def pool_statistics(model: nn.Module, group: Group) -> None:
    key = traceable_collectives.register(group)
    for layer in model.modules():
        if isinstance(layer, BatchNorm):
            layer.group, layer.group_key = group, key
