"""The rule that a benchmark's closed runs start from one published checkpoint, known by its checksum."""

import functools
import hashlib
import os
from pathlib import Path

from mlhpc.core.config.registry import Description
from mlhpc.core.config.settings import Settings
from mlhpc.errors import InputError

_BLOCK_BYTES = 2**22


@functools.lru_cache(maxsize=8)
def _sha256(path: Path, size: int, changed_ns: int) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as stream:
        while block := stream.read(_BLOCK_BYTES):
            digest.update(block)
    return digest.hexdigest()


def sha256(path: Path) -> str:
    try:
        status = path.stat()
        return _sha256(path, status.st_size, status.st_mtime_ns)
    except OSError as error:
        raise InputError(f"cannot read the checkpoint {path}: {error.strerror}") from None


def beside_data(description: Description, settings: Settings) -> Path | None:
    """Return the published checkpoint in the data set's root, if it is there and fits this run's model."""
    wanted = description.rules.checkpoint
    if wanted is None or settings.data.dir is None or not description.official:
        return None
    path = settings.data.dir / wanted.name
    return path if os.path.isfile(path) and not settings.model_deviations() else None


def checksum(description: Description, settings: Settings) -> str | None:
    """Return the SHA-256 of `weights`, where the rules ask for one. The closed division refuses any other file."""
    wanted, path = description.rules.checkpoint, settings.weights
    if wanted is None or path is None or (settings.resume and not os.path.exists(path)):
        return None
    found = sha256(path)
    if found != wanted.sha256 and settings.submission.division == "closed":
        raise InputError(
            f"{path} has the SHA-256 checksum {found}, but the closed division starts from {wanted.name}, "
            f"which has {wanted.sha256}; fetch that file again, or set submission.division=open"
        )
    return found
