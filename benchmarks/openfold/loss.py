"""The six terms of the loss, for each sample, in float32.

The reference also computes the violation and "experimentally resolved" losses, and gives them the weight 0.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from mlhpc.benchmarks.openfold import chemistry
from mlhpc.benchmarks.openfold.metric import lddt
from mlhpc.benchmarks.openfold.network.frames import Frames, by_residue, squared_distances
from mlhpc.benchmarks.openfold.network.model import DISTOGRAM_BINS, PLDDT_BINS, FoldedChains

Labels = Mapping[str, Tensor]
_CAP = 10.0  # angstroms; also the unit of the frame-aligned point error


def _masked_mean(values: Tensor, mask: Tensor, epsilon: float) -> Tensor:
    return (values * mask).flatten(1).sum(1) / (mask.expand_as(values).flatten(1).sum(1) + epsilon)


def _cross_entropy(logits: Tensor, classes: Tensor) -> Tensor:
    return -logits.log_softmax(-1).gather(-1, classes[..., None])[..., 0]


def _in_every_frame(rotation: Tensor, origin: Tensor, points: Tensor) -> Tensor:
    """Return points [..., P, 3] in each of the frames [..., F], as [..., F, 3, P]."""
    local = -(rotation * origin[..., None]).sum(-2)[..., None]
    for axis, coordinate in zip(rotation.unbind(-2), points.mT.contiguous().unbind(-2), strict=True):
        local = torch.addcmul(local, axis[..., None], coordinate[..., None, None, :])
    return local


def _point_errors(predicted: tuple[Tensor, Tensor, Tensor], true: tuple[Tensor, Tensor, Tensor]) -> Tensor:
    """Alg. 28, up to its cap. Both arguments are rotations, origins and points."""
    return ((_in_every_frame(*predicted) - _in_every_frame(*true)).square().sum(-2) + 1e-4).sqrt()


def _fape(errors: Tensor, frame_mask: Tensor, point_mask: Tensor) -> Tensor:
    total = ((errors * point_mask[..., None, :]).sum(-1) * frame_mask).sum(-1)
    return total / _CAP / (frame_mask.sum(-1) + 1e-4) / (point_mask.sum(-1) + 1e-4)


def _backbone(labels: Labels, rotation: Tensor, origin: Tensor) -> Tensor:
    true, mask = Frames.from_matrices(labels["backbone_rigid_tensor"][:, None]), labels["backbone_rigid_mask"][:, None]
    errors = _point_errors((rotation, origin, origin), (true.rotation, true.origin, true.origin))
    is_clamped = labels["use_clamped_fape"][:, None, None, None] > 0
    return _fape(torch.where(is_clamped, errors.clamp(max=_CAP), errors), mask, mask).mean(1)


@torch.no_grad()
def prefers_alternative(labels: Labels, atoms: Tensor) -> Tensor:
    """Tell which residues [B, N] fit the prediction better with their symmetric atoms exchanged (Alg. 26)."""
    slots, is_ambiguous = (by_residue(name, labels["aatype"]) for name in ("ambiguous_slots", "atom_is_ambiguous"))
    present, true = labels["atom14_gt_exists"], labels["atom14_gt_positions"]
    anchors, swappable = (present * (1 - is_ambiguous)).flatten(1), (present * is_ambiguous).gather(2, slots)

    def distances(own: Tensor, others: Tensor) -> Tensor:
        own = own.take_along_dim(slots[..., None], 2)
        return (squared_distances(own.flatten(1, 2), others.flatten(1, 2)) + 1e-10).sqrt()

    predicted = distances(atoms, atoms)

    def misfit(named: Tensor) -> Tensor:
        errors = ((predicted - distances(named, true)).abs() * anchors[:, None]).sum(-1)
        return (errors.view_as(swappable) * swappable).sum(-1)

    return misfit(labels["atom14_alt_gt_positions"]) < misfit(true)


def _all_atom(labels: Labels, rotation: Tensor, origin: Tensor, atoms: Tensor) -> Tensor:
    swapped = prefers_alternative(labels, atoms)

    def chosen(kind: str, what: str) -> Tensor:
        usual = labels[f"{kind}_gt_{what}"]
        return torch.where(
            swapped.view(*swapped.shape, *[1] * (usual.dim() - 2)), labels[f"{kind}_alt_gt_{what}"], usual
        )

    def counted(groups: Tensor) -> Tensor:
        return torch.cat([groups[:, :, :1], groups[:, :, 3:]], 2).flatten(1, 2)  # groups 1 and 2 never count

    true = Frames.from_matrices(counted(chosen("rigidgroups", "frames")))
    errors = _point_errors(
        (counted(rotation), counted(origin), atoms.flatten(1, 2)),
        (true.rotation, true.origin, chosen("atom14", "positions").flatten(1, 2)),
    )
    return _fape(
        errors.clamp(max=_CAP), counted(labels["rigidgroups_gt_exists"]), chosen("atom14", "exists").flatten(1)
    )


def _torsions(labels: Labels, angles: Tensor, raw_angles: Tensor) -> Tensor:
    """Alg. 27, on the side chains' torsions alone."""
    chi, true = angles[:, :, :, 3:], labels["chi_angles_sin_cos"][:, None]
    sign = 1 - 2 * by_residue("chi_is_symmetric", labels["aatype"])[:, None, :, :, None]
    errors = torch.minimum((chi - true).square().sum(-1), (chi - sign * true).square().sum(-1))
    length_errors = ((raw_angles.square().sum(-1) + 1e-8).sqrt() - 1).abs()
    lengths = _masked_mean(length_errors, labels["seq_mask"][:, None, :, None], 1e-4)
    return 0.5 * _masked_mean(errors, labels["chi_mask"][:, None], 1e-4) + 0.01 * lengths


def _distogram(labels: Labels, logits: Tensor) -> Tensor:
    points, mask = labels["pseudo_beta"], labels["pseudo_beta_mask"]
    edges = torch.linspace(2.3125, 21.6875, DISTOGRAM_BINS - 1, device=logits.device)
    classes = torch.bucketize(squared_distances(points, points), edges**2)
    return _masked_mean(_cross_entropy(logits, classes), mask[:, :, None] * mask[:, None], 1e-8)


def _masked_msa(labels: Labels, logits: Tensor) -> Tensor:
    return _masked_mean(_cross_entropy(logits, labels["true_msa"][:, -1]), labels["bert_mask"][:, -1], 1e-8)


def _confidence(labels: Labels, logits: Tensor, atoms: Tensor) -> Tensor:
    """Alg. 29, for structures that were measured well enough."""
    classes = (lddt(atoms, labels).residues * PLDDT_BINS).long().clamp(0, PLDDT_BINS - 1)
    mean = _masked_mean(_cross_entropy(logits, classes), labels["all_atom_mask"][:, :, chemistry.CA], 1e-8)
    return mean * ((labels["resolution"] >= 0.1) & (labels["resolution"] <= 3))


class _Term(NamedTuple):
    weight: float
    function: Callable[..., Tensor]
    inputs: Callable[[FoldedChains], tuple[Tensor, ...]]


TERMS = {
    "fape_backbone": _Term(0.5, _backbone, lambda folded: folded.trajectory.frames),
    "fape_sidechain": _Term(0.5, _all_atom, lambda folded: (*folded.groups, folded.atoms)),
    "supervised_chi": _Term(1.0, _torsions, lambda folded: (folded.angles, folded.raw_angles)),
    "distogram": _Term(0.3, _distogram, lambda folded: (folded.distogram_logits,)),
    "masked_msa": _Term(2.0, _masked_msa, lambda folded: (folded.masked_msa_logits,)),
    "plddt": _Term(0.01, _confidence, lambda folded: (folded.lddt_logits, folded.atoms.detach())),
}


def _evaluate(term: _Term, folded: FoldedChains, labels: Labels) -> Tensor:
    """Return a term [B]. If it is not finite in some sample, no gradient flows back from it."""
    inputs = [each.view_as(each) for each in term.inputs(folded)]
    values = term.function(labels, *inputs)
    is_finite = values.isfinite().all()
    for each in inputs:
        if each.requires_grad:
            each.register_hook(lambda gradient: torch.where(is_finite, gradient, 0))
    return values


def loss_terms(folded: FoldedChains, labels: Labels) -> Tensor:
    """Return the unweighted `TERMS`, as [terms, B]."""
    return torch.stack([_evaluate(term, folded, labels) for term in TERMS.values()])


def without_broken_terms(terms: Tensor) -> tuple[Tensor, Tensor]:
    """Zero, for the whole batch, each term that is not finite in some sample. Also return how many there were.

    If none is finite, the fault is in the network and not in a label. Then all stay, so that the run stops.
    """
    is_finite = terms.isfinite().all(1, keepdim=True)
    is_kept = is_finite | ~is_finite.any()
    return torch.where(is_kept, terms, 0), (~is_kept).sum()


def sample_losses(terms: Tensor, labels: Labels) -> Tensor:
    """Weigh the terms, and each sample by the root of its length."""
    weighted = [term.weight * values for term, values in zip(TERMS.values(), terms, strict=True)]
    return torch.stack(weighted).sum(0) * labels["seq_mask"].sum(1).sqrt()
