"""OC20's raw download, extended XYZ files with a list of frames beside each, to LMDB databases."""

import io
import lzma
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from mlhpc.benchmarks.oc20.data import RAW_SUFFIXES, frame_fields, to_sample, write_database
from mlhpc.core.data.conversion import Conversion, Converter, files_under
from mlhpc.core.data.jobs import Job, Stages
from mlhpc.core.data.source import damaged
from mlhpc.errors import InputError

_UNREADABLE = (lzma.LZMAError, EOFError, OSError, ValueError, KeyError, IndexError, RuntimeError)


def find(source: Path) -> list[Path]:
    """The files of frames, with 10 after 9. Where one lies both packed and unpacked, it counts once."""
    found = {(path.parent, path.name.removesuffix(".xz").zfill(64)): path for path in files_under(source, RAW_SUFFIXES)}
    return [found[key] for key in sorted(found)]


def _open(path: Path) -> TextIO:
    return lzma.open(path, "rt", encoding="utf-8-sig") if path.suffix == ".xz" else path.open(encoding="utf-8-sig")


def _list_beside(path: Path) -> Path:
    stem = path.name.removesuffix(".xz").removesuffix(".extxyz")
    for listing in (path.with_name(f"{stem}.txt.xz"), path.with_name(f"{stem}.txt")):
        if listing.exists():
            return listing
    raise InputError(f"{path} has no {stem}.txt.xz beside it; unpack the whole download")


def _identities(path: Path) -> list[tuple[int, int, float]]:
    """Each frame's system, number and reference energy."""
    try:
        with _open(path) as stream:
            lines = [line.strip() for line in stream if line.strip()]
    except _UNREADABLE as error:
        raise damaged(path, f"cannot be read ({error})") from None
    identities = []
    for number, line in enumerate(lines, 1):
        match = re.fullmatch(r"random(\d+),frame(\d+)(?:,([-+]?[\d.]+(?:[eE][-+]?\d+)?))?", line)
        try:
            identities.append((int(match[1]), int(match[2]), float(match[3] or 0)))  # type: ignore[index]
        except (TypeError, ValueError):
            raise damaged(path, f"has {line[:60]!r} on line {number}, not random<N>,frame<N>,<energy>") from None
    return identities


def _fields(atoms: Any, sid: int, fid: int, reference_energy: float) -> dict[str, Any]:
    results = atoms.calc.results if atoms.calc else {}  # these are free of the constraint, which would zero forces
    if "forces" not in results or not math.isfinite(results.get("energy", math.nan)):
        raise ValueError("lacks its forces or its energy")
    fixed = np.zeros(len(atoms), bool)
    for constraint in atoms.constraints:
        fixed[constraint.index] = True
    identity = {"y": float(results["energy"]) - reference_energy, "sid": sid, "fid": fid}
    tags = atoms.get_tags().astype(np.int64)
    fields = frame_fields(
        atoms.positions, atoms.cell.array, atoms.numbers, results["forces"], fixed, tags=tags, **identity
    )
    to_sample(fields)
    return fields


def _frames(path: Path) -> Iterator[dict[str, Any]]:
    from ase.io.extxyz import read_xyz

    listing = _list_beside(path)
    identities, count = _identities(listing), 0
    try:
        with _open(path) as stream:
            # Frame by frame: ASE would first index the whole file, and seeking in an xz stream starts it over.
            while (header := stream.readline()).strip():
                if count < len(identities):
                    text = header + "".join(line for _, line in zip(range(int(header) + 1), stream, strict=False))
                    yield _fields(next(read_xyz(io.StringIO(text))), *identities[count])
                count += 1
                if count > len(identities):
                    break
    except (*_UNREADABLE, StopIteration) as error:
        raise damaged(path, f"has a bad frame, number {count + 1} ({error})") from None
    if count != len(identities):
        held = "more" if count > len(identities) else count
        raise damaged(path, f"has {held} frames, but {listing.name} lists {len(identities)}")


def _convert(output: Path, path: Path) -> None:
    write_database(output, _frames(path))


def _split_names(source: Path, folders: list[Path]) -> dict[Path, Path]:
    """Where each folder's frames go. The archives' names become `train` and `val` where that is unambiguous."""
    names = {}
    for folder in folders:
        parts = folder.relative_to(source).parts
        names[folder] = Path(*dict.fromkeys(parts))  # an archive X unpacks to X/X
    for pattern, split in ((r"s2ef_train_\w+", "train"), ("s2ef_val_id", "val")):
        matching = [folder for folder in folders if re.fullmatch(pattern, names[folder].name)]
        if len(matching) == 1 and Path(split) not in names.values():
            names[matching[0]] = Path(split)
    if len(set(names.values())) < len(names):
        return {folder: folder.relative_to(source) for folder in folders}
    return names


def plan(source: Path, paths: list[Path], root: Path, options: Conversion) -> Stages:
    folders: dict[Path, list[Path]] = {}
    for path in paths:
        _list_beside(path)
        folders.setdefault(path.parent, []).append(path)
    names = _split_names(source, list(folders))
    return [
        [
            Job(root / names[folder] / f"data.{number:04}.lmdb", _convert, (path,))
            for folder, members in folders.items()
            for number, path in enumerate(members)
        ]
    ]


CONVERTER = Converter(find, plan, growth=40)
