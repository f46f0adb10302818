"""Timing the all-reduces between the ranks."""

import functools
import time
from collections.abc import Callable

import torch

from mlhpc.core.distributed.device import synchronize
from mlhpc.core.distributed.world import World
from mlhpc.diagnose.assess.measurements import NetworkTimes

_FIRST_COUNT, _MOST_ON_GPUS = 2**22, 2**28  # floats; GPUs reach their bandwidth only with hundreds of megabytes
_LONG_ENOUGH = 0.1  # seconds of one all-reduce, in which latency no longer counts
_SECONDS = 0.5


def now(device: torch.device) -> float:
    """Return the time, once the device has done what it was given."""
    synchronize(device)
    return time.perf_counter()


def _best(world: World, work: Callable[[], object], most: int) -> float:
    """Return the slowest rank's time in the best of several tries, since other work can only add to it."""
    group, times, began = world.group, list[float](), time.perf_counter()
    while len(times) < most and not group.count(len(times) >= 2 and time.perf_counter() - began > _SECONDS):
        start = now(group.device)
        work()
        times.append(now(group.device) - start)
    return min(map(max, zip(*group.all_gather_object(times), strict=True)))


def _bandwidth(world: World, most: int) -> float:
    """Return the bytes a second that each rank sends, at best, in all-reduces that grow to `most` floats."""
    group, count, rates = world.group, _FIRST_COUNT, []
    while True:
        buffer = torch.zeros(count, device=group.device)
        seconds = _best(world, functools.partial(group.all_reduce, buffer), 15)  # the same on every rank
        rates.append(2 * (group.size - 1) / group.size * buffer.nbytes / seconds)
        if count >= most or seconds > _LONG_ENOUGH:
            return max(rates)
        count = min(4 * count, most)


def measure(world: World, gradients: int) -> NetworkTimes | None:
    """Time all-reduces for a model with this many gradient values. Collective: all ranks must call it."""
    group, depth = world.group, world.ranks_per_node
    if group.size == 1:
        return None
    small = torch.zeros(1, device=group.device)
    latency = _best(world, lambda: group.all_reduce(small), 50)
    bandwidth = _bandwidth(world, _MOST_ON_GPUS if world.hardware.on_gpu else gradients)
    within = 0.0
    first = world.rank - world.rank % depth
    in_blocks = group.count(world.node == list(range(first, first + depth))) == group.size
    if 1 < depth < group.size and in_blocks:
        node, buffer = group.split(depth), torch.zeros(gradients, device=group.device)
        within = _best(world, lambda: node.all_reduce(buffer), 5)
    return NetworkTimes(4 * gradients, latency, bandwidth, within)
