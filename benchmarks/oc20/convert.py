"""Converts frames with forces, in any format that ASE reads, to LMDB databases. OC20's raw download is one such."""

import re
from pathlib import Path

from mlhpc.benchmarks.oc20 import raw
from mlhpc.benchmarks.oc20.data import RAW_SUFFIXES, TRAIN_FOLDERS, VALIDATION_FOLDERS, write_database
from mlhpc.core.data.conversion import Conversion, Converter, files_under
from mlhpc.core.data.jobs import MAKING, Job, Stages
from mlhpc.core.data.source import GENERATED_MARK
from mlhpc.errors import InputError
from mlhpc.utils.progress import Progress
from mlhpc.utils.text import counted

_NEVER_FRAMES = (".txt", ".md", ".py", ".sh", ".tar", ".tgz", ".npz", ".pkl", ".pt")


def find(source: Path) -> list[Path]:
    """Return the files of frames, with 10 after 9. One that lies there both packed and unpacked counts once."""
    paths = list(files_under(source, ("",)))
    if any(path.suffix == ".lmdb" for path in paths):  # official data, whose stray files are not for converting
        paths = [path for path in paths if raw.unpacked_name(path).endswith(".extxyz")]
    paths = [path for path in paths if not raw.unpacked_name(path).endswith(_NEVER_FRAMES)]
    chosen = {path for path in paths if path.name.endswith(RAW_SUFFIXES) or raw.has_forces(path)}
    others = [path for path in paths if path not in chosen and path.name not in (GENERATED_MARK, MAKING)]
    if chosen and others:
        passed_over = f"{counted(len(others), 'file')} in which ASE finds no forces, such as {others[0]}"
        Progress(True).say(f"warning: passing over {passed_over}")
    found: dict[tuple[Path, str], Path] = {}
    for path in sorted(chosen):
        key = path.parent, raw.unpacked_name(path).zfill(64)
        if key in found and not raw.start_alike(found[key], path):
            raise InputError(f"{found[key]} and {path.name} would count as one file, but differ; rename or remove one")
        found[key] = path
    return [found[key] for key in sorted(found)]


def _convert(output: Path, path: Path) -> None:
    write_database(output, raw.frames(path))


def _split_names(source: Path, folders: list[Path]) -> dict[Path, Path]:
    """Choose a split for each folder. The archives' names become `train` and `val` where that is unambiguous."""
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


def _folder_of(source: Path, path: Path) -> Path:
    """Return the folder that a file counts to. A split takes in those below it, such as one for each VASP run."""
    first, *below = path.relative_to(source).parts
    is_split = first in (*TRAIN_FOLDERS, *VALIDATION_FOLDERS)
    has_archive = any(name.startswith("s2ef_") for name in below[:-1])  # each of those is a split of its own
    return source / first if is_split and not has_archive else path.parent


def plan(source: Path, paths: list[Path], root: Path, options: Conversion) -> Stages:
    folders: dict[Path, list[Path]] = {}
    for path in paths:
        folders.setdefault(_folder_of(source, path), []).append(path)
    names = _split_names(source, list(folders))
    return [
        [
            Job(root / names[folder] / f"data.{number:04}.lmdb", _convert, (path,))
            for folder, members in folders.items()
            for number, path in enumerate(members)
        ]
    ]


def growth(path: Path) -> float:
    return 54 if path.suffix in (".xz", ".gz", ".bz2") else 10


CONVERTER = Converter(find, plan, growth, beside=raw.list_beside)
