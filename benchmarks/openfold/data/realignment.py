"""Aligns a hit's letters with the chain that it names, where the PDB has changed that chain since the search.

The reference starts the program kalign for this. Biopython is an optional dependency, so it is imported late.
"""

import functools
import importlib.util
import re
from typing import Any

from mlhpc.benchmarks.openfold.chemistry import LETTERS
from mlhpc.errors import InputError

_RARE = re.compile(f"[^{LETTERS}BZ]")


def require_aligner() -> None:
    if importlib.util.find_spec("Bio") is None:
        raise InputError(
            "the templates of this data are realigned with Biopython, which is not installed; "
            "run `pip install biopython`, or install mlhpc with its extra [openfold]"
        )


@functools.cache
def _aligner() -> Any:
    require_aligner()
    from Bio.Align import PairwiseAligner, substitution_matrices

    # Of the scores that were tried, these agree with kalign 3.3.5 most often.
    aligner = PairwiseAligner(substitution_matrix=substitution_matrices.load("BLOSUM62"))
    aligner.open_gap_score, aligner.extend_gap_score = -11, -2
    aligner.open_end_gap_score, aligner.extend_end_gap_score = -5.5, -1
    return aligner


def aligned_pairs(first: str, second: str) -> list[tuple[int, int]]:
    """Return the indices of the letters that a global alignment pairs."""
    # Aligning backwards settles ties as kalign mostly does.
    alignment = _aligner().align(_RARE.sub("X", first)[::-1], _RARE.sub("X", second)[::-1])[0]
    columns = alignment.indices.T.tolist()[::-1]
    return [(len(first) - 1 - one, len(second) - 1 - other) for one, other in columns if one >= 0 and other >= 0]
