"""Which of the data's files one node of a run may read, and which it has read in earlier runs."""

import contextlib
import mmap
import os
import socket
import tempfile
from collections.abc import Iterator

import numpy as np

from mlhpc.core.data import packed
from mlhpc.core.data.cache.flushing import FileGroup
from mlhpc.core.data.sampler import Sampler, validation_share
from mlhpc.core.data.shares import Staged
from mlhpc.core.data.source import Data, Source, probed_indices
from mlhpc.core.distributed.world import World


def _open_marks(source: Source) -> np.ndarray:
    """Return a flag per file, kept in the node's temporary folder. It is only a hint, so losing it does no harm."""
    count = int(source.file_numbers(np.array([source.count - 1])).max()) + 1
    key = packed.digest([socket.gethostname(), os.getuid(), str(source.path(0).absolute()), count])
    with contextlib.suppress(OSError, AttributeError), contextlib.ExitStack() as stack:
        path = os.path.join(tempfile.gettempdir(), f"mlhpc-files-read-{key}")
        stack.callback(os.close, descriptor := os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600))
        if os.fstat(descriptor).st_uid == os.getuid():
            os.posix_fallocate(descriptor, 0, count)  # on a full disk, writing to the mapping would kill the process
            return np.frombuffer(mmap.mmap(descriptor, count), np.uint8)
    return np.zeros(count, np.uint8)


class NodeFiles:
    """Chooses the files that a node flushes, since all files on all nodes would be hundreds of millions of opens.

    A node drops the files that it has read, and then looks at a sample of those that it may read. The samples of all
    nodes together are no larger than the data set.
    """

    def __init__(self, data: Data, sampler: Sampler, world: World) -> None:
        self._data, self._sampler, self._world = data, sampler, world
        reads_anywhere = world.node_count > 1 and not sampler.keeps_to_placement
        self._marks = _open_marks(data.train) if data.train is not None and reads_anywhere else None

    def note(self, indices: np.ndarray) -> None:
        """Record that this rank is about to read these training samples."""
        if self._marks is not None and self._data.train is not None:
            self._marks[self._data.train.file_numbers(indices)] = 1

    def _own_samples(self, source: Source) -> np.ndarray | None:
        """Return the samples that this node is confined to, if it is."""
        world, placement = self._world, self._sampler.placement
        if source is self._data.validation:
            return np.array([i for rank in world.node for i in validation_share(source.count, rank, world.size)], int)
        if placement is None or not self._sampler.keeps_to_placement:
            return None
        return np.concatenate([placement[rank :: world.size] for rank in world.node])

    def groups(self) -> Iterator[FileGroup]:
        """Yield what to flush, and forget what the node had read."""
        for source in self._data.sources:
            if isinstance(source, Staged):
                yield FileGroup(source.copies())
            paths = list(source.files())
            if self._world.node_count == 1:
                yield FileGroup(paths)
                continue
            read = set(source.file_numbers(np.array(probed_indices(source.count))) if self._world.is_root else ())
            if source is self._data.train and self._marks is not None:
                read.update(np.flatnonzero(self._marks))
                self._marks[:] = 0
            own = self._own_samples(source)
            readable = paths if own is None else [paths[number] for number in np.unique(source.file_numbers(own))]
            yield FileGroup(readable, -(-len(paths) // self._world.node_count), [paths[number] for number in read])
