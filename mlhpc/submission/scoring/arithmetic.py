"""The sums that the rules prescribe. A failed run is an infinite value."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")


def without_extremes(ordered: list[T]) -> list[T]:
    """Drop the first and the last value, unless there are fewer than three."""
    return ordered[1:-1] or ordered


def olympic_mean(values: Iterable[float]) -> float:
    """Return the mean without one smallest and one largest value."""
    kept = without_extremes(sorted(values))
    return math.fsum(kept) / len(kept)


def median_window(times: Sequence[float], size: int) -> slice:
    """Choose the `size` consecutive runs with the median score. Of two in the middle, take the slower."""
    windows = [slice(first, first + size) for first in range(len(times) - size + 1)]
    scores = [olympic_mean(times[window]) for window in windows]
    return windows[sorted(range(len(windows)), key=scores.__getitem__)[len(windows) // 2]]


def most_at_once(spans: Iterable[tuple[float, float]]) -> int:
    """Count the most spans that overlap. One that starts just as another stops does not overlap it."""
    changes = sorted(change for start, stop in spans for change in ((start, 1), (stop, -1)))
    return max(itertools.accumulate(step for _, step in changes), default=0)


def covering_minutes(spans: Sequence[tuple[float, float]]) -> float:
    """Return the minutes from the earliest start to the latest stop, which are given in milliseconds."""
    return (max(stop for _, stop in spans) - min(start for start, _ in spans)) / 60_000


def instance_scale(system: int, at_once: int, logged: int | None, ranks: int | None) -> tuple[float, str]:
    """Return S and its source: the first logged size of which `at_once` instances fit, or else an upper bound."""
    for size, source in ((logged, "nodes_x_accelerators"), (ranks, "number_of_ranks")):
        if size and size * at_once <= system:
            return size, source
    return system // at_once or system / at_once, "upper_bound"
