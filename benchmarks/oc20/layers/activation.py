"""SiLU with a hand-written second derivative.

Training differentiates twice. PyTorch then takes SiLU's first derivative apart into many small operations, and keeps
a tensor for each; these two functions keep the input alone.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable


def _second_derivatives(outer: Tensor, inner: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gradients of sum(outer * inner * silu'(z)) with respect to `inner` and `z`."""
    gate = torch.sigmoid(z)
    curvature = torch.addcmul(z, z, gate, value=-2).add_(2)  # silu'' = gate (1 - gate) (2 + z (1 - 2 gate))
    curvature.mul_(outer).mul_(inner)
    return torch.ops.aten.silu_backward(outer, z), torch.ops.aten.sigmoid_backward(curvature, gate)


class _Slope(torch.autograd.Function):
    second_derivatives: Callable[..., tuple[Tensor, Tensor]] = staticmethod(_second_derivatives)

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, z: Tensor) -> Tensor:
        ctx.save_for_backward(gradient, z)
        return torch.ops.aten.silu_backward(gradient, z)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor, Tensor]:
        return _Slope.second_derivatives(outer, *(saved.detach() for saved in ctx.saved_tensors))


class _Silu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, z: Tensor) -> Tensor:
        ctx.save_for_backward(z)
        return torch.nn.functional.silu(z)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _Slope.apply(gradient, *ctx.saved_tensors)


silu: Callable[[Tensor], Tensor] = _Silu.apply


def fuse() -> None:
    """Compile the second derivative into one kernel. `torch.compile` refuses the network itself."""
    _Slope.second_derivatives = staticmethod(torch.compile(_second_derivatives, dynamic=True))
