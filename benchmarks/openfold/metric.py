"""The local distance difference test (lDDT) on alpha carbons."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from mlhpc.benchmarks.openfold import chemistry
from mlhpc.benchmarks.openfold.network.frames import squared_distances

_RADIUS = 15.0  # angstroms
_THRESHOLDS = (0.5, 1.0, 2.0, 4.0)
_EPSILON = 1e-8


class Lddt(NamedTuple):
    chains: Tensor  # [B]
    residues: Tensor  # [B, N]


def _mean(scores: Tensor, pairs: Tensor) -> Tensor:
    """A residue's score often lies exactly on the edge of a confidence class, so round as the reference does."""
    return (pairs + _EPSILON).reciprocal() * (scores + _EPSILON)


@torch.no_grad()
def lddt(atoms: Tensor, batch: Mapping[str, Tensor]) -> Lddt:
    """Score predicted atoms [B, N, 14, 3] against the batch's true ones."""
    present = batch["all_atom_mask"][:, :, chemistry.CA]
    predicted, true = (
        (squared_distances(points, points) + _EPSILON).sqrt()
        for points in (atoms[:, :, chemistry.CA], batch["all_atom_positions"][:, :, chemistry.CA])
    )
    others = 1 - torch.eye(present.shape[1], device=present.device)
    counted = (true < _RADIUS) * present[:, :, None] * present[:, None] * others
    error = (predicted - true).abs()
    share = torch.stack([error < threshold for threshold in _THRESHOLDS]).sum(0) / len(_THRESHOLDS)
    scores, pairs = (share * counted).sum(-1), counted.sum(-1)
    return Lddt(_mean(scores.sum(-1), pairs.sum(-1)), _mean(scores, pairs))
