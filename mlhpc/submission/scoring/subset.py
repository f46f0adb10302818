"""The search behind pruning: the subset of runs with the most models per minute whose mean epochs are high enough.

Every subset lies in a window from some run's start to some run's stop. Within a window the k runs with the most epochs
have the highest olympic mean of any k, and that mean falls as k grows, so the best subset of a window is its longest
such prefix that passes. The search is therefore exact, although it looks only at windows.
"""

import heapq
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np


class PrunableRun(NamedTuple):
    start: float
    stop: float
    epochs: float


def _growing(runs: Sequence[PrunableRun], limit: float) -> Iterator[int]:
    """Add the runs one by one, and yield each time the most of them that pass the test together."""
    kept: list[int] = []  # a heap of epochs, in thousandths as the test rounds them, so that sums are exact
    spare: list[int] = []  # a heap of the others, negated
    total = top = 0
    for run in runs:
        epochs = round(1000 * run.epochs)
        top = max(top, epochs)
        least = heapq.heappushpop(kept, epochs)
        total += epochs - least
        heapq.heappush(spare, -least)
        # The next to join is the new smallest, which the olympic mean drops.
        while spare and (len(kept) < 2 or (total - top) / (1000 * (len(kept) - 1)) >= limit):
            joining = -heapq.heappop(spare)
            heapq.heappush(kept, joining)
            total += joining
        yield len(kept)


def best_subset(runs: Sequence[PrunableRun], at_least: int, limit: float = 0) -> list[int] | None:
    """Return the indices of the best subset with `at_least` runs and `limit` mean epochs. A tie goes to the larger."""
    by_stop = sorted(range(len(runs)), key=lambda index: runs[index].stop)
    starts, stops = (np.array([runs[index][side] for index in by_stop]) for side in (0, 1))
    most = max(_growing(runs, limit), default=0)

    def ceiling(start: float) -> float:
        """Return a rate that no subset beginning at `start` can exceed."""
        spans = stops[starts >= start][at_least - 1 :] - start
        return float((np.minimum(np.arange(at_least, at_least + len(spans)), most) / spans).max(initial=0))

    if most < at_least:
        return None
    best, window = (Fraction(0), 0), [0]
    for bound, start in sorted(((ceiling(start), start) for start in set(starts.tolist())), reverse=True):
        floor = float(best[0]) * (1 - 1e-12)  # floats sift; fractions decide
        if bound < floor:
            break
        inside = [index for index in by_stop if runs[index].start >= start]
        for seen, size in enumerate(_growing([runs[index] for index in inside], limit), 1):
            span = runs[inside[seen - 1]].stop - start
            if size >= at_least and size / span >= floor and (rank := (size / Fraction(span), size)) > best:
                best, window = rank, inside[:seen]
    return sorted(sorted(window, key=lambda index: -runs[index].epochs)[: best[1]])
