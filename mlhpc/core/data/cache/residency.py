"""Drops one file from the page cache, and tells how much of a file is in there."""

import contextlib
import ctypes
import mmap
import os
import random
import resource
from collections.abc import Iterator

from mlhpc.errors import InputError

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
_FAILED = ctypes.c_void_p(-1).value


@contextlib.contextmanager
def opened(path: str) -> Iterator[int]:
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError as error:
        raise InputError(f"cannot open {path}: {error.strerror}; restore that file, or remove it") from None
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def drop(descriptor: int, synced: set[int]) -> None:
    """Drop a file's pages. Dirty pages would stay, so its device is synced first unless it is in `synced`."""
    if (device := os.fstat(descriptor).st_dev) not in synced:
        _libc.syncfs(descriptor)
        synced.add(device)
    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


def _is_in_core(page: int) -> bool:
    answer = ctypes.c_ubyte(1)
    _libc.mincore(ctypes.c_void_p(page), ctypes.c_size_t(mmap.PAGESIZE), ctypes.byref(answer))
    return bool(answer.value & 1)


def _reads_without_fault(page: int) -> bool:
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_majflt
    ctypes.string_at(page, 1)
    return resource.getrusage(resource.RUSAGE_THREAD).ru_majflt == before


def resident_share(descriptor: int, most_pages: int) -> float:
    """Return the share of a sample of the file's pages that is in memory. This may read them, so drop it afterwards.

    For a file that the caller may not write, as is usual for a centre's data, `mincore` says that every page is in
    memory, even one past the end. Then a page counts as absent if touching it has to wait for the storage.
    """
    pages = -(-os.fstat(descriptor).st_size // mmap.PAGESIZE)
    length = (pages + 1) * mmap.PAGESIZE
    start = _libc.mmap(None, length, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
    if start == _FAILED:
        return 0.0  # a file system that cannot map files does not use the page cache
    try:
        _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_RANDOM)  # no reading ahead
        is_resident = _reads_without_fault if _is_in_core(start + pages * mmap.PAGESIZE) else _is_in_core
        chosen = random.SystemRandom().sample(range(pages), min(pages, most_pages))
        return sum(is_resident(start + page * mmap.PAGESIZE) for page in chosen) / max(1, len(chosen))
    finally:
        _libc.munmap(ctypes.c_void_p(start), ctypes.c_size_t(length))
