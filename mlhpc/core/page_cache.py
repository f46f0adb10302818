"""Dropping the data from a node's page cache, and telling truthfully whether that happened."""

import contextlib
import itertools
import os
import subprocess
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from mlhpc.core.settings import CacheSettings
from mlhpc.errors import InputError

_IN_MEMORY = ("tmpfs", "ramfs", "devtmpfs")


def memory_devices() -> set[int]:
    """The device numbers of file systems that live in memory."""
    devices = set()
    for mount in psutil.disk_partitions(all=True):
        if mount.fstype in _IN_MEMORY:
            with contextlib.suppress(OSError):
                devices.add(os.stat(mount.mountpoint).st_dev)
    return devices


def _drop(path: Path, in_memory: set[int]) -> str | None:
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            if os.fstat(descriptor).st_dev in in_memory:
                return f"{path.parent} is in memory"
            with contextlib.suppress(OSError):  # a read-only file system may refuse, and has nothing to write
                os.fdatasync(descriptor)  # pages not yet written cannot be dropped
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        finally:
            os.close(descriptor)
    except OSError as error:
        raise InputError(f"cannot open {path}: {error.strerror}; restore that file, or remove it") from None
    return None


def flush(settings: CacheSettings, files: Iterable[Path], progress: Callable[[], None]) -> str | None:
    """Flush this node. Returns why the data may still be in memory, or None."""
    if not settings.flush:
        return "cache.flush is off"
    files, in_memory = iter(files), memory_devices()
    if settings.command:
        done = subprocess.run(settings.command, shell=True, stdin=subprocess.DEVNULL, capture_output=True)
        if done.returncode:
            said = done.stderr.decode(errors="replace").strip()
            raise InputError(f"cache.command ended with status {done.returncode}: {said or settings.command}")
        first = next(files)
        return f"{first.parent} is in memory" if first.stat().st_dev in in_memory else None
    if not hasattr(os, "posix_fadvise"):
        return "this system cannot drop single files; set cache.command"
    with ThreadPoolExecutor(16) as pool:  # on a parallel file system each open is a round trip
        while chunk := list(itertools.islice(files, 1024)):
            progress()
            for obstacle in pool.map(_drop, chunk, itertools.repeat(in_memory)):
                if obstacle:
                    return obstacle
    return None
