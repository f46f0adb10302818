"""The geometry of an entry's small chart: quality against epoch, with the target."""

import math
from typing import NamedTuple

from mlhpc.submission.packaging.research import Member
from mlhpc.submission.scoring import summary

MOST_RUNS = 10
LEFT, RIGHT, TOP, BOTTOM = 50, 410, 10, 190


class Chart(NamedTuple):
    lines: list[list[tuple[float, float]]]
    x_ticks: list[tuple[float, float]]  # place, value
    y_ticks: list[tuple[float, float]]
    target: float


def _ticks(low: float, high: float, finest: float = 0) -> list[float]:
    """Round values that span the range."""
    rough = max((high - low or abs(high) or 1) / 5, finest)
    power = 10 ** math.floor(math.log10(rough))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough)
    first = math.floor(low / step)
    return [index * step for index in range(first, max(first + 1, math.ceil(high / step)) + 1)]


def chart(member: Member) -> Chart | None:
    outcome, runs = member.outcome, (member.result.counted or member.result.runs)[:MOST_RUNS]
    curves = (summary.curve(run, outcome.quality_key) for run in runs)
    drawable = ([point for point in curve if max(map(abs, point)) < 1e15] for curve in curves)
    lines = [line for line in drawable if line]
    if not lines or abs(outcome.target) >= 1e15:
        return None
    epochs, values = zip(*(point for line in lines for point in line), strict=True)
    low, high = min(outcome.target, *values), max(outcome.target, *values)
    across, up = _ticks(min(0, *epochs), max(epochs), finest=1), _ticks(low, high, 1e-9 * max(1, abs(high)))

    def x(epoch: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * (epoch - across[0]) / (across[-1] - across[0]), 1)

    def y(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (value - up[0]) / (up[-1] - up[0]), 1)

    placed = [[(x(epoch), y(value)) for epoch, value in line] for line in lines]
    return Chart(placed, [(x(at), at) for at in across], [(y(at), at) for at in up], y(outcome.target))
