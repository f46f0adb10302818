"""Drops the data from a node's page cache, opening as few files as it can, and checks a sample of pages afterwards."""

import contextlib
import os
import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from mlhpc.cluster.mounts import IN_MEMORY, file_systems
from mlhpc.core.config.settings import CacheSettings, Settings
from mlhpc.core.data.cache import command, residency
from mlhpc.core.data.extents import for_each_file
from mlhpc.utils.parallel import in_parallel
from mlhpc.utils.text import percent

# These keep data outside the page cache: in GPFS's page pool, ZFS's ARC, or a daemon's memory.
_WITH_OWN_CACHE = ("gpfs", "zfs", "afs", "fuse")
_SAMPLE = 1024  # files at most, and about as many pages
_TOLERATED = 0.01  # of those pages
_CHUNK = 2048  # files
_WORKERS = 8  # on a parallel file system each open is a round trip


@dataclass(frozen=True)
class FileGroup:
    """Files of one kind that this node may read."""

    paths: Sequence[str]
    allowance: int | None = None  # how many may be opened while none is seen in the cache; None to drop them all
    read_before: Sequence[str] = ()  # those that the node is known to have read


def known_obstacle(settings: CacheSettings, paths: Sequence[str]) -> str | None:
    """Return why a flush cannot put these files out of memory, as far as the settings and the file system tell."""
    if not settings.flush:
        return "cache.flush is off"
    for path, kind in file_systems(paths[:: -(-len(paths) // 16) or 1]).items():
        if kind in IN_MEMORY:
            return f"{os.path.dirname(path)} is in memory"
        if kind.startswith(_WITH_OWN_CACHE) and not settings.command:
            return f"{os.path.dirname(path)} is on {kind}, whose own cache only cache.command can empty"
    if not hasattr(os, "posix_fadvise") and not settings.command:
        return "this system cannot drop single files; set cache.command"
    return None


class _Dropper:
    def __init__(self, progress: Callable[[], None]) -> None:
        self._progress, self._synced = progress, set[int]()

    def _drop_chunk(self, paths: Sequence[str]) -> None:
        for path in paths:
            with residency.opened(path) as descriptor:
                residency.drop(descriptor, self._synced)

    def drop(self, paths: Sequence[str]) -> None:
        chunks = [paths[start : start + _CHUNK] for start in range(0, len(paths), _CHUNK)]
        with contextlib.closing(in_parallel(self._drop_chunk, chunks, min(_WORKERS, len(chunks)))) as done:
            for _ in done:
                self._progress()

    def examine(self, path: str, pages: int) -> tuple[float, float]:
        """Drop a file, and return the share of it that was in memory before and after."""
        with residency.opened(path) as descriptor:
            shares = []
            for _ in range(3):  # pages that were still being read stay through the first drop
                shares.append(residency.resident_share(descriptor, pages))
                residency.drop(descriptor, self._synced)
                if not shares[-1]:
                    break
        self._progress()
        return shares[0], shares[-1]

    def flush(self, group: FileGroup) -> str | None:
        self.drop(group.read_before)
        size = min(len(group.paths), group.allowance or _SAMPLE, _SAMPLE)
        sample = random.SystemRandom().sample(group.paths, size)
        # Files count by their size: OpenFold has ten large ones among a thousand small ones.
        lengths = [length or 1 for length in for_each_file(os.path.getsize, sample)]
        total = sum(lengths)
        weights = {path: length / total for path, length in zip(sample, lengths, strict=True)}
        shares = {path: self.examine(path, max(1, round(_SAMPLE * weights[path]))) for path in sample}
        if group.allowance is None or any(before for before, _ in shares.values()):
            self.drop([path for path in group.paths if path not in shares])
        cached = {path: weights[path] * after for path, (_, after) in shares.items()}
        if (left := sum(cached.values())) <= _TOLERATED:
            return None
        worst = max(cached, key=cached.__getitem__)
        return f"{percent(left)} of {os.path.dirname(worst)} stays in memory; does another process have {worst} mapped?"


def flush(
    settings: Settings,
    groups: Iterable[FileGroup],
    progress: Callable[[], None],
    stopping: Callable[[], bool] = lambda: False,
) -> str | None:
    """Flush this node. Return why the data may still be in memory, or None."""
    cache, dropper = settings.cache, _Dropper(progress)
    if not cache.flush:
        return "cache.flush is off"
    if cache.command and not command.run(cache.command, settings.timeout.part_of_stall, stopping):
        return "a signal stopped cache.command"
    obstacles = []
    for group in filter(lambda group: group.paths, groups):
        if cache.command:  # only look whether it worked: every open refills the caches of metadata
            group = FileGroup(group.paths, min(group.allowance or _SAMPLE, _SAMPLE // 16))
        obstacles.append(known_obstacle(cache, group.paths))
        if hasattr(os, "posix_fadvise"):
            obstacles.append(dropper.flush(group))
    return next(filter(None, obstacles), None)
