"""Timing the all-reduces between the ranks."""

import time
from collections.abc import Callable

import torch

from mlhpc.core.distributed.device import synchronize
from mlhpc.core.distributed.world import World
from mlhpc.diagnose.assess.measurements import NetworkTimes

_LARGE = 2**22  # floats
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


def measure(world: World, gradients: int) -> NetworkTimes | None:
    """Time all-reduces for a model with so many gradient values. Collective: all ranks must call it."""
    group, depth = world.group, world.ranks_per_node
    if group.size == 1:
        return None
    small, large = (torch.zeros(count, device=group.device) for count in (1, _LARGE))
    latency = _best(world, lambda: group.all_reduce(small), 50)
    bandwidth = 2 * (group.size - 1) / group.size * large.nbytes / _best(world, lambda: group.all_reduce(large), 15)
    within = 0.0
    first = world.rank - world.rank % depth
    in_blocks = group.count(world.node == list(range(first, first + depth))) == group.size
    if 1 < depth < group.size and in_blocks:
        node, buffer = group.split(depth), torch.zeros(gradients, device=group.device)
        within = _best(world, lambda: node.all_reduce(buffer), 5)
    return NetworkTimes(4 * gradients, latency, bandwidth, within)
