"""Convolutions that pad to keep the size, by the fastest route that this processor has."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from mlhpc.core.distributed.device import autocast_type
from mlhpc.core.kernels import winograd
from mlhpc.core.kernels.geometry import Geometry

_LEAST_MULTIPLICATIONS = 1e9  # in a layer; in a smaller one the detours cost more than they save


class _Direct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.geometry = geometry
        return geometry.forward(x, weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        for_x = ctx.geometry.input_gradient(gradient, x, weight) if ctx.needs_input_grad[0] else None
        return for_x, ctx.geometry.weight_gradient(gradient, x, weight), None


def convolve(x: Tensor, weight: Tensor, stride: int = 1, dilation: int = 1, transposed: bool = False) -> Tensor:
    """Convolve with a kernel of odd width, without groups or bias. Strides divide the size, unless transposed."""
    if lower := autocast_type(x.device):
        x, weight = x.to(lower), weight.to(lower)
    kernel = weight.shape[2:]
    tuned = x.is_cpu and x.stride(1) == 1 and not torch.compiler.is_compiling()
    if tuned and kernel.numel() == 1:
        dilation = 2  # changes nothing, but on one thread PyTorch would otherwise pass oneDNN over
    geometry = Geometry([dilation * (size // 2) for size in kernel], [dilation] * len(kernel), stride, transposed)
    if not tuned or kernel.numel() == 1 or x.numel() // x.shape[1] * weight.numel() < _LEAST_MULTIPLICATIONS:
        return geometry.forward(x, weight)
    if stride == 1 and not transposed and winograd.suits(x, weight, dilation):
        return winograd.convolve(x, weight, dilation)
    return _Direct.apply(x, weight, geometry)
