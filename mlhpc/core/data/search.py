"""Finding raw files under a folder."""

import os
from collections.abc import Iterator
from pathlib import Path

from mlhpc.errors import InputError


def files_under(source: Path, endings: tuple[str, ...]) -> Iterator[Path]:
    """Follows links to folders, each once. Hidden names are passed over."""

    def refuse(error: OSError) -> None:
        if Path(error.filename).name != "lost+found":
            raise InputError(f"cannot list {error.filename}: {error.strerror}")

    seen = {os.path.realpath(source)}
    for folder, folders, names in os.walk(source, onerror=refuse, followlinks=True):
        real = {os.path.realpath(os.path.join(folder, name)): name for name in sorted(folders) if name[0] != "."}
        folders[:] = [name for path, name in real.items() if path not in seen]
        seen.update(real)
        yield from (Path(folder, name) for name in sorted(names) if name.endswith(endings) and name[0] != ".")
