"""Gated attention over rows, columns and triangles (Alg. 7, 8, 13, 14 and 19). None of it stores its logits."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from mlhpc.benchmarks.openfold.network.layers import (
    Norm,
    Projection,
    chunk_rows,
    chunks,
    joined,
    key_bias,
    lean,
    stacked,
)

_LEAST_LOGITS_TO_RECOMPUTE = 2**15  # in a row; fewer are not worth a loop over the rows
# cuDNN's attention builds a kernel for each new length, and lengths differ from chain to chain.
_CUDA_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class _BiasedAttention(torch.autograd.Function):
    """Fused attention on a CPU, whose own backward kernel gives no gradient for the bias.

    The backward pass finds the weights again, one row at a time, so that they never leave the cache.
    """

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, bias: Tensor) -> Tensor:
        result = functional.scaled_dot_product_attention(query, key, value, bias.detach())
        ctx.save_for_backward(query, key, value, bias)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        query, key, value, bias = ctx.saved_tensors
        scale = query.shape[-1] ** -0.5
        d_query, d_key, d_value = query.new_empty(3, *query.shape)
        d_bias = torch.zeros_like(bias, dtype=torch.float32)
        for row in range(len(query)):
            own = row % len(bias)
            weights = torch.baddbmm(bias[own], query[row], key[row].mT, alpha=scale).softmax(-1)
            torch.bmm(weights.mT, gradient[row], out=d_value[row])
            d_logits = torch._softmax_backward_data(gradient[row] @ value[row].mT, weights, -1, weights.dtype)
            d_bias[own] += d_logits
            d_query[row].baddbmm_(d_logits, key[row], beta=0, alpha=scale)
            d_key[row].baddbmm_(d_logits.mT, query[row], beta=0, alpha=scale)
        return d_query, d_key, d_value, d_bias


def _attend(query: Tensor, key: Tensor, value: Tensor, bias: Tensor) -> Tensor:
    """Attend within [rows, heads, length, width]. The bias is broadcast to [rows, heads, length, length]."""
    if query.is_cuda:
        with sdpa_kernel(_CUDA_KERNELS):
            return functional.scaled_dot_product_attention(query, key, value, bias)
    if not query.is_cpu:  # with no fused gradient for the bias, torch keeps the logits, which `memory` does not count
        return lean(functional.scaled_dot_product_attention, query, key, value, bias)
    is_large = bias.numel() >= _LEAST_LOGITS_TO_RECOMPUTE * len(bias)
    if bias.requires_grad and is_large and not torch.compiler.is_compiling():
        return _BiasedAttention.apply(query, key, value, bias)
    return functional.scaled_dot_product_attention(query, key, value, bias)


class GatedAttention(nn.Module):
    """Attention within each row of [B, rows, length, width].

    Samples count as further heads, so that one pair bias per sample serves all rows without being copied.
    """

    def __init__(self, width: int, heads: int, head_width: int) -> None:
        super().__init__()
        self.heads, self.inner_width = heads, heads * head_width
        self.linear_q = Projection(width, self.inner_width, "glorot", bias=False)
        self.linear_k = Projection(width, self.inner_width, "glorot", bias=False)
        self.linear_v = Projection(width, self.inner_width, "glorot", bias=False)
        self.linear_o = Projection(self.inner_width, width, "zero")
        self.linear_g = Projection(width, self.inner_width, "gate")

    def projection(self) -> tuple[Tensor, Tensor]:
        """Return the weight and bias that give queries, keys, values and gates."""
        return stacked(self.linear_q, self.linear_k, self.linear_v, self.linear_g)

    def project(self, norm: Norm, parts: Sequence[Tensor]) -> Iterator[Tensor]:
        weight, bias = self.projection()
        for part in parts:
            yield lean(lambda rows: functional.linear(norm(rows), weight, bias), part)

    def forward(self, projected: Tensor, bias: Tensor) -> Tensor:
        """Attend with a bias of [rows or 1, B * heads, length or 1, length]."""
        *others, gate = projected.unflatten(-1, (4, self.heads, -1)).unbind(-3)
        query, key, value = (each.permute(1, 0, 3, 2, 4).flatten(1, 2) for each in others)
        attended = _attend(query, key, value, bias).unflatten(1, (-1, self.heads)).permute(1, 0, 3, 2, 4)
        return lean(self._gated_output, gate, attended)

    def _gated_output(self, gate: Tensor, attended: Tensor) -> Tensor:
        return self.linear_o((gate.sigmoid() * attended).flatten(-2))


def _pair_bias(logits: Tensor, mask: Tensor) -> Tensor:
    """Turn [B, N, N, heads], and a mask of keys [B, rows, N], into [rows, B * heads, N, N]."""
    keys = key_bias(mask, logits.dtype).transpose(0, 1)[:, :, None, None]
    return (logits.permute(0, 3, 1, 2).contiguous() + keys).flatten(1, 2)


class RowAttention(nn.Module):
    def __init__(self, width: int, pair_width: int, heads: int, head_width: int) -> None:
        super().__init__()
        self.layer_norm_m = Norm(width)
        self.layer_norm_z = Norm(pair_width)
        self.linear_z = Projection(pair_width, heads, "normal", bias=False)
        self.mha = GatedAttention(width, heads, head_width)

    def forward(self, m: Tensor, z: Tensor, residue_mask: Tensor, template_mask: Tensor | None) -> Tensor:
        """Only the last T rows, the templates', have gaps of their own. All others share the residues' mask."""
        logits = joined([lean(lambda rows: self.linear_z(self.layer_norm_z(rows)), part) for part in chunks(z)])
        groups = [(m, residue_mask[:, None])]
        if template_mask is not None:
            count = template_mask.shape[1]
            centres, templates = m.split([m.shape[1] - count, count], 1)
            groups = [(centres, residue_mask[:, None]), (templates, template_mask)]
        updates = []
        for rows, mask in groups:
            bias = _pair_bias(logits, mask)
            parts = chunks(rows) if len(bias) == 1 else [rows]
            updates += [self.mha(projected, bias) for projected in self.mha.project(self.layer_norm_m, parts)]
        return joined(updates)


class ColumnAttention(nn.Module):
    def __init__(self, width: int, heads: int, head_width: int) -> None:
        super().__init__()
        self.layer_norm_m = Norm(width)
        self.mha = GatedAttention(width, heads, head_width)

    def forward(self, m: Tensor, mask: Tensor) -> Tensor:
        columns = m.transpose(1, 2)
        bias = key_bias(mask, m.dtype).permute(2, 0, 1).repeat_interleave(self.mha.heads, 1)[:, :, None].contiguous()
        sizes = chunk_rows(columns)
        parts = zip(self.mha.project(self.layer_norm_m, chunks(columns, sizes)), chunks(bias, sizes, 0), strict=True)
        return joined([self.mha(*part) for part in parts]).transpose(1, 2)


class _GlobalAttention(nn.Module):
    def __init__(self, width: int, heads: int, head_width: int) -> None:
        super().__init__()
        self.heads = heads
        self.linear_q = Projection(width, heads * head_width, "glorot", bias=False)
        self.linear_k = Projection(width, head_width, "glorot", bias=False)
        self.linear_v = Projection(width, head_width, "glorot", bias=False)
        self.linear_g = Projection(width, heads * head_width, "gate")
        self.linear_o = Projection(heads * head_width, width, "zero")

    def forward(self, columns: Tensor, mask: Tensor) -> Tensor:
        """Attend within [B, N, S, width], with one query per column. The mask is [B, N, 1, S]."""
        mean = (mask / (mask.sum(-1, keepdim=True) + 1e-8)) @ columns
        query = self.linear_q(mean).view(*mean.shape[:2], self.heads, -1)
        logits = (query * query.shape[-1] ** -0.5) @ self.linear_k(columns).mT
        attended = (logits + key_bias(mask, logits.dtype)).softmax(-1) @ self.linear_v(columns)
        return self.linear_o(self.linear_g(columns).sigmoid() * attended.flatten(-2)[:, :, None])


class GlobalColumnAttention(nn.Module):
    def __init__(self, width: int, heads: int, head_width: int) -> None:
        super().__init__()
        self.layer_norm_m = Norm(width)
        self.global_attention = _GlobalAttention(width, heads, head_width)

    def forward(self, m: Tensor, mask: Tensor) -> Tensor:
        columns = m.transpose(1, 2)
        sizes = chunk_rows(columns)
        parts = zip(chunks(columns, sizes), chunks(mask.mT[:, :, None], sizes), strict=True)
        return joined([self.global_attention(self.layer_norm_m(part), keys) for part, keys in parts]).transpose(1, 2)


class TriangleAttention(nn.Module):
    def __init__(self, width: int, heads: int, head_width: int, starting: bool) -> None:
        super().__init__()
        self._starting = starting
        self.layer_norm = Norm(width)
        self.linear = Projection(width, heads, "normal", bias=False)
        self.mha = GatedAttention(width, heads, head_width)

    def forward(self, z: Tensor, residue_mask: Tensor) -> Tensor:
        projection = self.mha.projection()

        def project(rows: Tensor) -> tuple[Tensor, Tensor]:
            normed = self.layer_norm(rows)
            return self.linear(normed), functional.linear(normed, *projection)

        parts = [lean(project, part) for part in chunks(z if self._starting else z.transpose(1, 2))]
        bias = _pair_bias(joined([logits for logits, _ in parts]), residue_mask[:, None])
        update = joined([self.mha(projected, bias) for _, projected in parts])
        return update if self._starting else update.transpose(1, 2)
