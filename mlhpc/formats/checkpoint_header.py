"""Reading what a checkpoint says of itself, without torch, so that a login node can plan a run from it."""

import io
import pickle
import zipfile
from pathlib import Path
from typing import Any

from mlhpc.formats import versions

_MAX_BYTES = 2**25  # of the pickle, which holds no tensor's values; DeepCAM's has under 1 MB


class _Opaque(dict[Any, Any]):
    """Stands for a tensor, and for any other object."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__()

    def __setstate__(self, state: Any) -> None:
        pass


class _PlainDataOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _Opaque

    def persistent_load(self, identifier: Any) -> None:
        return None


def read(path: Path) -> dict[str, Any] | None:
    """Return the plain entries of a checkpoint that mlhpc wrote, or None for any other file. No code is run."""
    try:
        if not path.is_file():  # a pipe would block for ever
            return None
        with zipfile.ZipFile(path) as archive:
            name = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
            with archive.open(name) as stream:
                content = _PlainDataOnly(io.BytesIO(stream.read(_MAX_BYTES))).load()
    except Exception:  # a damaged archive can raise nearly anything, and loading the weights will say what
        return None
    if not (isinstance(content, dict) and "format" in content and "benchmark" in content):
        return None
    return versions.CHECKPOINT.upgraded(content, path)
