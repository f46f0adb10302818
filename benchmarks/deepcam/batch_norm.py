"""Batch norm over a group of ranks, on any device and backend. PyTorch's own refuses CPU tensors."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from mlhpc.core.distributed.collectives import Group


class _Pooled(torch.autograd.Function):
    """Every rank of the group has the same number of pixels: an incomplete batch is dropped."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, layer: Any, group: Group) -> Tensor:
        # Means and variances are gathered. Summing squares would cancel badly where a mean is large.
        moments = torch.stack(torch.var_mean(x.to(weight.dtype), (0, 2, 3), correction=0))
        variances, means = group.all_gather(moments).unbind(1)
        mean, variance = means.mean(0), variances.mean(0) + means.var(0, correction=0)
        ctx.count, ctx.group, ctx.eps = group.size * x.numel() // len(weight), group, layer.eps
        ctx.save_for_backward(x, weight, mean, variance)
        layer.running_mean.lerp_(mean, layer.momentum)
        layer.running_var.lerp_(variance * (ctx.count / (ctx.count - 1)), layer.momentum)
        layer.num_batches_tracked.add_(1)
        return functional.batch_norm(x, mean, variance, weight, bias, eps=layer.eps)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, variance = ctx.saved_tensors
        inverse = torch.rsqrt(variance + ctx.eps)
        # As if the statistics were constants; then what flows through them, which needs the whole group's sums.
        for_x, for_weight, for_bias = torch.ops.aten.native_batch_norm_backward(
            gradient, x, weight, mean, variance, mean, inverse, False, ctx.eps, [True, True, True]
        )
        spread, shift = ctx.group.all_reduce(torch.stack([for_weight, for_bias])) * (weight * inverse / ctx.count)
        slope = (spread * inverse).view(-1, 1, 1)
        for_x.sub_(torch.addcmul(shift.view(-1, 1, 1), x - mean.view(-1, 1, 1), slope))
        return for_x, for_weight, for_bias, None, None


class BatchNorm(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.bn = nn.BatchNorm2d(channels)  # the reference's keys have this extra level
        self.group: Group | None = None

    def forward(self, x: Tensor) -> Tensor:
        return self._pooled(x) if self.training and self.group is not None else self.bn(x)

    @torch.compiler.disable
    def _pooled(self, x: Tensor) -> Tensor:
        return _Pooled.apply(x, self.bn.weight, self.bn.bias, self.bn, self.group)


def pool_statistics(model: nn.Module, group: Group) -> None:
    for layer in model.modules():
        if isinstance(layer, BatchNorm):
            layer.group = group
