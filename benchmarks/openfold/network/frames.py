"""Rigid frames, and the atoms that follow from frames and torsion angles (Alg. 23 and 24).

Rotations are applied element by element: a matrix product may be rounded to TensorFloat-32, which coordinates do not
survive.
"""

import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mlhpc.benchmarks.openfold import chemistry


def _quaternion_products() -> np.ndarray:
    """Return the table [a, b, c] of how much of unit c the product of the units a and b is, for 1, i, j and k."""
    table = np.zeros((4, 4, 4), np.float32)
    table[0] = table[:, 0] = np.eye(4)
    for a, b, c in ((1, 2, 3), (2, 3, 1), (3, 1, 2)):
        table[a, a, 0], table[a, b, c], table[b, a, c] = -1, 1, -1
    return table


_PRODUCTS = _quaternion_products()
_CONJUGATE = np.array([1, -1, -1, -1], np.float32)
_IS_GLYCINE = np.arange(len(chemistry.ATOM14_POSITIONS))[:, None] == chemistry.GLYCINE
TABLES = {
    "products": _PRODUCTS,
    # Column j of a quaternion's rotation is q e_j q*, which is quadratic in q.
    "rotation": np.einsum("ajc,cbi,b->abij", _PRODUCTS[:, 1:], _PRODUCTS[..., 1:], _CONJUGATE),
    "default_frames": chemistry.DEFAULT_FRAMES,
    "atom_groups": chemistry.ATOM14_GROUP,
    "atom_positions": chemistry.ATOM14_POSITIONS,
    "atom_exists": chemistry.ATOM14_EXISTS,
    "atom37_places": chemistry.ATOM14_TO_ATOM37,
    "pseudo_beta": np.where(
        _IS_GLYCINE, chemistry.ATOM14_POSITIONS[:, chemistry.CA], chemistry.ATOM14_POSITIONS[:, chemistry.CB_SLOT]
    ),
    "atom_is_ambiguous": chemistry.ATOM14_IS_AMBIGUOUS,
    "ambiguous_slots": np.argsort(-chemistry.ATOM14_IS_AMBIGUOUS, kind="stable")[:, :4],  # no residue has more
    "chi_is_symmetric": chemistry.CHI_IS_SYMMETRIC,
}


@functools.cache
def table(name: str, device: torch.device) -> Tensor:
    """Return a constant, which is copied to the device only once."""
    with torch.inference_mode(False):
        return torch.tensor(TABLES[name], device=device)


def by_residue(name: str, aatype: Tensor) -> Tensor:
    return table(name, aatype.device)[aatype]


def squared_distances(first: Tensor, second: Tensor) -> Tensor:
    """Return [..., I, J] for points [..., I, 3] and [..., J, 3]."""
    return (first[..., :, None, :] - second[..., None, :, :]).square().sum(-1)


class Frames(NamedTuple):
    rotation: Tensor  # [..., 3, 3], whose columns are the axes
    origin: Tensor  # [..., 3]

    @classmethod
    def from_matrices(cls, matrices: Tensor) -> "Frames":
        return cls(matrices[..., :3, :3], matrices[..., :3, 3])

    @classmethod
    def from_quaternions(cls, quaternions: Tensor, origin: Tensor) -> "Frames":
        pairs = quaternions[..., :, None, None, None] * quaternions[..., None, :, None, None]
        return cls((pairs * table("rotation", origin.device)).sum((-4, -3)), origin)

    def unsqueeze(self, dim: int) -> "Frames":
        """Add an axis, counted from the front."""
        return Frames(self.rotation.unsqueeze(dim), self.origin.unsqueeze(dim))

    def to_global(self, points: Tensor) -> Tensor:
        return (self.rotation * points[..., None, :]).sum(-1) + self.origin

    def to_local(self, points: Tensor) -> Tensor:
        return (self.rotation * (points - self.origin)[..., None]).sum(-2)

    def compose(self, inner: "Frames") -> "Frames":
        rotation = (self.rotation[..., None] * inner.rotation[..., None, :, :]).sum(-2)
        return Frames(rotation, self.to_global(inner.origin))


def turned(quaternions: Tensor, vector: Tensor) -> Tensor:
    """Multiply unit quaternions by (1, vector) on the right, and normalise them."""
    pairs = quaternions[..., :, None, None] * vector[..., None, :, None]
    product = quaternions + (pairs * table("products", vector.device)[:, 1:]).sum((-3, -2))
    return product / product.norm(dim=-1, keepdim=True)


def group_frames(backbone: Frames, angles: Tensor, aatype: Tensor) -> Frames:
    """Return each residue's 8 rigid groups, from its 7 torsions as [B, N, 7, (sin, cos)]."""
    default = Frames.from_matrices(by_residue("default_frames", aatype))
    sin = torch.nn.functional.pad(angles[..., 0], (1, 0))[..., None]
    cos = torch.nn.functional.pad(angles[..., 1], (1, 0), value=1.0)[..., None]
    x, y, z = default.rotation.unbind(-1)
    rotations = torch.stack([x, cos * y + sin * z, cos * z - sin * y], -1)
    groups = [Frames(*parts) for parts in zip(rotations.unbind(2), default.origin.unbind(2), strict=True)]
    for number in (5, 6, 7):
        groups[number] = groups[number - 1].compose(groups[number])
    return backbone.unsqueeze(2).compose(Frames(*(torch.stack(parts, 2) for parts in zip(*groups, strict=True))))


def atom14_positions(groups: Frames, aatype: Tensor) -> Tensor:
    """Return [B, N, 14, 3]. Atoms that a residue lacks, and so all of an unknown one, are at the origin."""
    numbers = by_residue("atom_groups", aatype)[..., None]
    rotation = groups.rotation.flatten(-2).take_along_dim(numbers, 2).unflatten(-1, (3, 3))
    positions = Frames(rotation, groups.origin.take_along_dim(numbers, 2)).to_global(
        by_residue("atom_positions", aatype)
    )
    return positions * by_residue("atom_exists", aatype)[..., None]


def atom37_positions(atom14: Tensor, aatype: Tensor) -> Tensor:
    places = by_residue("atom37_places", aatype)[..., None].expand_as(atom14)
    return atom14.new_zeros(*aatype.shape, len(chemistry.ATOM37), 3).scatter_add(-2, places, atom14)


def pseudo_beta(backbone: Frames, aatype: Tensor) -> Tensor:
    """Return the beta carbon, or glycine's alpha carbon. Neither depends on a torsion."""
    is_known = by_residue("atom_exists", aatype)[..., chemistry.CA, None]
    return backbone.to_global(by_residue("pseudo_beta", aatype)) * is_known
