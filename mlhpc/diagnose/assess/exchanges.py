"""Exchanges between the ranks: pooling what they have measured, and timing the exchanges themselves."""

import contextlib
import itertools
import json
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from mlhpc.core.distributed.collectives import Group
from mlhpc.core.distributed.world import World
from mlhpc.diagnose.assess.measurements import Network

_LARGE = 2**22  # floats
_SECONDS = 0.5


def now(device: torch.device) -> float:
    """The time, once the device has done what it was given."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def gather(group: Group, value: Any) -> list[Any]:
    """Every rank's plain data, on every rank."""
    own = json.dumps(value).encode()
    lengths = torch.zeros(group.size, dtype=torch.int64, device=group.device)
    lengths[group.rank] = len(own)
    starts = [0, *itertools.accumulate(group.read(group.sum_(lengths)))]
    table = torch.zeros(starts[-1], dtype=torch.uint8)
    table[starts[group.rank] : starts[group.rank + 1]] = torch.frombuffer(bytearray(own), dtype=torch.uint8)
    text = group.sum_(table.to(group.device)).cpu().numpy().tobytes()
    return [json.loads(text[start:stop]) for start, stop in itertools.pairwise(starts)]


class Stopwatch:
    """The time spent in a group's collectives, and in those of groups split from it, such as a batch norm's."""

    def __init__(self, group: Group) -> None:
        self.seconds = 0.0
        self.running = False  # a GPU may not be waited for while a graph is being recorded
        self._attach(group)

    def _attach(self, group: Group) -> Group:
        waiting, split = group.waiting, group.split

        @contextlib.contextmanager
        def timed() -> Iterator[None]:
            if not self.running:
                with waiting():
                    yield
                return
            began, self.running = now(group.device), False
            with waiting():
                yield
                self.seconds += now(group.device) - began
            self.running = True

        def timed_split(size: int) -> Group:
            part = split(size)
            return part if part is group else self._attach(part)

        vars(group).update(waiting=timed, split=timed_split)
        return group


def _best(world: World, work: Callable[[], object], most: int) -> float:
    """Of the time that the slowest rank takes. The best of several, since what else runs can only add to it."""
    group, times, began = world.group, list[float](), time.perf_counter()
    while len(times) < most and not group.count(len(times) >= 2 and time.perf_counter() - began > _SECONDS):
        start = now(group.device)
        work()
        times.append(now(group.device) - start)
    return min(map(max, zip(*gather(group, times), strict=True)))


def network(world: World, gradients: int) -> Network | None:
    """`gradients` is their number."""
    group, depth = world.group, len(world.nodes[0])
    if group.size == 1:
        return None
    small, large = (torch.zeros(count, device=group.device) for count in (1, _LARGE))
    latency = _best(world, lambda: group.sum_(small), 50)
    bandwidth = 2 * (group.size - 1) / group.size * large.nbytes / _best(world, lambda: group.sum_(large), 15)
    within = 0.0
    blocks = [list(range(start, start + depth)) for start in range(0, group.size, depth)]
    if 1 < depth < group.size and world.nodes == blocks:
        node, buffer = group.split(depth), torch.zeros(gradients, device=group.device)
        within = _best(world, lambda: node.sum_(buffer), 5)
    return Network(4 * gradients, latency, bandwidth, within)
