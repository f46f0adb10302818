"""The structure module, which turns the single and pair representations into frames and torsions (Alg. 20 to 23)."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from mlhpc.benchmarks.openfold.network.frames import Frames, turned
from mlhpc.benchmarks.openfold.network.layers import Norm, Projection, key_bias, lean, stacked
from mlhpc.benchmarks.openfold.settings import OpenFoldHparams

_UNIT = 10.0  # angstroms, in which the module measures translations
_DROPOUT = 0.1


class Trajectory(NamedTuple):
    """The state after each of the L blocks."""

    singles: Tensor  # [B, L, N, c_s]
    quaternions: Tensor  # [B, L, N, 4]
    frames: Frames  # [B, L, N], in angstroms
    initial: Tensor  # [B, N, c_s], the normed input

    @property
    def backbone(self) -> Frames:
        return Frames(self.frames.rotation[:, -1], self.frames.origin[:, -1])


class InvariantPointAttention(nn.Module):
    def __init__(self, sizes: OpenFoldHparams) -> None:
        super().__init__()
        heads, width = sizes.ipa_heads, sizes.ipa_head_dim
        self._heads, self._points = heads, [sizes.ipa_qk_points, sizes.ipa_v_points]
        self.head_weights = nn.Parameter(torch.full((heads,), math.log(math.e - 1)))
        self.linear_q = Projection(sizes.c_s, heads * width)
        self.linear_kv = Projection(sizes.c_s, 2 * heads * width)
        self.linear_q_points = Projection(sizes.c_s, 3 * heads * sizes.ipa_qk_points)
        self.linear_kv_points = Projection(sizes.c_s, 3 * heads * sum(self._points))
        self.linear_b = Projection(sizes.c_z, heads)
        self.linear_out = Projection(heads * (width + 4 * sizes.ipa_v_points + sizes.c_z), sizes.c_s, "zero")

    def pair_bias(self, z: Tensor, residue_mask: Tensor) -> Tensor:
        """Return the part of the logits [B, heads, N, N] that all blocks share."""
        return self.linear_b(z).permute(0, 3, 1, 2) / math.sqrt(3) + key_bias(residue_mask, z.dtype)[:, None, None]

    def _global_points(self, projected: Tensor, frames: Frames) -> Tensor:
        """Turn [B, N, (xyz, head, point)] into [B, head, N, (point, xyz)]."""
        points = frames.to_global(projected.unflatten(-1, (3, -1)).mT)
        return points.reshape(*points.shape[:2], self._heads, -1).transpose(1, 2)

    def forward(self, s: Tensor, z: Tensor, bias: Tensor, frames: Frames) -> Tensor:
        layers = (self.linear_q, self.linear_kv, self.linear_q_points, self.linear_kv_points)
        projected = functional.linear(s, *stacked(*layers)).split([layer.out_features for layer in layers], -1)
        query = projected[0].unflatten(-1, (self._heads, -1)).transpose(1, 2)
        key, value = projected[1].unflatten(-1, (self._heads, -1)).transpose(1, 2).chunk(2, -1)
        frames = frames.unsqueeze(2)
        query_points = self._global_points(projected[2], frames)
        key_points, value_points = self._global_points(projected[3], frames).split([3 * n for n in self._points], -1)

        gamma = functional.softplus(self.head_weights) / (2 * math.sqrt(3 * 4.5 * self._points[0]))
        squares = lean(_squared_gaps, query_points[:, :, :, None], key_points[:, :, None])
        logits = bias.add(query @ key.mT, alpha=(3 * query.shape[-1]) ** -0.5) - gamma[:, None, None] * squares
        weights = logits.softmax(-1)

        points = (weights @ value_points).transpose(1, 2).reshape(*s.shape[:2], -1, 3)
        points = frames.to_local(points)
        results = [
            (weights @ value).transpose(1, 2).flatten(2),
            points.mT.flatten(2),
            (points.square().sum(-1) + 1e-8).sqrt(),
            (weights.transpose(1, 2) @ z).flatten(2),
        ]
        return self.linear_out(torch.cat(results, -1))


def _squared_gaps(first: Tensor, second: Tensor) -> Tensor:
    return (first - second).square().sum(-1)


class _SingleTransition(nn.Module):
    def __init__(self, sizes: OpenFoldHparams) -> None:
        super().__init__()
        self.linear_1 = Projection(sizes.c_s, sizes.c_s, "relu")
        self.linear_2 = Projection(sizes.c_s, sizes.c_s, "relu")
        self.linear_3 = Projection(sizes.c_s, sizes.c_s, "zero")
        self.dropout = nn.Dropout(_DROPOUT if sizes.dropout else 0)
        self.layer_norm = Norm(sizes.c_s)

    def forward(self, s: Tensor) -> Tensor:
        s = s + self.linear_3(self.linear_2(self.linear_1(s).relu()).relu())
        return self.layer_norm(self.dropout(s))


class _AngleLayer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.linear_1 = Projection(width, width, "relu")
        self.linear_2 = Projection(width, width, "zero")

    def forward(self, hidden: Tensor) -> Tensor:
        return hidden + self.linear_2(self.linear_1(hidden.relu()).relu())


class AngleResnet(nn.Module):
    def __init__(self, sizes: OpenFoldHparams) -> None:
        super().__init__()
        self.linear_in = Projection(sizes.c_s, sizes.angle_dim)
        self.linear_initial = Projection(sizes.c_s, sizes.angle_dim)
        self.layers = nn.Sequential(_AngleLayer(sizes.angle_dim), _AngleLayer(sizes.angle_dim))
        self.linear_out = Projection(sizes.angle_dim, 14)

    def forward(self, trajectory: Trajectory) -> Tensor:
        """Return the torsions of all blocks at once, as [B, L, N, 7, (sin, cos)], not yet normalised."""
        hidden = self.linear_in(trajectory.singles.relu()) + self.linear_initial(trajectory.initial.relu())[:, None]
        return self.linear_out(self.layers(hidden).relu()).unflatten(-1, (7, 2))


class StructureModule(nn.Module):
    """Gives the backbone. No block depends on the torsions, so `angle_resnet` runs apart, and only in the last pass."""

    def __init__(self, sizes: OpenFoldHparams) -> None:
        super().__init__()
        self._blocks = sizes.structure_blocks
        self.layer_norm_s = Norm(sizes.c_s)
        self.layer_norm_z = Norm(sizes.c_z)
        self.linear_in = Projection(sizes.c_s, sizes.c_s)
        self.ipa = InvariantPointAttention(sizes)
        self.dropout = nn.Dropout(_DROPOUT if sizes.dropout else 0)
        self.layer_norm_ipa = Norm(sizes.c_s)
        self.transition = _SingleTransition(sizes)
        self.bb_update = nn.Sequential()
        self.bb_update.add_module("linear", Projection(sizes.c_s, 6, "zero"))
        self.angle_resnet = AngleResnet(sizes)

    def forward(self, s: Tensor, z: Tensor, residue_mask: Tensor) -> Trajectory:
        initial, z = self.layer_norm_s(s), self.layer_norm_z(z)
        s, bias = self.linear_in(initial), self.ipa.pair_bias(z, residue_mask)
        origin = s.new_zeros(*s.shape[:2], 3)
        quaternions = functional.pad(origin, (1, 0), value=1.0)
        frames, states = Frames.from_quaternions(quaternions, origin), []
        for _ in range(self._blocks):
            s = self.layer_norm_ipa(self.dropout(s + self.ipa(s, z, bias, frames)))
            s = self.transition(s)
            turn, shift = self.bb_update(s).chunk(2, -1)
            quaternions = turned(quaternions, turn)
            frames = Frames.from_quaternions(quaternions, frames.to_global(shift))
            states.append((s, quaternions, *frames))
            quaternions, frames = quaternions.detach(), Frames(frames.rotation.detach(), frames.origin)
        singles, quaternions, rotations, origins = (torch.stack(parts, 1) for parts in zip(*states, strict=True))
        return Trajectory(singles, quaternions, Frames(rotations, _UNIT * origins), initial)
