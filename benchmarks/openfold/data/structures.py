"""The structure files: pickles of about 200 PDB entries each, with every chain's atoms compressed."""

import marshal
import math
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mlhpc.benchmarks.openfold.chemistry import ATOM14_EXISTS, ATOM14_TO_ATOM37, ATOM37
from mlhpc.core.data import unpickling
from mlhpc.core.data.source import damaged

_MAX_FILE_BYTES = 2**30  # an official one has about 15 MB
_ARRAYS = {"all_atom_positions": (np.float32, (len(ATOM37), 3)), "all_atom_mask": (np.bool_, (len(ATOM37),))}
_UNPACKED_INDEXES = 64


class Atoms(NamedTuple):
    positions: np.ndarray  # [residues, 37, 3], in angstroms
    mask: np.ndarray  # [residues, 37]

    @classmethod
    def absent(cls, residues: int) -> "Atoms":
        return cls(*(np.zeros((residues, *shape), kind) for kind, shape in _ARRAYS.values()))

    @classmethod
    def from_slots(cls, aatype: np.ndarray, positions: np.ndarray) -> "Atoms":
        """Return whole residues, from the positions in their 14 slots."""
        atoms = cls.absent(len(aatype))
        residue, slot = np.nonzero(ATOM14_EXISTS[aatype])
        place = ATOM14_TO_ATOM37[aatype[residue], slot]
        atoms.positions[residue, place], atoms.mask[residue, place] = positions[residue, slot], True
        return atoms


class PdbEntry(NamedTuple):
    resolution: float  # NaN if it has none
    sequences: dict[str, str]  # by author chain, in the stored order
    spans: dict[str, list[tuple[int, int]]]  # by author chain, the offset and the length of each of its arrays


def file_name(entry: str) -> str:
    return entry[1:3]


def stored_atoms(atoms: Atoms) -> dict[str, tuple[bytes, tuple[int, ...]]]:
    """Return a chain's atoms as a structure file holds them."""
    return {
        name: (zlib.compress(array.astype(kind).tobytes()), array.shape)
        for (name, (kind, _)), array in zip(_ARRAYS.items(), atoms, strict=True)
    }


def _index(content: bytes) -> dict[str, tuple[Any, ...]]:
    """Return the fields of each `PdbEntry` in a file. A pickle holds byte strings as they are, so they can be found."""
    entries, at = {}, 0
    for name, entry in unpickling.load(content, admitted={}).items():
        spans: dict[str, list[tuple[int, int]]] = {}
        for chain, arrays in entry["atoms"].items():
            for array in _ARRAYS:
                packed = arrays[array][0]
                found = content.find(packed, at)
                at = found if found >= 0 else content.index(packed)
                spans.setdefault(chain, []).append((at, len(packed)))
                at += len(packed)
        sequences = {chain: sequence.encode("ascii").decode() for chain, sequence in entry["sequences"].items()}
        entries[name] = (float(entry["resolution"]), sequences, spans)
    return entries


class StructureFiles:
    """A process unpickles a file once. From then on it reads only the bytes of the chain that it wants."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._indexes: dict[str, bytes] = {}  # compressed, since those of the official set have 160 million letters
        self._unpacked: dict[str, Mapping[str, tuple[Any, ...]]] = {}

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return StructureFiles, (self.folder,)

    def path(self, entry: str) -> Path:
        return self.folder / file_name(entry)

    def _read_index(self, path: Path) -> bytes:
        try:
            if (size := path.stat().st_size) > _MAX_FILE_BYTES:
                raise damaged(path, f"has {size:,} bytes, above the limit of {_MAX_FILE_BYTES:,}")
            return zlib.compress(marshal.dumps(_index(path.read_bytes())), 1)
        except OSError as error:
            raise damaged(path, f"cannot be read ({error.strerror})") from None
        except unpickling.BadRecord as error:
            raise damaged(path, str(error)) from None
        except (AttributeError, LookupError, TypeError, ValueError):
            raise damaged(path, "does not hold PDB entries in the processed form") from None

    def entry(self, name: str) -> PdbEntry:
        file = file_name(name)
        if file not in self._unpacked:
            if file not in self._indexes:
                self._indexes[file] = self._read_index(self.path(name))
            if len(self._unpacked) >= _UNPACKED_INDEXES:
                del self._unpacked[next(iter(self._unpacked))]
            self._unpacked[file] = marshal.loads(zlib.decompress(self._indexes[file]))
        if name not in self._unpacked[file]:
            raise damaged(self.path(name), f"lacks the entry {name}, which chains.csv lists")
        return PdbEntry(*self._unpacked[file][name])

    def sequence(self, name: str, chain: str) -> str:
        entry = self.entry(name)
        if not entry.sequences.get(chain) or chain not in entry.spans:
            raise damaged(self.path(name), f"lacks the chain {name}_{chain}")
        return entry.sequences[chain]

    def atoms(self, name: str, chain: str) -> Atoms:
        path, length = self.path(name), len(self.sequence(name, chain))
        arrays: list[np.ndarray] = []
        try:
            with path.open("rb", buffering=0) as file:
                for (kind, shape), (offset, size) in zip(_ARRAYS.values(), self.entry(name).spans[chain], strict=True):
                    expected = length * math.prod(shape) * np.dtype(kind).itemsize
                    inflater = zlib.decompressobj()
                    content = inflater.decompress(os.pread(file.fileno(), size, offset), expected + 1)
                    if len(content) != expected or not inflater.eof:
                        raise damaged(path, f"has atoms for {name}_{chain} that do not fit its {length} residues")
                    arrays.append(np.frombuffer(content, kind).reshape(length, *shape))
        except OSError as error:
            raise damaged(path, f"cannot be read ({error.strerror})") from None
        except zlib.error:
            raise damaged(path, f"has damaged atoms for {name}_{chain}") from None
        if not np.isfinite(arrays[0]).all():
            raise damaged(path, f"has positions for {name}_{chain} that are not finite")
        return Atoms(*arrays)
