"""The three stacks of blocks: the Evoformer (Alg. 6), the extra rows' (Alg. 18) and the templates' (Alg. 16)."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mlhpc.benchmarks.openfold.network.attention import (
    ColumnAttention,
    GlobalColumnAttention,
    RowAttention,
    TriangleAttention,
)
from mlhpc.benchmarks.openfold.network.layers import Norm, Projection
from mlhpc.benchmarks.openfold.network.updates import OuterProductMean, Transition, TriangleMultiplication
from mlhpc.benchmarks.openfold.settings import OpenFoldHparams

_ROW_DROPOUT, _TRIANGLE_DROPOUT = 0.15, 0.25


class Masks(NamedTuple):
    residues: Tensor  # [B, N]
    cells: Tensor  # [B, S, N]
    template_cells: Tensor | None  # [B, T, N], the last rows of `cells`
    shared_rows: Tensor  # [B, N, N, 1], how many rows are unmasked at both residues; 1 for padding

    @classmethod
    def of(cls, residues: Tensor, cells: Tensor, template_cells: Tensor | None = None) -> "Masks":
        counts = cells.amax(2).sum(1)[:, None, None] * residues[:, :, None] * residues[:, None]
        if template_cells is not None:
            counts = counts + (template_cells[..., None] * template_cells[:, :, None]).sum(1)
            cells = torch.cat([cells, template_cells], 1)
        else:  # a view's strides follow the number of passes, and a compiled block would be compiled again for each
            cells = cells.clone(memory_format=torch.contiguous_format)
        # Padded pairs would gain 1,000 times a bias in every block. float16 overflows, and the NaN reaches real pairs.
        counts = counts + (1 - residues[:, :, None] * residues[:, None])
        return cls(residues, cells, template_cells, counts[..., None])


class Kept(NamedTuple):
    """Dropout's factors for one block, each shared by all rows; None without dropout.

    They are drawn outside the block, so that computing it anew needs no generator's state.
    """

    rows: Tensor | None = None
    outgoing: Tensor | None = None
    incoming: Tensor | None = None
    starting: Tensor | None = None
    ending: Tensor | None = None  # shared by all columns

    @classmethod
    def draw(cls, z: Tensor, m: Tensor | None = None) -> "Kept":
        def factors(like: Tensor, count: int, rate: float) -> Tensor:
            return nn.functional.dropout(like.new_ones(count, len(like), 1, *like.shape[2:]), rate)

        outgoing, incoming, starting, ending = factors(z, 4, _TRIANGLE_DROPOUT)
        rows = None if m is None else factors(m, 1, _ROW_DROPOUT)[0]
        return cls(rows, outgoing, incoming, starting, ending.transpose(1, 2))


def _add(values: Tensor, update: Tensor, kept: Tensor | None) -> Tensor:
    return values + update if kept is None else torch.addcmul(values, update, kept)


class TemplateBlock(nn.Module):
    def __init__(self, sizes: OpenFoldHparams) -> None:
        super().__init__()
        self.tri_att_start = TriangleAttention(sizes.c_t, sizes.pair_heads, sizes.template_head_dim, starting=True)
        self.tri_att_end = TriangleAttention(sizes.c_t, sizes.pair_heads, sizes.template_head_dim, starting=False)
        self.tri_mul_out = TriangleMultiplication(sizes.c_t, outgoing=True)
        self.tri_mul_in = TriangleMultiplication(sizes.c_t, outgoing=False)
        self.pair_transition = Transition(sizes.c_t, 2)

    def forward(self, t: Tensor, residue_mask: Tensor, kept: Kept) -> Tensor:
        t = _add(t, self.tri_att_start(t, residue_mask), kept.starting)
        t = _add(t, self.tri_att_end(t, residue_mask), kept.ending)
        t = _add(t, self.tri_mul_out(t, residue_mask), kept.outgoing)
        t = _add(t, self.tri_mul_in(t, residue_mask), kept.incoming)
        return t + self.pair_transition(t)


class _BlockCore(nn.Module):
    def __init__(self, sizes: OpenFoldHparams, width: int) -> None:
        super().__init__()
        self.msa_transition = Transition(width, 4)
        self.outer_product_mean = OuterProductMean(width, sizes.c_z, sizes.outer_dim)
        self.tri_mul_out = TriangleMultiplication(sizes.c_z, outgoing=True)
        self.tri_mul_in = TriangleMultiplication(sizes.c_z, outgoing=False)
        self.tri_att_start = TriangleAttention(sizes.c_z, sizes.pair_heads, sizes.pair_head_dim, starting=True)
        self.tri_att_end = TriangleAttention(sizes.c_z, sizes.pair_heads, sizes.pair_head_dim, starting=False)
        self.pair_transition = Transition(sizes.c_z, 4)

    def forward(self, m: Tensor, z: Tensor, masks: Masks, kept: Kept) -> tuple[Tensor, Tensor]:
        m = m + self.msa_transition(m)
        z = z + self.outer_product_mean(m, masks.cells, masks.shared_rows)
        z = _add(z, self.tri_mul_out(z, masks.residues), kept.outgoing)
        z = _add(z, self.tri_mul_in(z, masks.residues), kept.incoming)
        z = _add(z, self.tri_att_start(z, masks.residues), kept.starting)
        z = _add(z, self.tri_att_end(z, masks.residues), kept.ending)
        return m, z + self.pair_transition(z)


class EvoformerBlock(nn.Module):
    def __init__(self, sizes: OpenFoldHparams, extra: bool = False) -> None:
        super().__init__()
        width, head_width = (sizes.c_e, sizes.extra_msa_head_dim) if extra else (sizes.c_m, sizes.msa_head_dim)
        self.msa_att_row = RowAttention(width, sizes.c_z, sizes.msa_heads, head_width)
        self.msa_att_col = (GlobalColumnAttention if extra else ColumnAttention)(width, sizes.msa_heads, head_width)
        self.core = _BlockCore(sizes, width)

    def forward(self, m: Tensor, z: Tensor, masks: Masks, kept: Kept) -> tuple[Tensor, Tensor]:
        m = _add(m, self.msa_att_row(m, z, masks.residues, masks.template_cells), kept.rows)
        m = m + self.msa_att_col(m, masks.cells)
        return self.core(m, z, masks, kept)


class _Stack(nn.Module):
    def __init__(self, blocks: Iterable[nn.Module], dropout: bool) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(blocks)
        self._dropout = dropout
        self._compiled: Callable[..., Any] | None = None

    @property
    def drops(self) -> bool:
        return self._dropout and self.training

    def compile_blocks(self) -> None:
        """Compile one block for all, and only for training, whose shapes are fixed."""
        if self.blocks:
            self._compiled = torch.compile(type(self.blocks[0]).forward, dynamic=False)

    def _run(self, number: int, recompute: float, *inputs: Any) -> Any:
        """Run a block. The backward pass computes the first ones anew, when the others' memory is free again."""
        function: Callable[..., Any] = self.blocks[number]
        if self._compiled is not None and self.training:
            function, inputs = self._compiled, (function, *inputs)
        if torch.is_grad_enabled() and number < math.ceil(recompute * len(self.blocks)):
            return checkpoint(function, *inputs, use_reentrant=False, preserve_rng_state=False)
        return function(*inputs)


class TemplatePairStack(_Stack):
    def __init__(self, sizes: OpenFoldHparams) -> None:
        super().__init__((TemplateBlock(sizes) for _ in range(sizes.template_blocks)), sizes.dropout)
        self.layer_norm = Norm(sizes.c_t)

    def forward(self, templates: Tensor, residue_mask: Tensor, recompute: float) -> Tensor:
        """Refine [B, T, N, N, c_t], each template on its own."""
        t, residue_mask = templates.flatten(0, 1), residue_mask.repeat_interleave(templates.shape[1], 0)
        t = t if torch.is_grad_enabled() else t.detach()  # so that one compiled block serves the first and the rest
        for number in range(len(self.blocks)):
            t = self._run(number, recompute, t, residue_mask, Kept.draw(t) if self.drops else Kept())
        return self.layer_norm(t).view(templates.shape)


class _AlignmentStack(_Stack):
    def _refine(self, m: Tensor, z: Tensor, masks: Masks, recompute: float) -> tuple[Tensor, Tensor]:
        for number in range(len(self.blocks)):
            m, z = self._run(number, recompute, m, z, masks, Kept.draw(z, m) if self.drops else Kept())
        return m, z


class ExtraMsaStack(_AlignmentStack):
    def __init__(self, sizes: OpenFoldHparams) -> None:
        super().__init__((EvoformerBlock(sizes, extra=True) for _ in range(sizes.extra_msa_blocks)), sizes.dropout)

    def forward(self, extra: Tensor, z: Tensor, masks: Masks, recompute: float) -> Tensor:
        return self._refine(extra, z, masks, recompute)[1]


class EvoformerStack(_AlignmentStack):
    def __init__(self, sizes: OpenFoldHparams) -> None:
        super().__init__((EvoformerBlock(sizes) for _ in range(sizes.evoformer_blocks)), sizes.dropout)
        self.linear = Projection(sizes.c_m, sizes.c_s)

    def forward(self, m: Tensor, z: Tensor, masks: Masks, recompute: float) -> tuple[Tensor, Tensor, Tensor]:
        m, z = self._refine(m, z, masks, recompute)
        return m, z, self.linear(m[:, 0])
