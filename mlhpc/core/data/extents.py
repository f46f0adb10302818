"""Compares stretches of files cheaply, and leaves none of what it has read in the page cache."""

import contextlib
import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

_PIECE_BYTES = 4096
_BLOCK_BYTES = 2**20
_THREADS = 16
T = TypeVar("T")
R = TypeVar("R")


class Extent(NamedTuple):
    """A whole file, or a record in one."""

    path: str
    offset: int
    length: int
    checksum: int | None = None  # of a record
    inode: tuple[int, int] | None = None  # of a whole file, with its device

    @classmethod
    def of_file(cls, path: str) -> "Extent":
        status = os.stat(path)
        return cls(path, 0, status.st_size, inode=(status.st_dev, status.st_ino))

    def _blocks(self, starts: Iterable[int], size: int) -> Iterator[bytes]:
        with open(self.path, "rb", buffering=0) as file:
            _advise(file.fileno(), 0, 0, "POSIX_FADV_RANDOM")
            for start in starts:
                at = self.offset + start
                block = os.pread(file.fileno(), min(size, self.length - start), at)
                _advise(file.fileno(), max(0, at - _PIECE_BYTES), size + 2 * _PIECE_BYTES, "POSIX_FADV_DONTNEED")
                yield block

    def digest(self) -> str:
        """Return a digest of three short pieces: from a third of the way, from two thirds, and from the end."""
        starts = (self.length // 3, 2 * self.length // 3, max(0, self.length - _PIECE_BYTES))
        return hashlib.sha256(b"".join(self._blocks(starts, _PIECE_BYTES))).hexdigest()

    def has_content_of(self, other: "Extent") -> bool:
        starts = range(0, self.length, _BLOCK_BYTES)
        pairs = zip(self._blocks(starts, _BLOCK_BYTES), other._blocks(starts, _BLOCK_BYTES), strict=True)
        return self.length == other.length and all(ours == theirs for ours, theirs in pairs)


def for_each_file(look: Callable[[T], R], items: Sequence[T]) -> list[R | None]:
    """Look at files in threads, since each look is a round trip to the storage. A look that fails gives None."""

    def look_at_chunk(start: int) -> list[R | None]:
        found: list[R | None] = []
        for item in items[start : start + length]:
            try:
                found.append(look(item))
            except OSError:
                found.append(None)
        return found

    length = len(items) // _THREADS + 1
    with ThreadPoolExecutor(_THREADS) as pool:
        return [result for chunk in pool.map(look_at_chunk, range(0, len(items), length)) for result in chunk]


def _advise(descriptor: int, offset: int, length: int, advice: str) -> None:
    with contextlib.suppress(OSError, AttributeError):
        os.posix_fadvise(descriptor, offset, length, getattr(os, advice))
