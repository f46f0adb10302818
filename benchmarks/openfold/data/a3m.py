"""Alignments in the A3M format, and the tokens of their letters."""

import string
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from mlhpc.benchmarks.openfold.chemistry import GAP, LETTERS, UNKNOWN

_INVALID = 255
_INSERTED = string.ascii_lowercase.encode()
_TOKENS = {letter: token for token, letter in enumerate(LETTERS)}
_ALIGNED_TOKENS = {**_TOKENS, "B": _TOKENS["D"], "Z": _TOKENS["E"], "U": _TOKENS["C"], "-": GAP}
_ALIGNED_TOKENS |= dict.fromkeys("JOX", UNKNOWN)
_OWN_TABLE = bytes(_TOKENS.get(chr(code), UNKNOWN) for code in range(256))
_ALIGNED_TABLE = bytes(_ALIGNED_TOKENS.get(chr(code), _INVALID) for code in range(256))


class Msa(NamedTuple):
    """A multiple sequence alignment without repeated rows. The first row is the query."""

    tokens: np.ndarray  # [rows, residues]
    deletions: np.ndarray  # [rows, residues]: how many letters were dropped before each cell


def own_tokens(sequence: str) -> np.ndarray:
    """Return the tokens of a chain's own sequence, where every rare letter is unknown."""
    return np.frombuffer(sequence.encode().translate(_OWN_TABLE), np.uint8)


def aligned_tokens(letters: bytes) -> np.ndarray:
    """Return the tokens of an alignment or a template, where a rare letter stands for its nearest relative."""
    tokens = letters.translate(_ALIGNED_TABLE)
    if (place := tokens.find(_INVALID)) >= 0:
        raise ValueError(f"{chr(letters[place])!r} is neither a letter nor a gap")
    return np.frombuffer(tokens, np.uint8)


def records(text: bytes) -> Iterator[bytes]:
    """Yield the letters of each record of a FASTA or A3M text."""
    lines: list[bytes] | None = None
    for line in map(bytes.strip, text.split(b"\n")):
        first = line[:1]
        if first == b">":
            if lines is not None:
                yield b"".join(lines)
            lines = []
        elif first and first != b"#":
            if lines is None:
                raise ValueError("it does not start with a '>' line")
            lines.append(line)
    if lines is not None:
        yield b"".join(lines)


def read_msa(texts: Iterable[bytes], query: str) -> Msa:
    """Join A3M texts into one alignment. Raises `ValueError` if they are damaged, or those of another length."""
    rows: dict[bytes, bytes] = {}  # without and with the inserted letters
    for text in texts:
        for record in records(text):
            rows.setdefault(record.translate(None, _INSERTED), record)
    if not rows:
        rows[query.encode()] = query.encode()
    length = len(query)
    if odd := set(map(len, rows)) - {length}:
        raise ValueError(f"a row has {min(odd)} columns, and the chain has {length} residues")
    tokens = aligned_tokens(b"".join(rows)).reshape(len(rows), length)

    # Each row gets one more column, for the letters that are inserted after its end.
    inserted = np.flatnonzero(np.frombuffer(b"-".join(rows.values()), np.uint8) >= _INSERTED[0])
    cells = inserted - np.arange(len(inserted))
    starts = np.flatnonzero(np.diff(cells, prepend=-1))
    deletions = np.zeros((len(rows), length + 1), np.int32)
    deletions.flat[cells[starts]] = np.diff(starts, append=len(cells))
    return Msa(tokens, deletions[:, :length])
