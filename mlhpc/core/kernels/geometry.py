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

    def _backward(self, gradient: Tensor, x: Tensor, weight: Tensor, which: int) -> Tensor:
        wanted = [place == which for place in range(3)]
        return torch.ops.aten.convolution_backward(gradient, x, weight, None, *self._arguments(), wanted)[which]

    def input_gradient(self, gradient: Tensor, like_x: Tensor, weight: Tensor) -> Tensor:
        return self._backward(gradient, like_x, weight, 0)

    def weight_gradient(self, gradient: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        # With few channels, copying the patches costs more than oneDNN's kernel loses.
        if max(weight.shape[:2]) < (256 if has_avx512() else 64):
            return self._backward(gradient, x, weight, 1)
        pair = (x, gradient) if self.transposed else (gradient, x)
        return correlate(*pair, weight.shape[2:], self.stride, self.padding, self.dilation)
