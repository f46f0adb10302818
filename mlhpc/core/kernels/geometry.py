"""A convolution's three passes."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from mlhpc.core.kernels.products import correlate, has_avx512


class Geometry(NamedTuple):
    padding: list[int]
    dilation: list[int]
    stride: int = 1
    transposed: bool = False

    def _arguments(self) -> tuple[Any, ...]:
        axes, beyond = len(self.padding), self.stride - 1 if self.transposed else 0
        return [self.stride] * axes, self.padding, self.dilation, self.transposed, [beyond] * axes, 1

    def forward(self, x: Tensor, weight: Tensor) -> Tensor:
        return torch.convolution(x, weight, None, *self._arguments())

    def backward(self, gradient: Tensor, x: Tensor, weight: Tensor, for_x: bool = True) -> tuple[Tensor | None, Tensor]:
        """The gradients for `x`, if wanted, and for `weight`."""
        # With few channels, copying the patches costs more than oneDNN's kernel loses.
        by_products = max(weight.shape[:2]) >= (256 if has_avx512() else 64)
        wanted = [for_x, not by_products, False]
        of_x, of_weight, _ = torch.ops.aten.convolution_backward(gradient, x, weight, None, *self._arguments(), wanted)
        if by_products:
            pair = (x, gradient) if self.transposed else (gradient, x)
            of_weight = correlate(*pair, weight.shape[2:], self.stride, self.padding, self.dilation)
        return of_x, of_weight
