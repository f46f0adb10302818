"""Convolution and max pooling without keeping what lies between them, which is nine tenths of the activations."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

_SLAB_ELEMENTS = 2**21  # of a convolution's output, so that it is pooled while in the cache
_TWOS = [2, 2, 2]


class _Pool(torch.autograd.Function):
    """Max pooling that does not keep its input. PyTorch's does, though its backward pass needs only the layout."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        pooled, winners = functional.max_pool3d(x, 2, return_indices=True)
        places = x.shape[2:].numel()
        ctx.save_for_backward(winners.to(torch.int16 if places <= 2**15 else torch.int32))
        ctx.layout = x.shape, x.stride()
        return pooled

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        like_input, winners = gradient.new_empty_strided(*ctx.layout), ctx.saved_tensors[0].long()
        return torch.ops.aten.max_pool3d_with_indices_backward.grad_input(
            gradient, like_input, _TWOS, _TWOS, [0] * 3, [1] * 3, False, winners, grad_input=like_input
        )


def pool(x: Tensor) -> Tensor:
    return _Pool.apply(x) if x.is_cpu and not torch.compiler.is_compiling() else functional.max_pool3d(x, 2)


def slab_depth(x: Tensor, weight: Tensor) -> int | None:
    """Return how many output planes to compute at a time, or None if the output is small or cannot be split."""
    _, _, depth, *sides = x.shape
    if not x.is_cpu or x.requires_grad or depth % 4 or torch.compiler.is_compiling():
        return None
    fitting = max(4, _SLAB_ELEMENTS // (len(weight) * math.prod(sides)))
    return next(planes for planes in range(fitting // 4 * 4, 0, -4) if depth % planes == 0) if fitting < depth else None


def pooled_in_slabs(x: Tensor, weight: Tensor, planes: int) -> Tensor:
    """Compute pool(conv3d(x, weight, padding="same")) slab by slab, for a kernel of odd width."""
    margin, half = weight.shape[2] // 2, planes // 2
    padded = functional.pad(x.movedim(1, -1), (0, 0, 0, 0, 0, 0, margin, margin))
    # A slab goes as a batch of its two halves: given one shallow sample, PyTorch passes oneDNN over.
    halves = padded.unfold(1, half + 2 * margin, half).movedim(-1, 2)
    slabs = [slab.movedim(-1, 1) for sample in halves for slab in sample.split(2)]
    pooled = [pool(functional.conv3d(slab, weight, padding=(0, margin, margin))).movedim(1, -1) for slab in slabs]
    return torch.cat(pooled).view(len(x), -1, *pooled[0].shape[2:]).movedim(-1, 1)
