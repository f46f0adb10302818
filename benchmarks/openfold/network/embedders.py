"""Turning features, templates and the previous pass into the network's representations (Alg. 2 to 4, 17 and 32)."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from mlhpc.benchmarks.openfold import chemistry
from mlhpc.benchmarks.openfold.network.frames import squared_distances
from mlhpc.benchmarks.openfold.network.layers import Norm, Projection, key_bias, one_hot
from mlhpc.benchmarks.openfold.settings import OpenFoldHparams

_MOST_OFFSET = 32
_RECYCLING_BINS, _TEMPLATE_BINS = 15, 39
_TEMPLATE_TOKENS, _MSA_TOKENS = chemistry.GAP + 1, chemistry.MASK + 1


def _distance_bins(points: Tensor, last_edge: float, bins: int, last_square: float) -> Tensor:
    """Encode all distances among [..., N, 3]. One on an edge, or below the first, is in no bin."""
    lower = torch.linspace(3.25, last_edge, bins, device=points.device) ** 2
    upper = torch.cat([lower[1:], lower.new_full((1,), last_square)])
    squares = squared_distances(points, points)[..., None]
    return ((squares > lower) & (squares < upper)).float()


class InputEmbedder(nn.Module):
    def __init__(self, sizes: OpenFoldHparams) -> None:
        super().__init__()
        self.linear_tf_z_i = Projection(22, sizes.c_z)
        self.linear_tf_z_j = Projection(22, sizes.c_z)
        self.linear_tf_m = Projection(22, sizes.c_m)
        self.linear_msa_m = Projection(49, sizes.c_m)
        self.linear_relpos = Projection(2 * _MOST_OFFSET + 1, sizes.c_z)

    def pair(self, target: Tensor, residue_index: Tensor) -> Tensor:
        offsets = (residue_index[:, :, None] - residue_index[:, None]).clamp(-_MOST_OFFSET, _MOST_OFFSET)
        positions = self.linear_relpos(one_hot(offsets + _MOST_OFFSET, 2 * _MOST_OFFSET + 1))
        return self.linear_tf_z_i(target)[:, :, None] + self.linear_tf_z_j(target)[:, None] + positions

    def forward(self, target: Tensor, msa: Tensor) -> Tensor:
        return self.linear_msa_m(msa) + self.linear_tf_m(target)[:, None]


class RecyclingEmbedder(nn.Module):
    def __init__(self, sizes: OpenFoldHparams) -> None:
        super().__init__()
        self.linear = Projection(_RECYCLING_BINS, sizes.c_z)
        self.layer_norm_m = Norm(sizes.c_m)
        self.layer_norm_z = Norm(sizes.c_z)

    def forward(self, first_row: Tensor, z: Tensor, pseudo_beta: Tensor) -> tuple[Tensor, Tensor]:
        bins = _distance_bins(pseudo_beta, 20.75, _RECYCLING_BINS, 1e8)
        return self.layer_norm_m(first_row), self.layer_norm_z(z) + self.linear(bins)


class TemplateAngleEmbedder(nn.Module):
    def __init__(self, sizes: OpenFoldHparams) -> None:
        super().__init__()
        self.linear_1 = Projection(57, sizes.c_m, "relu")
        self.linear_2 = Projection(sizes.c_m, sizes.c_m, "relu")

    def forward(self, batch: Mapping[str, Tensor]) -> Tensor:
        features = [
            one_hot(batch["template_aatype"], _TEMPLATE_TOKENS),
            batch["template_torsion_angles_sin_cos"].flatten(-2),
            batch["template_alt_torsion_angles_sin_cos"].flatten(-2),
            batch["template_torsion_angles_mask"],
        ]
        return self.linear_2(self.linear_1(torch.cat(features, -1)).relu())


class TemplatePairEmbedder(nn.Module):
    def __init__(self, sizes: OpenFoldHparams) -> None:
        super().__init__()
        self.linear = Projection(88, sizes.c_t, "relu")

    def forward(self, batch: Mapping[str, Tensor]) -> Tensor:
        def both(mask: Tensor) -> Tensor:
            return (mask[..., :, None] * mask[..., None, :])[..., None]

        bins = _distance_bins(batch["template_pseudo_beta"], 50.75, _TEMPLATE_BINS, 1e5)
        tokens, cells = one_hot(batch["template_aatype"], _TEMPLATE_TOKENS), bins.shape[:-1]
        features = [
            bins,
            both(batch["template_pseudo_beta_mask"]),
            tokens[:, :, None].expand(*cells, -1),
            tokens[:, :, :, None].expand(*cells, -1),
            bins.new_zeros(*cells, 3),  # where the supplement has a unit vector
            bins.new_ones(*cells, 1),
        ]
        has_backbone = batch["template_all_atom_mask"][..., : chemistry.C + 1].amin(-1)
        return self.linear(torch.cat(features, -1) * both(has_backbone))


class TemplatePointwiseAttention(nn.Module):
    """Each pair of residues attends to the same pair in the templates. So few keys need no attention kernel."""

    def __init__(self, sizes: OpenFoldHparams) -> None:
        super().__init__()
        self._heads, inner = (sizes.pair_heads, sizes.template_head_dim), sizes.pair_heads * sizes.template_head_dim
        self.mha = nn.ModuleDict()
        self.mha["linear_q"] = Projection(sizes.c_z, inner, "glorot", bias=False)
        self.mha["linear_k"] = Projection(sizes.c_t, inner, "glorot", bias=False)
        self.mha["linear_v"] = Projection(sizes.c_t, inner, "glorot", bias=False)
        self.mha["linear_o"] = Projection(inner, sizes.c_z, "zero")

    def forward(self, templates: Tensor, z: Tensor, template_mask: Tensor) -> Tensor:
        query = self.mha["linear_q"](z).unflatten(-1, self._heads) * self._heads[1] ** -0.5
        key, value = (self.mha[name](templates).unflatten(-1, self._heads) for name in ("linear_k", "linear_v"))
        logits = (query[:, None] * key).sum(-1) + key_bias(template_mask, z.dtype)[:, :, None, None, None]
        attended = (logits.softmax(1).to(value.dtype)[..., None] * value).sum(1)
        return self.mha["linear_o"](attended.flatten(-2)) * template_mask.amax(1).to(z.dtype)[:, None, None, None]


class ExtraMsaEmbedder(nn.Module):
    def __init__(self, sizes: OpenFoldHparams) -> None:
        super().__init__()
        self.linear = Projection(_MSA_TOKENS + 2, sizes.c_e)

    def forward(self, tokens: Tensor, has_deletion: Tensor, deletion_value: Tensor) -> Tensor:
        features = [one_hot(tokens, _MSA_TOKENS), has_deletion[..., None], deletion_value[..., None]]
        return self.linear(torch.cat(features, -1))
