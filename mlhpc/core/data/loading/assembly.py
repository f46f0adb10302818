"""Turns draws into batches: in a worker's slots, or in the training process where there are no workers."""

import contextlib
import functools
import math
import mmap
import random
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from mlhpc.core.data.draws import Draw
from mlhpc.core.data.loading.ring import Batch, Placed, Ring, arrange, empty_stack
from mlhpc.core.data.source import Sample, Source
from mlhpc.core.distributed.device import Hardware

_HEADROOM = 2  # over a synthetic batch, where batches vary in size


class Batcher(Protocol):
    """What loading needs of a benchmark."""

    settings: Any
    hardware: Hardware

    @property
    def stacks_samples(self) -> bool: ...

    def collate(self, samples: Sequence[Sample]) -> Batch: ...

    def made_up(self, random: np.random.RandomState) -> Sample: ...


class WorkerTask(NamedTuple):
    """What a worker is sent, as a plain tuple. The draws are in a shared table, so a task never fills a pipe."""

    source: int
    row: int  # of that table
    size: int  # of the batch
    start: int  # this worker reads the batch's samples from `start` up to `stop`
    stop: int
    first_slot: int
    slots: int  # 0 if the batch must come back through the pipe


class Collated(NamedTuple):
    contents: dict[str, Any]  # the place of each tensor, or the tensor itself if it did not fit
    needed: int  # bytes that would have held them all


class Pattern(Source):
    """Synthetic samples for checking the ring: every word of a sample is its index."""

    def __init__(self, size: int) -> None:
        self.count, self.size, self._words = 2**31, size, size // 4
        self.spec = {"words": ("int32", (self._words,))}

    def read(self, index: int) -> Sample:
        return {"words": np.full(self._words, index, np.int32)}

    def read_into(self, index: int, out: Sample) -> None:
        out["words"].fill(index)

    def path(self, index: int) -> Path:
        return Path("a synthetic batch")

    def files(self) -> Iterable[str]:
        return ()


def is_stacked(source: Source, batcher: Batcher) -> bool:
    """Tell whether a sample's place in its batch is known before it is read."""
    return source.spec is not None and (batcher.stacks_samples or isinstance(source, Pattern))


def _arrange_stack(source: Source, size: int) -> tuple[dict[str, Placed], int]:
    return arrange(empty_stack(source.spec or {}, size, "meta"), math.inf)


def expected_bytes(source: Source, size: int, batcher: Batcher) -> int:
    """Return the room to set aside for a batch, without reading a sample."""
    stacked = _arrange_stack(source, size)[1]
    if is_stacked(source, batcher):
        return stacked
    with contextlib.suppress(Exception):  # a plug-in's `collate` need not cope with zeros
        return _HEADROOM * arrange(batcher.collate([batcher.made_up(np.random.RandomState(0))] * size), 0)[1]
    return _HEADROOM * stacked


def _read_stack(source: Source, indices: list[int], positions: range, batch: Batch) -> None:
    arrays = {name: tensor.numpy() for name, tensor in batch.items()}
    for position, index in zip(positions, indices, strict=True):
        source.read_into(index, {name: array[position, ...] for name, array in arrays.items()})


def assemble(source: Source, draws: np.ndarray, batcher: Batcher) -> Batch:
    """Return the batch of some rows of a shard, in new memory."""
    if not is_stacked(source, batcher):
        return batcher.collate([source.finish(source.stored(row[0]), Draw(*row)) for row in draws.tolist()])
    indices = draws[:, 0].tolist()
    batch = empty_stack(source.spec or {}, len(indices), "cpu")
    _read_stack(source, indices, range(len(indices)), batch)
    return batch


class Assembler:
    """Does a worker's tasks. It is made before the fork, so the training process shares its ring and its table."""

    def __init__(self, batcher: Batcher, sources: Sequence[Source], ring: Ring, rows: int, width: int) -> None:
        self._batcher, self._sources, self._ring = batcher, sources, ring
        shape = (rows, width, len(Draw._fields))
        self.draws = np.frombuffer(mmap.mmap(-1, 8 * math.prod(shape)), np.int64).reshape(shape)
        self.stack_places = functools.cache(lambda source, size: _arrange_stack(sources[source], size)[0])

    def __call__(self, request: tuple[int, ...] | None) -> Collated | None:
        if request is None:  # the first
            self._ring.touch()
            return None
        task = WorkerTask(*request)
        source, positions = self._sources[task.source], range(task.start, task.stop)
        block = self._ring.block(range(task.first_slot, task.first_slot + task.slots))
        draws = self.draws[task.row, task.start : task.stop]
        indices, seeds, _ = draws.T.tolist()
        # Forked workers start with equal generators, and a batch may go to any of them.
        random.seed(seeds[0])
        np.random.seed(seeds[0] % 2**32)
        torch.default_generator.manual_seed(seeds[0])
        if task.slots and is_stacked(source, self._batcher):
            places = self.stack_places(task.source, task.size)
            _read_stack(source, indices, positions, {name: place.tensor(block) for name, place in places.items()})
            return None
        batch = assemble(source, draws, self._batcher)
        places, needed = arrange(batch, len(block))
        for name, place in places.items():
            place.tensor(block).copy_(batch[name])
        return Collated({**batch, **places}, needed)
