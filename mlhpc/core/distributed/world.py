"""This rank among the others, from their meeting to the end of the run, in order or not."""

import contextlib
import dataclasses
import os
import threading
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import torch.distributed as dist

from mlhpc.cluster import cpus, rank_env
from mlhpc.core.config.settings import Settings
from mlhpc.core.distributed import collectives, rendezvous
from mlhpc.core.distributed import device as devices
from mlhpc.core.distributed.watchdog import Watchdog, leave
from mlhpc.errors import MlhpcError, RunError

T = TypeVar("T")
RUNS = Path("runs")


class World:
    def __init__(self, settings: Settings, place: rank_env.Placement, members: list[cpus.Member], watchdog: Watchdog):
        self.launcher, self.rank, self.size = place.launcher, place.rank, place.size
        self.watchdog = watchdog
        nodes: dict[str, list[int]] = {}
        for rank, member in enumerate(members):
            nodes.setdefault(member.host, []).append(rank)
        self.nodes = list(nodes.values())  # the ranks of each
        self.node = nodes[members[self.rank].host]
        self.local_rank = self.node.index(self.rank)
        self.cores = cpus.share(members[self.rank], [members[rank] for rank in self.node], cpus.quota())
        self.cores = min(self.cores, int(os.environ.get(rank_env.CORES_VARIABLE, self.cores)))
        self.hardware = devices.configure(settings, self.local_rank, self.cores)
        self.group = collectives.Group(watchdog, self.hardware.device)
        self.before_close = contextlib.ExitStack()  # give it whatever holds a captured graph, to release
        self._agreed: BaseException | None = None

    @property
    def is_root(self) -> bool:
        return self.rank == 0

    def agreed(self, error: MlhpcError) -> MlhpcError:
        """Mark an error that every rank raises at this same point, so that they can part in order."""
        self._agreed = error
        return error

    def is_agreed(self, error: BaseException) -> bool:
        return error is self._agreed

    def from_root(self, work: Callable[[], T]) -> T:
        """Do something on rank 0 alone. All ranks get its result, or its error."""
        outcome: T | MlhpcError | None = None
        if self.is_root:
            try:
                outcome = work()
            except MlhpcError as error:
                outcome = error
        shared = self.group.broadcast_object(outcome)
        if isinstance(shared, MlhpcError):
            raise self.agreed(shared)
        return shared


def _in_words(error: BaseException) -> MlhpcError:
    if isinstance(error, MlhpcError):
        return error
    if isinstance(error, KeyboardInterrupt):
        return RunError("interrupted")
    if isinstance(error, OSError):
        return RunError(str(error))
    summary = str(error).strip().partition("\n")[0]
    if isinstance(error, MemoryError) or "out of memory" in summary or "can't allocate memory" in summary:
        return RunError(f"out of memory ({summary}); lower batch_size, and accumulate to keep the global batch")
    traceback.print_exception(error)
    return RunError(f"{type(error).__name__}: {summary}")


def _rendezvous(settings: Settings, place: rank_env.Placement) -> rendezvous.Rendezvous:
    timeout = settings.timeout.start
    late = RunError(f"rank 0 froze while the ranks were meeting; gave up after {timeout:g} s (timeout.start)")
    backstop = threading.Timer(timeout + 30, leave, (late, place.rank))
    backstop.daemon = True
    backstop.start()
    try:
        return rendezvous.join(place, settings.out or RUNS, timeout)
    finally:
        backstop.cancel()


@contextlib.contextmanager
def join(settings: Settings) -> Iterator[World]:
    """Meet the other ranks. Whatever then goes wrong on any of them ends all, after `watchdog.on_failure`."""
    place, timeouts = rank_env.discover(), settings.timeout
    devices.device_type(settings)
    store: dist.Store = dist.HashStore()
    heartbeats, members = store, [cpus.this_member()]
    if place.size > 1:
        joined = _rendezvous(settings, place)
        # Heartbeats get their own connection, which a wait on the first cannot block.
        store, heartbeats, members = joined.store, joined.address.connect(timeouts.silence), joined.members
    watchdog = Watchdog(heartbeats, members, place.rank, timeouts)
    world = None
    try:
        world = World(settings, place, members, watchdog)
        device, backend = world.hardware.device, world.hardware.backend
        if backend == "mpi":
            world.group = collectives.open_mpi(place, watchdog, device, timeouts)
        elif place.size > 1:
            world.group = collectives.open_torch(backend, place, store, watchdog, device, timeouts)
        # Nodes may differ in their processors; the number format may not.
        precision = world.group.broadcast_object(world.hardware.precision)
        world.hardware = dataclasses.replace(world.hardware, precision=precision)
        yield world
        world.group.barrier()
    except BaseException as error:
        failure = _in_words(error)
        if place.size > 1 and not (world and world.is_agreed(error)):
            watchdog.fail(failure)
        watchdog.on_failure(failure)
        raise failure from None
    finally:
        watchdog.close()
        if world is not None:
            world.before_close.close()
            world.group.close()
