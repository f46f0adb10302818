"""A rank's share of a split on its node's disk: a folder of packed files, which instances may have in common."""

import contextlib
import errno
import fcntl
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from mlhpc.core.data import packed
from mlhpc.core.data.draws import Draw
from mlhpc.core.data.source import Sample, Source
from mlhpc.errors import InputError
from mlhpc.utils.files import try_lock

PREFIX, PRIVATE = "mlhpc-stage-", "-private"
_IN_USE, _WRITING = ".in-use", ".writing"
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@dataclass(frozen=True)
class Part:
    path: Path
    source: int  # which of the data's
    indices: np.ndarray
    size: int  # estimated bytes

    def label(self, source: Source) -> str:
        """Return a label that changes whenever the samples' source files do."""
        try:
            states = [(str(path), path.stat()) for path in dict.fromkeys(map(source.path, self.indices))]
        except OSError as error:
            raise InputError(f"cannot read {error.filename}: {error.strerror}; restore that file") from None
        return packed.digest(
            [self.indices.tolist(), [(path, state.st_size, state.st_mtime_ns) for path, state in states]]
        )

    def is_intact(self, label: str) -> bool:
        try:
            with contextlib.closing(packed.PackedFile(self.path, label)) as copy:
                for number in range(copy.count):
                    copy.read(number)
        except InputError:
            return False
        return True


class Staged(Source):
    """Reads from the node's copy where it has the sample, and otherwise from the original."""

    def __init__(self, origin: Source, parts: Sequence[Part]) -> None:
        self.count, self.spec = origin.count, origin.spec
        self._origin, self._paths = origin, [part.path for part in parts]
        lengths = [len(part.indices) for part in parts]
        indices = np.concatenate([part.indices for part in parts] or [np.zeros(0, int)])
        self._places = np.argsort(indices)
        self._indices, self._starts = indices[self._places], np.cumsum([0, *lengths])
        self._files, self._absent = packed.OpenFiles(), set[int]()

    def _find(self, index: int) -> tuple[packed.PackedFile | Source, int]:
        """Return what holds a sample, and its number in there."""
        found = self._indices.searchsorted(index)
        if found < len(self._indices) and self._indices[found] == index:
            place = self._places[found]
            part = int(self._starts.searchsorted(place, "right")) - 1
            if part not in self._absent and self._paths[part].exists():
                return self._files.get(self._paths[part], None), int(place - self._starts[part])
            self._absent.add(part)
        return self._origin, index

    def read(self, index: int) -> Sample:
        return self.finish(self.stored(index), Draw(index, index))

    def stored(self, index: int) -> Sample:
        holder, number = self._find(index)
        return holder.stored(number) if isinstance(holder, Source) else holder.read(number)

    def finish(self, stored: Sample, draw: Draw) -> Sample:
        return self._origin.finish(stored, draw)

    def weights(self) -> np.ndarray | None:
        return self._origin.weights()

    def read_into(self, index: int, out: Sample) -> None:
        holder, number = self._find(index)
        holder.read_into(number, out)

    def path(self, index: int) -> Path:
        return self._origin.path(index)

    def sizes(self, indices: range) -> Sequence[int]:
        return self._origin.sizes(indices)

    def reread_tables(self) -> None:
        self._origin.reread_tables()

    def release(self) -> None:
        self._files.close()
        self._origin.release()

    def files(self) -> Iterable[str]:
        return self._origin.files()

    def file_numbers(self, indices: np.ndarray) -> np.ndarray:
        return self._origin.file_numbers(indices)

    def copies(self) -> list[str]:
        return [str(path) for path in self._paths if path.exists()]


def use(folder: Path) -> BinaryIO:
    """Create the folder, and mark it as in use. `clean` leaves it alone while the returned file is open."""
    while True:
        folder.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileNotFoundError):  # a cleaner was quicker
            mark = (folder / _IN_USE).open("a+b")
            if try_lock(mark, fcntl.LOCK_SH) and os.path.samestat(os.fstat(mark.fileno()), os.stat(mark.name)):
                return mark
            mark.close()
        time.sleep(0.05)


@contextlib.contextmanager
def writing(folder: Path, progress: Callable[[], None]) -> Iterator[None]:
    """Wait for another instance that is filling the folder. Its progress counts as ours."""
    with (folder / _WRITING).open("a+b") as mark:
        changed = folder.stat().st_mtime_ns
        while not try_lock(mark, fcntl.LOCK_EX):
            time.sleep(0.1)
            if changed != (changed := folder.stat().st_mtime_ns):
                progress()
        try:
            yield
        finally:
            try_lock(mark, fcntl.LOCK_UN)  # forked processes hold it too


def clean(stage_dir: Path, pattern: str) -> tuple[int, int]:
    """Remove the staged copies that no run is using. Return how many were removed, and how many are in use."""
    removed = busy = 0
    for folder in stage_dir.glob(PREFIX + pattern):
        # Not ours to remove if it lacks the mark or is another user's; and another cleaner may be at it.
        with contextlib.suppress(OSError), (folder / _IN_USE).open("r+b") as mark:
            if try_lock(mark, fcntl.LOCK_EX):
                shutil.rmtree(folder)
                removed += 1
            else:
                busy += 1
    return removed, busy
