"""Has workers read batches ahead into the ring, and delivers them in order on the device."""

import itertools
import mmap
import select
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from mlhpc.core.data.loading.assembly import Assembler, Batcher, Collated, Pattern, expected_bytes, is_stacked
from mlhpc.core.data.loading.ring import Batch, Placed, Ring, WhileReferenced, aligned
from mlhpc.core.data.loading.transfer import Transfer
from mlhpc.core.data.loading.worker import TICK_SECONDS, Worker
from mlhpc.core.data.sampler import Shard
from mlhpc.core.data.source import Source
from mlhpc.errors import InputError, MlhpcError
from mlhpc.utils.text import byte_size

_USUAL_BUDGET = 2**31
_LEAST_ROOM = 2**22  # for a batch of varying size, whose synthetic form may be a poor guide
_IN_USE = 4  # batches beside those being read: the one delivered, the one before, and as many to spare
_NO_SLOTS = range(0)


@dataclass(eq=False)
class _Pending:
    """A batch that is yet to be delivered."""

    source: int
    draws: np.ndarray
    slots: range = _NO_SLOTS
    awaited: dict[Worker, int] = field(default_factory=dict)  # each with the position at which its part starts
    reply: Collated | MlhpcError | None = None


def _ring_bytes(largest: int, depth: int, budget: int | None, spare: int) -> int:
    """Return the size of a ring for batches of up to `largest` bytes, or refuse if there is too little memory."""
    if budget is None:
        budget = max(2 * largest, min(_USUAL_BUDGET, spare // 4))
    if budget < largest:
        raise InputError(f"data.prefetch_bytes is {budget}, but one batch takes {largest}; raise it, or leave it out")
    size = min(budget, (depth + _IN_USE) * largest)
    if size > spare:
        raise InputError(
            f"the loader needs {byte_size(size)} of shared memory, but this rank can spare only {byte_size(spare)}; "
            "ask for more memory, lower data.prefetch_bytes or the batch sizes, or set data.workers=0"
        )
    return size


class Prefetcher:
    """Runs in the training thread, and only while that asks for a batch. Its workers read nothing until then."""

    def __init__(
        self, batcher: Batcher, batch_sizes: Mapping[Source, int], spare_bytes: int, transfer: Transfer | None
    ) -> None:
        budget, self._depth = batcher.settings.data.prefetch_bytes, 2 * batcher.hardware.workers
        room = []
        for source, size in batch_sizes.items():
            least = 1 if budget or is_stacked(source, batcher) else _LEAST_ROOM
            room.append(aligned(max(least, expected_bytes(source, size, batcher)), mmap.PAGESIZE))
        slot_bytes = min(room)
        largest = aligned(max(room), slot_bytes)
        self.ring = Ring(_ring_bytes(largest, self._depth, budget, spare_bytes) // slot_bytes, slot_bytes)
        self.pattern = Pattern(largest)
        self._sources, self._transfer = [*batch_sizes, self.pattern], transfer
        self._slots_needed = [-(-size // slot_bytes) for size in (*room, largest)]
        self._is_stacked = [is_stacked(source, batcher) for source in self._sources]
        self._assembler = Assembler(batcher, self._sources, self.ring, self._depth, max(batch_sizes.values()))
        self._rows = itertools.cycle(range(self._depth))
        self._waiting: deque[Iterator[_Pending]] = deque()  # the batches of each pass that are not requested yet
        self._next: _Pending | None = None  # the first of those, if it has found no room
        self._requested: deque[_Pending] = deque()
        self._tasks: dict[Worker, deque[_Pending]] = {}
        self._timeouts, self._poller = batcher.settings.timeout, select.poll()
        self._by_descriptor: dict[int, Worker] = {}

    def start(self) -> None:
        """Fork the workers, map the ring into each, and pin it. A driver may keep pinned pages from a later fork."""
        self.ring.touch()
        for number in range(self._depth // 2):
            worker = Worker(f"loader worker {number}", self._assembler, self._timeouts)
            self._tasks[worker], self._by_descriptor[worker.replies] = deque(), worker
            self._poller.register(worker.replies, select.POLLIN)
            worker.send(None)
        for worker in self._tasks:
            worker.result()
        if self._transfer is not None:
            self._transfer.pin(self.ring.memory)

    def append(self, source: Source, shard: Shard) -> None:
        which = self._sources.index(source)
        self._waiting.append(_Pending(which, draws) for draws in shard)

    def abandon(self) -> None:
        """Forget all batches that have not been delivered."""
        self._waiting.clear()
        self._next = None
        while self._requested:
            self._wait_for(self._requested[0])
            self.ring.release(self._requested.popleft().slots)

    def take(self) -> Batch:
        """Return the next batch. One without samples is an empty dictionary."""
        self.ring.reclaim()
        self._request_more(at_least_one=True)
        pending = self._requested[0]
        self._wait_for(pending)
        self._requested.popleft()
        batch = self._deliver(pending)
        self._request_more()
        return batch

    def _upcoming(self) -> _Pending | None:
        while self._next is None and self._waiting:
            self._next = next(self._waiting[0], None)
            if self._next is None:
                self._waiting.popleft()
        return self._next

    def _request_more(self, at_least_one: bool = False) -> None:
        while len(self._requested) < self._depth and (pending := self._upcoming()):
            if len(pending.draws):
                count = self._slots_needed[pending.source]
                slots = self.ring.reserve(count)
                if slots is None and at_least_one and not self._requested:
                    self.ring.wait_for_leases()
                    slots = self.ring.reserve(count) or _NO_SLOTS
                if slots is None:
                    return
                pending.slots = slots
                self._assign(pending)
            self._requested.append(pending)
            self._next = None

    def _assign(self, pending: _Pending) -> None:
        """Give a batch to the least busy worker, or to several if the ring holds too few batches to occupy all."""
        size, row, parts = len(pending.draws), next(self._rows), 1
        self._assembler.draws[row, :size] = pending.draws
        if pending.slots and self._is_stacked[pending.source]:
            being_read = max(1, self.ring.slots // len(pending.slots) - 2)
            parts = min(size, -(-len(self._tasks) // being_read))
        by_load = sorted(self._tasks, key=lambda worker: len(self._tasks[worker]))
        for part, worker in enumerate(by_load[:parts]):
            start, stop = size * part // parts, size * (part + 1) // parts
            worker.send((pending.source, row, size, start, stop, pending.slots.start, len(pending.slots)))
            self._tasks[worker].append(pending)
            pending.awaited[worker] = start

    def _wait_for(self, wanted: _Pending) -> None:
        """Take replies, for whichever batch, until this one is complete."""
        ticks = 0
        while wanted.awaited:
            ready = self._poller.poll(1000 * TICK_SECONDS)
            for descriptor, _ in ready:
                worker = self._by_descriptor[descriptor]
                reply, pending = worker.receive(), self._tasks[worker].popleft()
                del pending.awaited[worker]
                pending.reply = pending.reply or reply
            if not ready:
                ticks += 1
                for worker, start in wanted.awaited.items():
                    path = self._sources[wanted.source].path(int(wanted.draws[start, 0]))
                    worker.check(ticks, f"for the samples that begin with {path}")

    def _deliver(self, pending: _Pending) -> Batch:
        ring, slots, reply = self.ring, pending.slots, pending.reply
        if isinstance(reply, MlhpcError):
            ring.release(slots)
            raise reply
        if not len(pending.draws):
            return {}
        if reply is None:
            contents = self._assembler.stack_places(pending.source, len(pending.draws))
        else:
            contents = reply.contents
            wanted = min(-(-reply.needed // ring.slot_bytes), ring.slots // 2)  # for the batches to come
            self._slots_needed[pending.source] = max(self._slots_needed[pending.source], wanted)
        block = ring.block(slots)
        batch = {name: item.tensor(block) if isinstance(item, Placed) else item for name, item in contents.items()}
        if self._transfer is not None:
            batch, copied = self._transfer.copy(batch)
            ring.lend(slots, copied)
        elif 2 * (ring.lent + len(slots)) <= ring.slots:
            ring.lend(slots, WhileReferenced(block))
        else:  # a plug-in keeps its batches, and would leave the workers no room
            batch |= {name: batch[name].clone() for name, item in contents.items() if isinstance(item, Placed)}
            ring.release(slots)
        return batch

    def close(self) -> None:
        for worker in self._tasks:
            worker.close()
        self.ring.wait_for_leases()
