"""HHsearch's reports of a chain's possible templates."""

import re
from typing import NamedTuple

_START = re.compile(r"\nNo \d+[ \t\r]*\n")
_NAME = re.compile(r">(\S*)")
_FIGURES = re.compile(r"Aligned_cols=\s*(\d+)\s.*Sum_probs=\s*(-?[\d.]+(?:[eE][-+]?\d+)?)")
_LINE = re.compile(r"\n([QT]) (?!Consensus|ss_dssp|ss_pred)(.*)")
_LETTERS = re.compile(r"\s*\d+\s+([A-Z-]*)\s*\d+\s+\(\d+\)")
_NAME_WIDTH = 15


class Hit(NamedTuple):
    name: str  # of a PDB chain, as printed
    aligned_cols: int
    sum_probs: float
    query: str  # these two are equally long, with gaps
    hit: str


def _read_hit(text: str) -> Hit:
    title, _, rest = text.partition("\n")
    name, figures = _NAME.match(title), _FIGURES.search(rest.partition("\n")[0])
    if not name or not figures:
        raise ValueError("lacks its name, Aligned_cols or Sum_probs")
    letters = {"Q": "", "T": ""}
    for side, line in _LINE.findall(rest):
        if not (found := _LETTERS.match(line, _NAME_WIDTH)):
            raise ValueError(f"has the odd line {f'{side} {line}'[:60]!r}")
        letters[side] += found[1]
    if len(letters["Q"]) != len(letters["T"]):
        raise ValueError(f"aligns {len(letters['Q'])} columns with {len(letters['T'])}")
    return Hit(name[1], int(figures[1]), float(figures[2]), letters["Q"], letters["T"])


def read_hits(text: bytes) -> list[Hit]:
    """Return the hits of an HHR text in their order. Raises `ValueError` if it is damaged."""
    hits = []
    for number, part in enumerate(_START.split("\n" + text.decode("latin-1"))[1:], 1):
        try:
            hits.append(_read_hit(part))
        except ValueError as error:
            raise ValueError(f"hit {number} {error}") from None
    return hits
