"""What a benchmark provides to turn its raw data into the official format."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from mlhpc.core.data.jobs import Stages
from mlhpc.errors import InputError


@dataclass(frozen=True)
class Conversion:
    """The options of `mlhpc data convert`."""

    to: str | None = None  # "official" or "packed"; by default the format after the source's
    file_bytes: int = 2**32  # of a packed file, roughly
    stripes: int = 8  # of a packed file on Lustre
    side: int = 128  # of the cubes that a raw volume is cut into
    gzip: bool = True  # for those cubes
    validation_share: float = 1 / 9  # of the volumes, where the source has no splits


@dataclass(frozen=True)
class Converter:
    find: Callable[[Path], list[Path]]  # the raw files under a source folder
    plan: Callable[[Path, list[Path], Path, Conversion], Stages]  # from the source, those files, and the new root
    growth: Callable[[Path], float]  # roughly, the size of a raw file's output over its own
    options: tuple[str, ...] = ()  # the fields of `Conversion` that change the output
    beside: Callable[[Path], Path | None] = lambda path: None  # a further file that is read with a raw one


def files_under(source: Path, endings: tuple[str, ...]) -> Iterator[Path]:
    """Yield the files with one of the endings, except hidden ones. Links to folders are followed once."""

    def refuse(error: OSError) -> None:
        if Path(error.filename).name != "lost+found":
            raise InputError(f"cannot list {error.filename}: {error.strerror}")

    seen = {os.path.realpath(source)}
    for folder, folders, names in os.walk(source, onerror=refuse, followlinks=True):
        real = {os.path.realpath(os.path.join(folder, name)): name for name in sorted(folders) if name[0] != "."}
        folders[:] = [name for path, name in real.items() if path not in seen]
        seen.update(real)
        yield from (Path(folder, name) for name in sorted(names) if name.endswith(endings) and name[0] != ".")
