"""What follows from a structure's atoms: torsions, rigid groups, and the compact 14 slots of each residue."""

import numpy as np

from mlhpc.benchmarks.openfold import chemistry
from mlhpc.benchmarks.openfold.chemistry import CA, CB, OXYGEN, C, N
from mlhpc.benchmarks.openfold.data.structures import Atoms
from mlhpc.core.data.source import Sample

_EPSILON = 1e-8
_TOKENS, _ATOMS = len(chemistry.CHI_EXISTS), len(chemistry.ATOM37)
_PREVIOUS = _ATOMS  # added to an atom's place, it names the atom of the residue before

_TORSION_ATOMS = np.zeros((_TOKENS, 7, 4), np.int64)
_TORSION_ATOMS[:, :3] = [[_PREVIOUS + CA, _PREVIOUS + C, N, CA], [_PREVIOUS + C, N, CA, C], [N, CA, C, OXYGEN]]
_TORSION_ATOMS[:, 3:] = chemistry.CHI_ATOMS
_TORSION_EXISTS = np.pad(chemistry.CHI_EXISTS, [(0, 0), (3, 0)], constant_values=1)
_TORSION_FLIP = 1 - 2 * np.pad(chemistry.CHI_IS_SYMMETRIC, [(0, 0), (3, 0)])

_GROUP_ATOMS = np.zeros((_TOKENS, 8, 3), np.int64)
_GROUP_ATOMS[:, 0], _GROUP_ATOMS[:, 3] = (C, CA, N), (CA, C, OXYGEN)
_GROUP_ATOMS[:, 4:] = chemistry.CHI_ATOMS[..., 1:]
_GROUP_EXISTS = np.concatenate(
    [np.tile(np.array([1, 0, 0, 1], np.float32), (_TOKENS, 1)), chemistry.CHI_EXISTS], axis=1
)
_GROUP_IS_AMBIGUOUS = np.pad(chemistry.CHI_IS_SYMMETRIC, [(0, 0), (4, 0)])

ATOM37_EXISTS, _ATOM37_TO_ATOM14 = np.zeros((_TOKENS, _ATOMS), np.float32), np.zeros((_TOKENS, _ATOMS), np.int64)
_token, _slot = np.nonzero(chemistry.ATOM14_EXISTS)
ATOM37_EXISTS[_token, chemistry.ATOM14_TO_ATOM37[_token, _slot]] = 1
_ATOM37_TO_ATOM14[_token, chemistry.ATOM14_TO_ATOM37[_token, _slot]] = _slot


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.sqrt(np.square(vectors).sum(axis=-1, keepdims=True) + _EPSILON)


def axes(behind: np.ndarray, origin: np.ndarray, beside: np.ndarray) -> np.ndarray:
    """Return the axes of a frame as columns: x leads from `behind` to the origin, and y points towards `beside`."""
    x, y = _unit(origin - behind), beside - origin
    y = _unit(y - x * (x * y).sum(axis=-1, keepdims=True))
    return np.stack([x, y, np.cross(x, y)], axis=-1)


def _picked(array: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Return each residue's entries at its own places."""
    return array[np.arange(len(array)).reshape(-1, *[1] * (places.ndim - 1)), places]


def _torsions(aatype: np.ndarray, atoms: Atoms, window: slice) -> tuple[np.ndarray, np.ndarray]:
    """Return the sine and cosine of the 7 torsions of each residue in a window, and their mask."""
    own = np.arange(len(aatype))[window, None, None]
    before, places = np.divmod(_TORSION_ATOMS[aatype[window]], _PREVIOUS)
    exists = own >= before
    present = atoms.mask[own - before, places] & exists
    points = atoms.positions[own - before, places].astype(np.float64) * exists[..., None]
    first, second, third, fourth = points.transpose(2, 0, 1, 3)
    local = np.einsum("rtx,rtxa->rta", fourth - third, axes(second, third, first))
    angles = _unit(local[..., :0:-1])
    angles[:, 2] *= -1  # psi is measured to the oxygen, which lies opposite the next nitrogen
    # Masked values reach the network. These would be rounding noise, since their frame rests on a line.
    angles[~present[..., 0] & ~present[..., 1]] = 0
    return angles.astype(np.float32), present.all(axis=-1) * _TORSION_EXISTS[aatype[window]]


def _pseudo_beta(aatype: np.ndarray, atoms: Atoms) -> tuple[np.ndarray, np.ndarray]:
    place = np.where(aatype == chemistry.GLYCINE, CA, CB)
    return _picked(atoms.positions, place), _picked(atoms.mask, place).astype(np.float32)


def _frames(aatype: np.ndarray, atoms: Atoms) -> Sample:
    places = _GROUP_ATOMS[aatype]
    behind, origin, beside = _picked(atoms.positions, places).astype(np.float64).transpose(2, 0, 1, 3)
    frames = np.zeros((len(aatype), 8, 4, 4), np.float32)
    frames[..., :3, :3], frames[..., :3, 3], frames[..., 3, 3] = axes(behind, origin, beside), origin, 1
    frames[:, 0, :3, 0:3:2] *= -1
    alternative = frames.copy()
    alternative[..., :3, 1:3] *= 1 - 2 * _GROUP_IS_AMBIGUOUS[aatype][..., None, None]
    present = _picked(atoms.mask, places).all(axis=-1) * _GROUP_EXISTS[aatype]
    return {
        "rigidgroups_gt_frames": frames,
        "rigidgroups_alt_gt_frames": alternative,
        "rigidgroups_gt_exists": present,
        "rigidgroups_group_exists": _GROUP_EXISTS[aatype],
        "rigidgroups_group_is_ambiguous": _GROUP_IS_AMBIGUOUS[aatype],
        "backbone_rigid_tensor": frames[:, 0].copy(),
        "backbone_rigid_mask": present[:, 0].copy(),
    }


def _compact_atoms(aatype: np.ndarray, atoms: Atoms) -> Sample:
    places, partners = chemistry.ATOM14_TO_ATOM37[aatype], chemistry.ATOM14_PARTNER[aatype]
    present = _picked(atoms.mask, places) * chemistry.ATOM14_EXISTS[aatype]
    positions = _picked(atoms.positions, places) * present[..., None]
    return {
        "atom14_atom_exists": chemistry.ATOM14_EXISTS[aatype],
        "atom37_atom_exists": ATOM37_EXISTS[aatype],
        "residx_atom14_to_atom37": places,
        "residx_atom37_to_atom14": _ATOM37_TO_ATOM14[aatype],
        "atom14_gt_exists": present,
        "atom14_gt_positions": positions,
        "atom14_alt_gt_exists": _picked(present, partners),
        "atom14_alt_gt_positions": _picked(positions, partners),
        "atom14_atom_is_ambiguous": chemistry.ATOM14_IS_AMBIGUOUS[aatype],
    }


def _common(aatype: np.ndarray, atoms: Atoms) -> Sample:
    beta, beta_mask = _pseudo_beta(aatype, atoms)
    return {
        "aatype": aatype.astype(np.int64),
        "all_atom_positions": atoms.positions.copy(),
        "all_atom_mask": atoms.mask.astype(np.float32),
        "pseudo_beta": beta,
        "pseudo_beta_mask": beta_mask,
    }


def true_structure(aatype: np.ndarray, atoms: Atoms, window: slice) -> Sample:
    """Return what the losses know of a window of the chain's own structure."""
    angles, mask = _torsions(aatype, atoms, window)
    aatype, atoms = aatype[window], Atoms(atoms.positions[window], atoms.mask[window])
    chi = {"chi_angles_sin_cos": angles[:, 3:].copy(), "chi_mask": mask[:, 3:].copy()}
    return _common(aatype, atoms) | _compact_atoms(aatype, atoms) | _frames(aatype, atoms) | chi


def template_structure(aatype: np.ndarray, atoms: Atoms, window: slice) -> Sample:
    """Return what the network is told of a window of one template."""
    angles, mask = _torsions(aatype, atoms, window)
    aatype, atoms = aatype[window], Atoms(atoms.positions[window], atoms.mask[window])
    return _common(aatype, atoms) | {
        "torsion_angles_sin_cos": angles,
        "alt_torsion_angles_sin_cos": angles * _TORSION_FLIP[aatype][..., None],
        "torsion_angles_mask": mask,
    }
