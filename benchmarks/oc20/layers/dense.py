"""A linear layer for rows of edges, by the faster matrix product. PyTorch's takes the same library everywhere."""

from typing import Any

import torch
from torch import Tensor, nn

from mlhpc.core.distributed.device import autocast_type
from mlhpc.core.kernels.products import prefers_onednn, product


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows, matrix)
        return product(rows, matrix, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows, matrix = ctx.saved_tensors
        for_rows, for_matrix, for_bias = ctx.needs_input_grad
        if torch.is_grad_enabled():  # the pass that gives the forces, and asks nothing about parameters
            for_matrix = for_bias = False
        return (
            _Product.apply(gradient, matrix.T, None) if for_rows else None,
            product(rows.T, gradient) if for_matrix else None,
            gradient.sum(0) if for_bias else None,
        )


class Dense(nn.Linear):
    def forward(self, rows: Tensor) -> Tensor:
        matrix = self.weight.T
        if autocast_type(rows.device) or not prefers_onednn(rows, matrix):
            return super().forward(rows)
        if self.training:
            return _Product.apply(rows, matrix, self.bias)
        return _Product.apply(rows, matrix.detach(), None if self.bias is None else self.bias.detach())
