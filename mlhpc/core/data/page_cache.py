"""Dropping the data from a node's page cache, and telling truthfully whether that happened."""

import contextlib
import ctypes
import functools
import itertools
import os
import subprocess
from collections.abc import Callable, Iterable
from pathlib import Path

import psutil

from mlhpc.core.config.settings import CacheSettings
from mlhpc.errors import InputError
from mlhpc.formats.redaction import without_values_of
from mlhpc.utils.parallel import in_parallel

_IN_MEMORY = ("tmpfs", "ramfs", "devtmpfs")
_CHUNK = 2048  # files
_WORKERS = 8  # on a parallel file system each open is a round trip


def memory_devices() -> set[int]:
    """The device numbers of file systems that live in memory."""
    devices = set()
    for mount in psutil.disk_partitions(all=True):
        if mount.fstype in _IN_MEMORY:
            with contextlib.suppress(OSError):
                devices.add(os.stat(mount.mountpoint).st_dev)
    return devices


def _open(name: str, folder: int) -> tuple[int, bool]:
    """A descriptor, and whether the name is a link, which may lead to another file system than its folder's."""
    try:
        return os.open(name, os.O_RDONLY | os.O_NOFOLLOW, dir_fd=folder), False
    except OSError:
        return os.open(name, os.O_RDONLY, dir_fd=folder), True


def _drop(paths: Iterable[str | Path], in_memory: set[int], written: set[int]) -> str | None:
    for folder, entries in itertools.groupby((str(path).rpartition("/") for path in paths), lambda parts: parts[0]):
        name = ""
        try:
            with contextlib.ExitStack() as stack:
                stack.callback(os.close, opened := os.open(folder or "/", os.O_PATH))
                own = os.fstat(opened).st_dev
                for _, _, name in entries:
                    descriptor, is_link = _open(name, opened)
                    try:
                        device = os.fstat(descriptor).st_dev if is_link else own
                        if device in in_memory:
                            return f"{folder} is in memory"
                        if device not in written:  # pages not yet written cannot be dropped
                            ctypes.CDLL(None).syncfs(descriptor)
                            written.add(device)
                        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
                    finally:
                        os.close(descriptor)
        except OSError as error:
            raise InputError(
                f"cannot open {folder}/{name}: {error.strerror}; restore that file, or remove it"
            ) from None
    return None


def flush(settings: CacheSettings, files: Iterable[str | Path], progress: Callable[[], None]) -> str | None:
    """Flush this node. Returns why the data may still be in memory, or None."""
    if not settings.flush:
        return "cache.flush is off"
    files, in_memory = iter(files), memory_devices()
    if settings.command:
        done = subprocess.run(settings.command, shell=True, stdin=subprocess.DEVNULL, capture_output=True)
        if done.returncode:
            said = without_values_of(settings.command, done.stderr.decode(errors="replace").strip())
            raise InputError(f"cache.command ended with status {done.returncode}: {said or 'it gave no reason'}")
        first = Path(next(files))
        return f"{first.parent} is in memory" if first.stat().st_dev in in_memory else None
    if not hasattr(os, "posix_fadvise"):
        return "this system cannot drop single files; set cache.command"
    drop = functools.partial(_drop, in_memory=in_memory, written=set())
    chunks = iter(lambda: list(itertools.islice(files, _CHUNK)), [])
    first_chunk = next(chunks, [])
    obstacle = drop(first_chunk)
    if obstacle is None and len(first_chunk) == _CHUNK:
        with contextlib.closing(in_parallel(drop, chunks, _WORKERS)) as outcomes:
            for obstacle in outcomes:
                progress()
                if obstacle:
                    break
    return obstacle
