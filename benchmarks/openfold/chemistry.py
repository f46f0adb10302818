"""Tokens, atoms and rigid groups of the amino acids, as arrays whose first axis is the token.

The figures, with their credit, are in `amino_acids.yaml`. The unknown residue and the gap have no atoms.
"""

from pathlib import Path

import numpy as np
import yaml

LETTERS = "ARNDCQEGHILKMFPSTWYV"
UNKNOWN, GAP, MASK = 20, 21, 22
GLYCINE = LETTERS.index("G")
# fmt: off
ATOM37 = (
    "N", "CA", "C", "CB", "O", "CG", "CG1", "CG2", "OG", "OG1", "SG", "CD", "CD1", "CD2", "ND1", "ND2", "OD1", "OD2",
    "SD", "CE", "CE1", "CE2", "CE3", "NE", "NE1", "NE2", "OE1", "OE2", "CH2", "NH1", "NH2", "OH", "CZ", "CZ2", "CZ3",
    "NZ", "OXT",
)
# fmt: on
N, CA, C, CB, OXYGEN = range(5)  # places in ATOM37. The first three are the same among a residue's 14 slots
CB_SLOT = 4  # among the 14 slots, where the oxygen is 3

_TABLE = yaml.safe_load(Path(__file__).with_name("amino_acids.yaml").read_text())
RESIDUE_NAMES = (*_TABLE, "UNK")
ATOM14_NAMES = (*(tuple(residue["atoms"]) for residue in _TABLE.values()), ())

_TOKENS = GAP + 1
ATOM14_EXISTS = np.zeros((_TOKENS, 14), np.float32)
ATOM14_TO_ATOM37 = np.zeros((_TOKENS, 14), np.int64)
ATOM14_GROUP = np.zeros((_TOKENS, 14), np.int64)
ATOM14_POSITIONS = np.zeros((_TOKENS, 14, 3), np.float32)  # each in the frame of its group, in angstroms
ATOM14_PARTNER = np.tile(np.arange(14), (_TOKENS, 1))  # the slot that a symmetric atom may swap with, or its own
CHI_EXISTS = np.zeros((_TOKENS, 4), np.float32)
CHI_ATOMS = np.zeros((_TOKENS, 4, 4), np.int64)  # places in ATOM37
CHI_IS_SYMMETRIC = np.zeros((_TOKENS, 4), np.float32)  # half a turn gives the same shape
DEFAULT_FRAMES = np.zeros((_TOKENS, 8, 4, 4), np.float32)  # of each group at torsion 0, relative to its parent group


def _frame(x_towards: np.ndarray, y_towards: np.ndarray, origin: np.ndarray) -> np.ndarray:
    x = x_towards / np.linalg.norm(x_towards)
    y = y_towards - x * (y_towards @ x)
    y = y / np.linalg.norm(y)
    frame = np.eye(4)
    frame[:3] = np.stack([x, y, np.cross(x, y), origin], axis=1)
    return frame


def _fill(token: int, atoms: dict[str, list[float]], torsion_path: list[str], symmetric: list[list[str]]) -> None:
    names, at = list(atoms), {name: np.array(row[1:]) for name, row in atoms.items()}
    slots = slice(len(names))
    ATOM14_EXISTS[token, slots] = 1
    ATOM14_TO_ATOM37[token, slots] = [ATOM37.index(name) for name in names]
    ATOM14_GROUP[token, slots] = [row[0] for row in atoms.values()]
    ATOM14_POSITIONS[token, slots] = list(at.values())
    for pair in symmetric:
        first, second = map(names.index, pair)
        ATOM14_PARTNER[token, [first, second]] = second, first
        CHI_IS_SYMMETRIC[token, len(torsion_path) - 4] = 1

    x_axis, frames = np.array([1.0, 0, 0]), DEFAULT_FRAMES[token]
    frames[:2] = np.eye(4)
    frames[2] = _frame(at["N"] - at["CA"], x_axis, at["N"])
    frames[3] = _frame(at["C"] - at["CA"], at["CA"] - at["N"], at["C"])
    for chi in range(len(torsion_path) - 3):
        four = torsion_path[chi : chi + 4]
        CHI_EXISTS[token, chi] = 1
        CHI_ATOMS[token, chi] = [ATOM37.index(name) for name in four]
        before, pivot, end = (at[name] for name in four[:3])
        frames[4 + chi] = _frame(end, -x_axis, end) if chi else _frame(end - pivot, before - pivot, end)


for _token, _residue in enumerate(_TABLE.values()):
    _fill(_token, _residue["atoms"], _residue.get("torsion_path", []), _residue.get("symmetric", []))

ATOM14_IS_AMBIGUOUS = (np.arange(14) != ATOM14_PARTNER).astype(np.float32)
