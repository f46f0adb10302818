"""Reads frames through ASE, with the identities that OC20's download lists beside them."""

import io
import itertools
import lzma
import math
import re
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO, TypeVar

import numpy as np

from mlhpc.benchmarks.oc20.data import MOST_ATOMS, TEXT_SUFFIXES, frame_fields, to_sample
from mlhpc.core.data.source import damaged
from mlhpc.errors import InputError

T = TypeVar("T")
_REFERENCE = "oc20_reference_energy"  # a key of `Atoms.info`
_LONGEST_LINE = 2**16  # characters
_COMPARED_BYTES = 2**16  # several frames
_MOST_LISTED = 5_000_000  # frames in one list; the official ones have 5,000
_VACUUM = 50.0  # Angstrom between the images of a frame, along an axis that is not periodic
_UNREADABLE = (lzma.LZMAError, EOFError, OSError, ValueError)
Identity = tuple[int, int, float]  # a frame's system, its number in there, and its reference energy


def unpacked_name(path: Path) -> str:
    return re.sub(r"\.(xz|gz|bz2)$", "", path.name)


def start_alike(first: Path, second: Path) -> bool:
    """Tell whether two files begin with the same content once unpacked. One of them may have been cut short."""
    from ase.io.formats import open_with_compression

    starts = []
    for path in (first, second):
        try:
            with open_with_compression(str(path), "rb") as stream:
                starts.append(stream.read(_COMPARED_BYTES))
        except _UNREADABLE as error:
            raise damaged(path, f"cannot be read ({error})") from None
    return bool(starts[0].startswith(starts[1]) or starts[1].startswith(starts[0]))


def _lines(path: Path) -> Iterator[str]:
    from ase.io.formats import open_with_compression

    stream: TextIO = io.TextIOWrapper(open_with_compression(str(path), "rb"), encoding="utf-8-sig")
    with stream:
        while line := stream.readline(_LONGEST_LINE):
            if len(line) == _LONGEST_LINE:
                raise ValueError(f"a line is above the limit of {_LONGEST_LINE:,} characters")
            yield line


def list_beside(path: Path) -> Path | None:
    if not unpacked_name(path).endswith(".extxyz"):
        return None
    stem = unpacked_name(path).removesuffix(".extxyz")
    return next(filter(Path.exists, (path.with_name(f"{stem}.txt.xz"), path.with_name(f"{stem}.txt"))), None)


def _identities(path: Path) -> list[Identity]:
    identities = []
    try:
        for number, line in enumerate(map(str.strip, _lines(path)), 1):
            match = re.fullmatch(r"random(\d+),frame(\d+)(?:,([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?))?", line)
            if number > _MOST_LISTED:
                raise damaged(path, f"is above the limit of {_MOST_LISTED:,} lines")
            if match:
                identities.append((int(match[1]), int(match[2]), float(match[3] or 0)))
            elif line:
                raise damaged(path, f"has {line[:60]!r} on line {number}, not random<N>,frame<N>,<energy>")
    except _UNREADABLE as error:
        raise damaged(path, f"cannot be read ({error})") from None
    return identities


def _read_text(path: Path) -> Iterator[Any]:
    """Parse frame by frame: ASE would first index the whole file, and seeking in a compressed one starts it over."""
    from ase.io.extxyz import read_xyz

    lines = _lines(path)
    for header in lines:
        if not header.strip():
            if any(map(str.strip, itertools.islice(lines, 1000))):
                raise ValueError("a blank line stands before it")
            return
        if not 0 < int(header) <= MOST_ATOMS:
            raise ValueError(f"it states {int(header):,} atoms, and the limit is {MOST_ATOMS:,}")
        yield next(read_xyz(io.StringIO(header + "".join(itertools.islice(lines, int(header) + 1)))))


def _read(path: Path) -> Iterator[Any]:
    import ase.io

    if path.name.endswith(TEXT_SUFFIXES):
        return _read_text(path)
    options = {"readonly": True} if path.suffix == ".aselmdb" else {}  # or it would leave a lock file in the source
    return ase.io.iread(str(path.absolute()), do_not_split_by_at_sign=True, **options)


def forces_of(atoms: Any) -> np.ndarray | None:
    """Return the forces as stored. `get_forces` would apply the constraint, and zero those of fixed atoms."""
    stored = {**atoms.arrays, **(atoms.calc.results if atoms.calc else {})}
    return stored.get("forces", stored.get("force"))


def energy_of(atoms: Any) -> float | None:
    """Return the stored energy less the reference energy that `structures` has noted, or None if there is none."""
    energy = atoms.calc.results.get("energy") if atoms.calc else None
    return None if energy is None else float(energy) - atoms.info.get(_REFERENCE, 0.0)


def first_frame(path: Path) -> Any:
    """Return the first frame in a file of any kind, or None if ASE finds none."""
    if not path.is_file():  # a pipe would block
        return None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return next(_read(path))
    except Exception:  # ASE's readers raise anything on a file of another kind
        return None


def has_forces(path: Path) -> bool:
    """Tell whether a file of a less usual kind, such as VASP's OUTCAR, begins with a frame that has forces."""
    atoms = first_frame(path)
    return atoms is not None and forces_of(atoms) is not None


def periodic_cell(atoms: Any) -> np.ndarray:
    """Return the cell, with vacuum along each axis that is not periodic, since the network takes all three to be."""
    from ase.geometry import complete_cell

    is_open = ~(atoms.pbc & atoms.cell.array.any(axis=1))
    cell = complete_cell(np.where(is_open[:, None], 0, atoms.cell.array))  # which adds unit normals
    cell[is_open] *= np.ptp(atoms.positions @ cell[is_open].T, axis=0)[:, None] + _VACUUM
    return cell


def fixed_atoms(atoms: Any) -> np.ndarray:
    """Return a mask of the atoms that may not move along any axis."""
    from ase.constraints import FixAtoms, FixCartesian, FixScaled

    fixed = np.zeros(len(atoms), bool)
    for constraint in atoms.constraints:
        is_masked = isinstance(constraint, FixCartesian | FixScaled)
        if isinstance(constraint, FixAtoms) or (is_masked and all(constraint.mask)):
            fixed[constraint.index] = True
    return fixed


def _fields(atoms: Any, sid: int, fid: int) -> dict[str, Any]:
    forces, energy = forces_of(atoms), energy_of(atoms)
    if forces is None:
        raise ValueError("it has no forces")
    if not 0 < len(atoms) <= MOST_ATOMS:
        raise ValueError(f"it has {len(atoms):,} atoms, and the limit is {MOST_ATOMS:,}")
    if energy is not None and not math.isfinite(energy):
        raise ValueError("its energy is not finite")
    others = {"tags": atoms.get_tags().astype(np.int64), "y": energy, "sid": sid, "fid": fid}
    fields = frame_fields(atoms.positions, periodic_cell(atoms), atoms.numbers, forces, fixed_atoms(atoms), **others)
    to_sample(fields)
    return fields


def frames(path: Path) -> Iterator[dict[str, Any]]:
    """Yield a file's frames in the official form."""
    return _converted(path, _fields)


def structures(path: Path) -> Iterator[Any]:
    """Yield a file's frames as ASE's `Atoms`, which need have no forces."""
    return _converted(path, lambda atoms, sid, fid: atoms)


def _converted(path: Path, convert: Callable[[Any, int, int], T]) -> Iterator[T]:
    """Yield `convert(atoms, sid, fid)` for each frame. Only energies need the list, so it may be absent."""
    listing, count = list_beside(path), 0
    listed = _identities(listing) if listing else []
    system = int(match[1]) if (match := re.match(r"random(\d{1,18})\.", path.name)) else 0
    try:
        for atoms in _read(path):
            if listing and count == len(listed):
                raise damaged(path, f"has more frames than the {len(listed)} that {listing.name} lists")
            sid, fid, reference_energy = listed[count] if listing else (system, count, 0.0)
            atoms.info.pop(_REFERENCE, None)
            if reference_energy:
                atoms.info[_REFERENCE] = reference_energy
            yield convert(atoms, sid, fid)
            count += 1
    except InputError:
        raise
    except ImportError as error:
        package = "ase-db-backends" if path.suffix == ".aselmdb" else error.name
        raise InputError(f"ASE needs the package {package} to read {path}; install it with pip") from None
    except Exception as error:  # ASE's readers raise anything on a damaged file
        raise damaged(path, f"has a bad frame, number {count + 1} ({error})") from None
    if listing and count < len(listed):
        raise damaged(path, f"has {count} frames, but {listing.name} lists {len(listed)}")
    if not count:
        raise damaged(path, "has no frames")
