"""The whole network, with recycling (Alg. 2, 30 and 31).

It differs from the reference only in what it leaves out: what is the same in every pass is computed once, and torsions,
side chains and heads only in the last pass. The structure module and the heads always compute in float32.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mlhpc.benchmarks.openfold import chemistry
from mlhpc.benchmarks.openfold.network import embedders, frames
from mlhpc.benchmarks.openfold.network.frames import Frames
from mlhpc.benchmarks.openfold.network.layers import Norm, Projection
from mlhpc.benchmarks.openfold.network.stacks import EvoformerStack, ExtraMsaStack, Masks, TemplatePairStack
from mlhpc.benchmarks.openfold.network.structure import StructureModule, Trajectory
from mlhpc.benchmarks.openfold.settings import OpenFoldHparams
from mlhpc.core.distributed.device import full_precision

PLDDT_BINS, DISTOGRAM_BINS = 50, 64
_PSI = 2  # among the torsions


class FoldedChains(NamedTuple):
    """What the last pass gives. Positions are in angstroms."""

    trajectory: Trajectory
    raw_angles: Tensor  # [B, L, N, 7, (sin, cos)], after each block of the structure module
    angles: Tensor  # the same, normalised
    groups: Frames  # [B, N, 8]
    atoms: Tensor  # [B, N, 14, 3]
    lddt_logits: Tensor  # [B, N, 50]
    distogram_logits: Tensor  # [B, N, N, 64]
    masked_msa_logits: Tensor  # [B, S, N, 23]

    @property
    def plddt(self) -> Tensor:
        """The confidence in each residue, from 0 to 100."""
        centres = (torch.arange(PLDDT_BINS, device=self.atoms.device) + 0.5) * (100 / PLDDT_BINS)
        return (self.lddt_logits.softmax(-1) * centres).sum(-1)


class _Fixed(NamedTuple):
    """What is the same in every pass."""

    z: Tensor
    template_rows: Tensor | None
    template_pairs: Tensor | None  # already through their stack, unless that has dropout


class _Pass(NamedTuple):
    m: Tensor
    z: Tensor
    s: Tensor
    trajectory: Trajectory


class _PlddtHead(nn.Module):
    def __init__(self, sizes: OpenFoldHparams) -> None:
        super().__init__()
        self.layer_norm = Norm(sizes.c_s)
        self.linear_1 = Projection(sizes.c_s, sizes.plddt_dim, "relu")
        self.linear_2 = Projection(sizes.plddt_dim, sizes.plddt_dim, "relu")
        self.linear_3 = Projection(sizes.plddt_dim, PLDDT_BINS, "zero")

    def forward(self, s: Tensor) -> Tensor:
        return self.linear_3(self.linear_2(self.linear_1(self.layer_norm(s)).relu()).relu())


def _linear_head(width: int, classes: int) -> nn.Module:
    head = nn.Sequential()
    head.add_module("linear", Projection(width, classes, "zero"))
    return head


class AlphaFold(nn.Module):
    def __init__(self, sizes: OpenFoldHparams) -> None:
        super().__init__()
        self.input_embedder = embedders.InputEmbedder(sizes)
        self.recycling_embedder = embedders.RecyclingEmbedder(sizes)
        self.template_angle_embedder = embedders.TemplateAngleEmbedder(sizes)
        self.template_pair_embedder = embedders.TemplatePairEmbedder(sizes)
        self.template_pair_stack = TemplatePairStack(sizes)
        self.template_pointwise_attention = embedders.TemplatePointwiseAttention(sizes)
        self.extra_msa_embedder = embedders.ExtraMsaEmbedder(sizes)
        self.extra_msa_stack = ExtraMsaStack(sizes)
        self.evoformer_stack = EvoformerStack(sizes)
        self.structure_module = StructureModule(sizes)
        self.auxiliary_heads = heads = nn.ModuleDict()
        heads["plddt"] = _PlddtHead(sizes)
        heads["distogram"] = _linear_head(sizes.c_z, DISTOGRAM_BINS)
        heads["masked_msa"] = _linear_head(sizes.c_m, chemistry.MASK + 1)
        heads["experimentally_resolved"] = _linear_head(sizes.c_s, len(chemistry.ATOM37))  # its loss has weight 0

    def compile_blocks(self) -> None:
        for stack in (self.template_pair_stack, self.extra_msa_stack, self.evoformer_stack):
            stack.compile_blocks()

    def forward(self, batch: Mapping[str, Tensor], recompute: float = 0.0) -> FoldedChains:
        """Make as many passes as the alignment arrays [B, passes, S, N] hold. Only the last has gradients.

        `recompute` is the share of the blocks that the backward pass computes anew.
        """
        fixed, last = self._embed_once(batch, recompute), batch["msa_feat"].shape[1] - 1
        z, width = fixed.z, self.input_embedder.linear_tf_m.out_features
        recycled = z.new_zeros(1, 1, width), z.new_zeros(1, 1, 1, z.shape[-1]), z.new_zeros(1, 1, 3).float()
        with torch.no_grad():
            for number in range(last):
                m, z, _, trajectory = self._pass(batch, number, fixed, recycled, 0.0)
                recycled = m[:, 0], z, frames.pseudo_beta(trajectory.backbone, batch["aatype"])
        torch.clear_autocast_cache()  # the weights that it holds now were cast without gradients
        return self._predict(batch, self._pass(batch, last, fixed, recycled, recompute))

    def _embed_once(self, batch: Mapping[str, Tensor], recompute: float) -> _Fixed:
        z = self.input_embedder.pair(batch["target_feat"], batch["residue_index"])
        if not batch["template_mask"].shape[1]:
            return _Fixed(z, None, None)
        pairs = self.template_pair_embedder(batch)
        if not self.template_pair_stack.drops:
            pairs = self.template_pair_stack(pairs, batch["seq_mask"], recompute)
        return _Fixed(z, self.template_angle_embedder(batch), pairs)

    def _pass(
        self, batch: Mapping[str, Tensor], number: int, fixed: _Fixed, recycled: tuple[Tensor, ...], recompute: float
    ) -> _Pass:
        residue_mask, template_cells = batch["seq_mask"], None
        m = self.input_embedder(batch["target_feat"], batch["msa_feat"][:, number])
        row_update, pair_update = self.recycling_embedder(*recycled)
        rows, z = [m[:, :1] + row_update[:, None], m[:, 1:]], fixed.z + pair_update

        if fixed.template_rows is not None:
            pairs = fixed.template_pairs
            if self.template_pair_stack.drops:
                pairs = self.template_pair_stack(pairs, residue_mask, recompute)
            z = z + self.template_pointwise_attention(pairs, z, batch["template_mask"])
            rows.append(fixed.template_rows)
            template_cells = batch["template_torsion_angles_mask"][..., _PSI]

        names = ("extra_msa", "extra_has_deletion", "extra_deletion_value")
        extra = self.extra_msa_embedder(*(batch[name][:, number] for name in names))
        z = self.extra_msa_stack(extra, z, Masks.of(residue_mask, batch["extra_msa_mask"][:, number]), recompute)
        masks = Masks.of(residue_mask, batch["msa_mask"][:, number], template_cells)
        m, z, s = self.evoformer_stack(torch.cat(rows, 1), z, masks, recompute)
        with full_precision(z.device):
            trajectory = self.structure_module(s.float(), z.float(), residue_mask)
        return _Pass(m[:, : batch["msa_mask"].shape[2]], z, s, trajectory)

    def _predict(self, batch: Mapping[str, Tensor], last: _Pass) -> FoldedChains:
        trajectory, aatype, heads = last.trajectory, batch["aatype"], self.auxiliary_heads
        with full_precision(aatype.device):
            raw_angles = self.structure_module.angle_resnet(trajectory)
            angles = raw_angles / raw_angles.square().sum(-1, keepdim=True).clamp(min=1e-8).sqrt()
            groups = frames.group_frames(trajectory.backbone, angles[:, -1], aatype)
            distogram = heads["distogram"](last.z.float())
            return FoldedChains(
                trajectory,
                raw_angles,
                angles,
                groups,
                frames.atom14_positions(groups, aatype),
                heads["plddt"](trajectory.singles[:, -1]),
                distogram + distogram.transpose(1, 2),
                heads["masked_msa"](last.m.float()),
            )
