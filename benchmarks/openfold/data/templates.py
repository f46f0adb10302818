"""Finds the structures that a chain's hits stand for, and lays their atoms along the chain."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from mlhpc.benchmarks.openfold.chemistry import CA
from mlhpc.benchmarks.openfold.data.hhr import Hit
from mlhpc.benchmarks.openfold.data.realignment import aligned_pairs
from mlhpc.benchmarks.openfold.data.structures import Atoms, StructureFiles
from mlhpc.benchmarks.openfold.data.tables import ChainTable

_CHAIN_NAME = re.compile(r"([A-Za-z0-9]+)_([A-Za-z0-9.]+)")
_LEAST_AGE_DAYS = 60
_LEAST_COVERAGE, _DUPLICATE_COVERAGE, _LEAST_IDENTITY = 0.1, 0.95, 0.9
_SHORTEST_HIT, _SHORTEST_REALIGNED, _FEWEST_ATOMS = 10, 6, 5
_LONGEST_STEP = 150  # angstroms between the alpha carbons of neighbours


class Candidate(NamedTuple):
    hit: Hit
    entry: str
    chain: str


class Template(NamedTuple):
    name: str  # of the chain whose atoms these are
    sequence: str  # as long as the query, with gaps
    atoms: Atoms
    sum_probs: float


class _Match(NamedTuple):
    chain: str
    residues: np.ndarray  # for each letter of the hit, its place in that chain
    letters: str  # that the template gets for them


def candidates(hits: Iterable[Hit], chains: ChainTable, row: int, query: str) -> list[Candidate]:
    """Return the hits that the chain in a row may use, the best first."""
    own_entry, last_day = chains.name(row).partition("_")[0], chains.release_days[row] - _LEAST_AGE_DAYS
    kept = []
    for hit in hits:
        letters, name = hit.hit.replace("-", ""), _CHAIN_NAME.match(hit.name)
        if not name or len(letters) < _SHORTEST_HIT or hit.aligned_cols / len(query) <= _LEAST_COVERAGE:
            continue
        if letters in query and len(letters) / len(query) > _DUPLICATE_COVERAGE:
            continue
        entry = chains.current_entry(name[1].lower())
        found = chains.find(f"{entry}_{name[2]}")
        if found is not None and entry != own_entry and chains.release_days[found] <= last_day:
            kept.append(Candidate(hit, entry, name[2]))
    return sorted(kept, key=lambda candidate: -candidate.hit.sum_probs)


def _search(letters: str, named: str, sequences: dict[str, str]) -> _Match | None:
    """Look in the named chain, then in the entry's others, and then with X standing for any letter."""
    for chain in (named, *sequences):
        if (start := sequences[chain].find(letters)) >= 0:
            return _Match(chain, start + np.arange(len(letters)), letters)
    pattern = re.compile("".join("." if letter == "X" else f"[{letter}X]" for letter in letters))
    for chain, sequence in sequences.items():
        if found := pattern.search(sequence):
            return _Match(chain, np.arange(*found.span()), letters)
    return None


def _realign(letters: str, chain: str, sequence: str) -> _Match | None:
    shorter = min(len(letters), len(sequence))
    if shorter < _SHORTEST_REALIGNED:
        return None
    pairs = aligned_pairs(letters, sequence)
    if sum(letters[ours] == sequence[theirs] for ours, theirs in pairs) / shorter < _LEAST_IDENTITY:
        return None
    residues = np.full(len(letters), -1)  # as in the reference, a letter that faces a gap gets the last residue
    for ours, theirs in pairs:
        residues[ours] = theirs
    return _Match(chain, residues, "".join(sequence[residue] for residue in residues))


def _columns(hit: Hit, query: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the places in the query and among the hit's letters that the hit pairs."""
    offset = query.find(hit.query.replace("-", ""))  # if it is -1, the reference goes on with that
    in_query, in_hit = (np.frombuffer(side.encode(), np.uint8) != ord("-") for side in (hit.query, hit.hit))
    ours, theirs = in_query.cumsum() - 1 + offset, in_hit.cumsum() - 1
    paired = in_query & in_hit & (ours < len(query))
    if (ours[paired] == len(query) - 1).any():  # that column then replaces the one at -1
        paired &= ours >= 0
    return ours[paired], theirs[paired]


def _is_broken(atoms: Atoms) -> bool:
    present = atoms.mask[:, CA]
    steps = np.linalg.norm(np.diff(atoms.positions[:, CA], axis=0), axis=1)
    return bool((steps[present[1:] & present[:-1]] > _LONGEST_STEP).any())


def _build(candidate: Candidate, query: str, structures: StructureFiles) -> Template | None:
    hit, entry, named = candidate
    letters, sequence = hit.hit.replace("-", ""), structures.sequence(entry, named)
    match = _search(letters, named, structures.entry(entry).sequences) or _realign(letters, named, sequence)
    if match is None:
        return None
    whole = structures.atoms(entry, match.chain)
    ours, theirs = _columns(hit, query)
    residues = match.residues[theirs]
    present = whole.mask[residues]
    if present.sum() < _FEWEST_ATOMS or _is_broken(whole):
        return None

    centre = whole.positions[whole.mask].mean(axis=0, dtype=np.float64).astype(np.float32)
    atoms = Atoms.absent(len(query))
    atoms.positions[ours], atoms.mask[ours] = whole.positions[residues] - centre * present[..., None], present
    aligned = np.full(len(query), ord("-"), np.uint8)
    aligned[ours] = np.frombuffer(match.letters.encode(), np.uint8)[theirs]
    return Template(f"{entry}_{match.chain}", aligned.tobytes().decode(), atoms, hit.sum_probs)


def build(found: Iterable[Candidate], query: str, structures: StructureFiles) -> Iterator[Template]:
    """Yield the templates of the candidates that succeed. A structure is read only when its turn comes."""
    for candidate in found:
        if template := _build(candidate, query, structures):
            yield template
