"""Stored files: writing them so that a crash leaves the old content or the new, and reading them back."""

import contextlib
import fcntl
import json
import os
import re
import secrets
import shlex
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from mlhpc.errors import InputError, nearest
from mlhpc.utils.text import byte_size

_MAX_JSON_BYTES, _MAX_JSON_VALUES = 100_000_000, 5_000_000
_LOCK = ".mlhpc.lock"

LEFTOVER = ".*.mlhpc-????????.part"  # the pattern of the names that `replacing` writes to


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary name to write to, and rename it to `path` once the file is complete and on disk."""
    aside = path.with_name(f".{path.name}.mlhpc-{secrets.token_hex(4)}.part")
    try:
        yield aside
        with aside.open("rb") as written:
            os.fsync(written.fileno())
        aside.replace(path)
    except OSError as error:
        error.filename = error.filename or str(path)  # a full disk names no file
        raise
    finally:
        aside.unlink(missing_ok=True)


def remove_leftovers(folder: Path) -> None:
    """Delete the temporary files of killed writers. No other writer may be using the folder."""
    for aside in folder.glob(LEFTOVER):
        aside.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as aside:
        aside.write_text(text, encoding="utf-8")


def write_json(path: Path, document: Any) -> None:
    write_text(path, json.dumps(document, indent=2, allow_nan=False) + "\n")


def read_json_bytes(path: Path) -> bytes:
    """Return a JSON file's content, unless parsing it could take more than about 1 GB of memory."""
    if path.stat().st_size <= _MAX_JSON_BYTES:
        content = path.read_bytes()
        if sum(map(content.count, b",[{")) <= _MAX_JSON_VALUES:
            return content
    limit = f"{byte_size(_MAX_JSON_BYTES)} and {_MAX_JSON_VALUES:,} values"
    raise InputError(f"{path}: it is too large; the limit for a JSON file is {limit}")


def read_json(path: Path, remedy: str = "restore it, or make its folder again") -> dict[str, Any]:
    """Read a file that holds one JSON object. Every error message starts with the path and a colon."""
    try:
        if not path.is_file():  # a pipe would block for ever
            raise InputError(f"{path}: there is no such file")
        document = json.loads(read_json_bytes(path), parse_constant=str)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: it is damaged, or not JSON in UTF-8 ({error}); {remedy}") from None
    if not isinstance(document, dict):
        raise InputError(f"{path}: it is damaged, or not a JSON object; {remedy}")
    return document


def nearest_path(path: Path) -> Path | None:
    """Return the existing path that is spelt most like this one, part by part, or None if none is near."""
    near = Path(path.anchor)
    with contextlib.suppress(OSError, ValueError):
        for part in Path(str(path).replace("\\", "/")).parts[bool(path.anchor) :]:
            if not (near / part).exists():
                part = nearest(part, os.listdir(near), cutoff=0.8) or part
            near /= part
        return near if near.exists() else None
    return None


def hint_for_absent(path: Path) -> str:
    """Say what may have been meant by a path that does not exist."""
    if option := re.match(r"(out|title|metadata|division|metric|rules)=(.+)", str(path)):
        return f"this command takes --{option[1]} {shlex.quote(option[2])}"
    if (meant := nearest_path(path)) not in (None, path):
        return f"did you mean {meant}?"
    return "" if path.is_absolute() else f"the path starts at {Path.cwd()}"


def check_exists(path: Path, remedy: str) -> None:
    if not os.path.exists(path):
        raise InputError("; ".join(filter(None, [f"{path}: no such file or folder", remedy, hint_for_absent(path)])))


def try_lock(stream: IO[Any], kind: int) -> bool:
    """Lock a file, or return False if another process holds it. Without file locks, this always succeeds."""
    try:
        fcntl.flock(stream, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        pass
    return True


@contextlib.contextmanager
def working_in(folder: Path, refusal: str) -> Iterator[None]:
    """Keep other commands that ask the same out of a folder. One that is made for this, and stays empty, is removed."""
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / _LOCK).open("ab") as lock:
        if not try_lock(lock, fcntl.LOCK_EX):
            raise InputError(refusal)
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                (folder / _LOCK).unlink()
                if is_new:
                    folder.rmdir()


@contextlib.contextmanager
def answering(answer: Path) -> Iterator[None]:
    """Claim the folder of a measurement that will write this file, so that no other runs beside it or replaces it."""
    out = answer.parent
    with working_in(out, f"another command is running in {out}; wait for it to end, or choose another out"):
        if os.path.lexists(answer):
            raise InputError(f"{out} already holds a measurement ({answer.name}); choose another out")
        yield


def check_writable(folder: Path, content: str) -> None:
    """Refuse a folder that could not be made, or written to."""
    existing = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise InputError(f"{content} cannot go to {folder}: {existing} is not a folder that you may write to")


def check_room(folder: Path, needed: float, content: str) -> None:
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    free = shutil.disk_usage(existing).free
    if needed > free:
        raise InputError(
            f"{content} needs about {byte_size(needed)}, but {existing} has only {byte_size(free)} free; "
            "make room, or choose another folder"
        )
