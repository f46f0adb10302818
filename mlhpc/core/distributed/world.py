"""This rank among the others, from the rendezvous to the end of the run, however that comes."""

import atexit
import contextlib
import dataclasses
import math
import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import psutil

from mlhpc.cluster import cpus, rank_env
from mlhpc.core.config.settings import Settings
from mlhpc.core.distributed import affinity, collectives, rendezvous, spinning
from mlhpc.core.distributed import device as devices
from mlhpc.core.distributed.roster import Member, Roster
from mlhpc.core.distributed.watchdog import Watchdog, leave
from mlhpc.errors import InputError, MlhpcError, RunError
from mlhpc.utils import signals

T = TypeVar("T")
RUNS = Path("runs")
_BACKSTOP_SECONDS = 30  # beyond timeout.start, for a rendezvous whose store has frozen


class World:
    def __init__(self, settings: Settings, place: rank_env.Placement, roster: Roster, watchdog: Watchdog) -> None:
        self.launcher, self.rank, self.size = place.launcher, place.rank, place.size
        self.watchdog = watchdog
        self.node_count, self.ranks_per_node = roster.node_count, roster.ranks_per_node
        self.node = list(roster.node)  # the ranks on this rank's node
        self.local_rank = self.node.index(self.rank)
        masks = affinity.choose_cores(list(roster.node.values()), psutil.cpu_count(logical=False) or 1)
        self.core_mask = masks[self.local_rank]
        self.cores = cpus.share(self.core_mask, masks, cpus.quota())
        self.cores = min(self.cores, int(os.environ.get(rank_env.CORES_VARIABLE, self.cores)))
        self.hardware = devices.configure(settings, self.local_rank, self.cores)
        self.group = collectives.Group(watchdog, self.hardware.device)
        self.before_close = contextlib.ExitStack()  # give it whatever holds a captured graph, to release
        self._agreed: BaseException | None = None

    @property
    def is_root(self) -> bool:
        return self.rank == 0

    def agreed(self, error: MlhpcError) -> MlhpcError:
        """Mark an error as one that every rank raises at this same point, so that all can exit cleanly."""
        self._agreed = error
        return error

    def is_agreed(self, error: BaseException) -> bool:
        return error is self._agreed

    def from_root(self, work: Callable[[], T]) -> T:
        """Call `work` on rank 0 alone, and give all ranks its result or its error. Collective."""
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

    def close(self) -> None:
        """Release captured graphs, let the device finish, and close the process group, but give up at a deadline.

        NCCL never finishes destroying a communicator that a live graph has captured.
        """
        seconds = self.watchdog.silence
        problems = [f"it did not end within {seconds:g} s (timeout.silence)"]

        def release() -> None:
            try:
                self.watchdog.close()  # which a frozen store would block
                self.hardware.module.set_device(self.hardware.device)  # a new thread starts on the first GPU
                self.before_close.close()
                self.hardware.synchronize()
                self.group.close()
                problems.clear()
            except Exception as error:
                problems[0] = str(_in_words(error))

        closer = threading.Thread(target=release, name="closing", daemon=True)
        closer.start()
        closer.join(seconds)
        for problem in problems[:]:
            print(f"mlhpc: warning: rank {self.rank} could not close its device and group: {problem}", file=sys.stderr)
        if closer.is_alive():
            atexit.register(signal.alarm, math.ceil(seconds))  # the libraries' exit handlers may hang as well


def _in_words(error: BaseException) -> MlhpcError:
    if isinstance(error, MlhpcError):
        return error
    if isinstance(error, KeyboardInterrupt):
        return signals.as_failure(error)
    if isinstance(error, OSError):
        return RunError(str(error))
    summary = str(error).strip().partition("\n")[0]
    if isinstance(error, MemoryError) or "out of memory" in summary or "can't allocate memory" in summary:
        return RunError(f"out of memory ({summary}); lower batch_size, and accumulate to keep the global batch")
    traceback.print_exception(error)
    return RunError(f"{type(error).__name__}: {summary}")


def _this_member(settings: Settings) -> Member:
    """Describe this rank. A fault of its devices is reported at the rendezvous, or the others would wait."""
    member = Member(socket.gethostname(), cpus.allowed_cores())
    try:
        kind = devices.device_type(settings)
        return dataclasses.replace(member, device=kind, gpu_cpus=[] if kind == "cpu" else affinity.cpus_near_gpus(kind))
    except (InputError, RuntimeError) as error:
        return dataclasses.replace(member, problem=str(error).strip().partition("\n")[0])


def _rendezvous(settings: Settings, place: rank_env.Placement) -> rendezvous.Rendezvous:
    member, timeout = _this_member(settings), settings.timeout.start
    late = RunError(f"rank 0 froze during the rendezvous; gave up after {timeout:g} s (timeout.start)")
    backstop = threading.Timer(timeout + _BACKSTOP_SECONDS, leave, (late, place.rank))
    backstop.daemon = True
    backstop.start()
    try:
        return rendezvous.join(place, member, settings.out or RUNS, timeout)
    finally:
        backstop.cancel()


@contextlib.contextmanager
def join(settings: Settings) -> Iterator[World]:
    """Join the other ranks. Whatever then goes wrong on any of them ends all, after `watchdog.on_failure`."""
    place, timeouts = rank_env.discover(), settings.timeout
    joined = _rendezvous(settings, place)
    watchdog = Watchdog(joined, place.rank, timeouts)
    world = None
    borrowed = contextlib.ExitStack()  # the process state that a run changes
    try:
        world = World(settings, place, joined.roster, watchdog)
        borrowed.enter_context(affinity.bound_to(world.core_mask))
        if not world.hardware.on_gpu:
            borrowed.enter_context(spinning.only_on_free_cores(world.hardware.threads))
        device, backend = world.hardware.device, world.hardware.backend
        if backend == "mpi":
            world.group = collectives.open_mpi(place, watchdog, device, timeouts)
        elif place.size > 1:
            borrowed.enter_context(rendezvous.gloo_bound_to(joined.own_ip))
            world.group = collectives.open_torch(backend, place, joined.store, watchdog, device, timeouts)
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
        with borrowed:
            (world or watchdog).close()
