"""Times the collectives between the ranks."""

import time
from collections.abc import Callable

import torch

from mlhpc.core.distributed.device import synchronize
from mlhpc.core.distributed.world import World
from mlhpc.diagnose.assess.measurements import Network

_LARGE = 2**22  # floats
_SECONDS = 0.5


def now(device: torch.device) -> float:
    """The time, once the device has done what it was given."""
    synchronize(device)
    return time.perf_counter()


def _best(world: World, work: Callable[[], object], most: int) -> float:
    """Of the time that the slowest rank takes. The best of several, since what else runs can only add to it."""
    group, times, began = world.group, list[float](), time.perf_counter()
    while len(times) < most and not group.count(len(times) >= 2 and time.perf_counter() - began > _SECONDS):
        start = now(group.device)
        work()
        times.append(now(group.device) - start)
    return min(map(max, zip(*group.all_gather_object(times), strict=True)))


def network(world: World, gradients: int) -> Network | None:
    """`gradients` is their number."""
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
    return Network(4 * gradients, latency, bandwidth, within)
