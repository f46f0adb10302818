"""A run's batches: epochs and validations in turn, each read ahead during the one before."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Protocol

import numpy as np
import torch

from mlhpc.cluster import memory
from mlhpc.core.config.settings import Batching
from mlhpc.core.data.cache import flushing
from mlhpc.core.data.cache.node import NodeFiles
from mlhpc.core.data.loading import balance
from mlhpc.core.data.loading.assembly import Batcher, is_stacked
from mlhpc.core.data.loading.loader import Loader, Pass
from mlhpc.core.data.loading.resident import Resident
from mlhpc.core.data.loading.ring import Batch
from mlhpc.core.data.loading.worker import Worker
from mlhpc.core.data.sampler import Sampler, Shard, fixed_placement, validation_share
from mlhpc.core.data.source import Data, Source, array_bytes
from mlhpc.core.distributed.world import World
from mlhpc.errors import InputError
from mlhpc.utils.text import byte_size


class Consumer(Batcher, Protocol):
    """What the pipeline needs of a benchmark."""

    batching: Batching
    sampler: Sampler


class Pipeline:
    """All ranks make it together, before the clock. It reads no sample before `start` or the first batch."""

    def __init__(self, data: Data, benchmark: Consumer, world: World, validated: list[int] | None = None) -> None:
        """`validated` replaces this rank's share of the validation samples, for a measurement."""
        self._data, self._world, self._settings, self._batching = data, world, benchmark.settings, benchmark.batching
        self._sampler = benchmark.sampler.weighted(data.train.weights()) if data.train else benchmark.sampler
        share = validated or validation_share(data.validation.count, world.rank, world.size)
        self._validation = Pass(data.validation, Shard.of(share, min(self._settings.eval_batch_size, len(share) or 1)))
        batch_sizes = {data.validation: self._validation.shard.batch_size}
        self._residents: dict[Source, Resident] = {}
        self._ordering: Worker | None = None
        self._being_ordered: int | None = None  # an epoch
        self._upcoming: dict[int, Pass] = {}  # by epoch; one at most

        spare = memory.spare_bytes() // len(world.node)
        world.group.barrier()  # no rank takes memory before all have looked
        with contextlib.ExitStack() as stack:
            if data.train is not None:
                batch_sizes[data.train] = self._batching.size
                if self._settings.data.on_device:
                    spare -= self._make_residents(data.train, benchmark, spare)
                if world.hardware.workers:  # a process, since NumPy shuffles without letting other threads run
                    self._ordering = Worker("the sampler's worker", self._answer, self._settings.timeout)
                    stack.callback(self._ordering.close)
            self._node_files = NodeFiles(data, self._sampler, world)
            self.loader = Loader(benchmark, batch_sizes, spare)
            stack.callback(self.loader.close)
            self.close = stack.pop_all().close

    def _make_residents(self, train: Source, benchmark: Consumer, spare: int) -> int:
        """Take the memory for this rank's shares, and return how much of that is the host's."""
        world, validation = self._world, self._validation
        if train.spec is None or not is_stacked(train, benchmark):
            problem = "data.on_device needs batches that are stacks of samples of one shape, and these are not"
            raise world.agreed(InputError(f"{problem}; leave it out, or stage the data with data.stage_dir"))
        placement = fixed_placement(train.count, self._settings.data.stage_seed)
        if world.size > 1:
            self._sampler = self._sampler.confined(placement, [world.rank])
        shares = [Pass(train, Shard.of(placement[world.rank :: world.size], self._batching.size)), validation]
        needed = sum(array_bytes(train.spec)) * sum(len(share.shard.indices) for share in shares)
        on_host = 0 if world.hardware.on_gpu else needed
        if on_host <= spare:
            with contextlib.suppress(torch.cuda.OutOfMemoryError):  # that of every kind of device
                self._residents = {share.source: Resident(share, world.hardware.device) for share in shares}
                return on_host
        raise InputError(
            f"data.on_device needs {byte_size(needed)} for this rank's share, which the device does not have free; "
            "use more ranks, or leave it out"
        )

    @property
    def _is_balanced(self) -> bool:
        asked, train = self._settings.data.balance, self._data.train
        if asked is not None:
            return asked
        return self._world.hardware.on_gpu and self._world.size > 1 and train is not None and train.spec is None

    def flush_caches(self, stopping: Callable[[], bool] = lambda: False) -> str | None:
        """Drop the data from every node's caches. Return why some may still be in memory, or None. Collective."""
        world, obstacle = self._world, None
        for source in self._data.sources:
            source.release()
        world.group.barrier()
        if world.local_rank == 0:
            obstacle = flushing.flush(self._settings, self._node_files.groups(), world.watchdog.progress, stopping)
        if not (unflushed := world.group.count(obstacle is not None)):
            return None
        first = world.group.first_object(obstacle)
        return first if world.node_count == 1 else f"{first} (on {unflushed} of {world.node_count} nodes)"

    def start(self, stopping: Callable[[], bool] = lambda: False) -> bool:
        """Do what reads data before the first epoch. Return False if any rank was asked to stop. Collective."""
        if self._data.train is not None:
            self._world.from_root(self._data.train.reread_tables)
        if self._is_balanced and self._data.train is not None:
            sizes = balance.gather_sample_sizes(self._data.train, self._world.group)
            self._sampler = self._sampler.balanced(sizes)
            if self._ordering is not None:
                self._ordering.send(sizes)
                self._ordering.result()
        if not self._residents:
            return True
        for resident in self._residents.values():
            for batch in self.loader.batches(resident.filling):
                if stopping():
                    break
                resident.store(batch)
                self._world.watchdog.progress()
        return not self._world.group.count(stopping())

    def shard(self, epoch: int) -> Shard:
        """Return this rank's batches for a whole epoch."""
        assert self._data.train is not None
        count, seed = self._data.train.count, self._settings.seed
        return self._sampler.shard(count, self._batching, self._world.rank, epoch, seed)

    def batch_sizes(self) -> tuple[set[int], set[int]]:
        """Return the sizes of this rank's training and validation batches, the last and shorter ones included."""
        return self.shard(0).between(0, self._last_step(0)).batch_sizes, self._validation.shard.batch_sizes

    def _answer(self, request: int | np.ndarray) -> Shard | None:
        """Serve the training process from the sampler's worker, which was forked before the sizes were known."""
        if isinstance(request, int):
            return self.shard(request)
        self._sampler = self._sampler.balanced(request)
        return None

    def _last_step(self, epoch: int) -> int:
        """Return the step of an epoch before which training ends, which is 0 for an epoch that is never reached."""
        assert self._data.train is not None
        steps, most = self._sampler.steps(self._data.train.count, self._batching), self._settings.max_steps
        if epoch >= self._settings.max_epochs:
            return 0
        return steps if most is None else max(0, min(steps, most - epoch * steps))

    def training(self, epoch: int, first_step: int) -> tuple[Iterator[Batch], int]:
        """Return an epoch's batches from `first_step` to its end or to `max_steps`, and their number."""
        assert self._data.train is not None
        current = self._upcoming.pop(epoch, None)
        if current is None or first_step:
            current = Pass(self._data.train, self.shard(epoch).between(first_step, self._last_step(epoch)))
        if self._ordering is not None and self._being_ordered is None and self._last_step(epoch + 1):
            self._ordering.send(epoch + 1)
            self._being_ordered = epoch + 1
        return self.batches(current, self._validation), current.shard.steps

    def validation(self) -> Iterator[Batch]:
        """Return this rank's validation batches. Ranks get different numbers of them."""
        following = None
        if self._ordering is not None and self._data.train is not None and self._being_ordered is not None:
            epoch, self._being_ordered = self._being_ordered, None
            shard = self._ordering.result()
            following = Pass(self._data.train, shard.between(0, self._last_step(epoch)))
            self._upcoming = {epoch: following}
        return self.batches(self._validation, following)

    def batches(self, current: Pass, following: Pass | None = None) -> Iterator[Batch]:
        for upcoming in (current, following):
            if upcoming is not None and upcoming.source is self._data.train:
                self._node_files.note(upcoming.shard.indices)
        if resident := self._residents.get(current.source):
            self.loader.wait_seconds = 0.0
            return resident.batches(current.shard)
        return self.loader.batches(current, following)
