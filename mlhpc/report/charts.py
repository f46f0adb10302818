"""Charts as geometry, which `charts.html.j2` draws.

Places are percentages of the drawing, so that a chart stretches to any screen while its type and lines keep their size.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from mlhpc.utils import text

COLOURS = 8  # charts.css defines c0 to c7
CROWD = 40  # lines, beyond which they are drawn faint
_MOST_POINTS = 200  # of a line
_HUGE = 1e100


class Mark(NamedTuple):
    kind: str  # its classes in charts.css
    title: str = ""
    x: float = 0
    y: float = 0
    width: float = 0
    path: str = ""


@dataclass(frozen=True)
class Axis:
    title: str
    low: float
    high: float
    values: Sequence[float]  # of the ticks
    logarithmic: bool = False

    def place(self, value: float) -> float:
        low, value, high = self.low, min(max(value, self.low), self.high), self.high
        if self.logarithmic:
            low, value, high = map(math.log, (low, value, high))
        return round(100 * (value - low) / (high - low), 2)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        thousands = self.high >= 50_000 and all(value % 1000 == 0 for value in self.values)
        return [
            (self.place(value), f"{text.number(value / 1000)}k" if thousands and value else text.number(value, 6))
            for value in self.values
        ]


def linear(title: str, values: Iterable[float], whole: bool = False, margin: float = 0.03) -> Axis:
    """Make an axis that holds the values, with round ticks. It goes below zero only if they do."""
    known = [min(max(value, -_HUGE), _HUGE) for value in values] or [0]
    low, high = min(known), max(known)
    spread = high - low
    pad = margin * spread if spread > max(1e-4 * abs(high), 1 / _HUGE) else (abs(high) / 10 or 1)
    pad = max(pad, 0.5) if whole else pad
    low, high = max(low - pad, 0) if low >= 0 else low - pad, high + pad
    power = 10.0 ** math.floor(math.log10((high - low) / 6))
    step = next(factor * power for factor in (1, 2, 5, 10, 20) if (high - low) / (factor * power) <= 6)
    step = max(step, 1) if whole else step
    return Axis(title, low, high, [step * index for index in range(math.ceil(low / step), math.floor(high / step) + 1)])


def logarithmic(title: str, values: Iterable[float], ticks: Sequence[float] = ()) -> Axis:
    """Make an axis for positive values, with the finest round ticks that leave room for their labels."""
    known = [min(max(value, 1 / _HUGE), _HUGE) for value in values]
    pad = max((max(known) / min(known)) ** 0.05, 1.05)
    low, high = min(known) / pad, max(known) * pad
    decades = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    for factors in ((1, 1.5, 2, 3, 4, 5, 7), (1, 2, 3, 5), (1, 2, 5), (1, 3), (1,)):
        if not ticks or len(ticks) > 7:
            ticks = [tick for decade in decades for factor in factors if low <= (tick := factor * 10.0**decade) <= high]
    if len(ticks) < 2:
        ticks = [tick for tick in linear(title, (low, high), margin=0).values if low <= tick <= high]
    return Axis(title, low, high, ticks[:: math.ceil(len(ticks) / 7) or 1], logarithmic=True)


def quality_axis(title: str, values: Sequence[float], targets: Sequence[float]) -> Axis:
    """Make an axis that is logarithmic for an error that falls by decades, and cuts off a run that diverges."""
    ordered = sorted([*values, *targets])
    if ordered[0] <= 0 or ordered[-1] < 5 * ordered[0] or min(targets, default=0) > ordered[len(ordered) // 2]:
        return linear(title, ordered, margin=0.08)
    top = min(ordered[-1], 100 * ordered[len(ordered) // 2])
    return logarithmic(f"{title}, logarithmic", (ordered[0], top, *targets))


def time_unit(seconds: float) -> tuple[str, float]:
    """Choose the unit for an axis that reaches so far, and return its name and its seconds."""
    return ("hours", 3600) if seconds > 18_000 else ("minutes", 60) if seconds > 180 else ("seconds", 1)


@dataclass
class Plot:
    """Lines and dots between two axes."""

    title: str
    x: Axis
    y: Axis
    legend: dict[str, str] = field(default_factory=dict)  # label: classes
    areas: list[Mark] = field(default_factory=list)
    lines: list[Mark] = field(default_factory=list)
    dots: list[Mark] = field(default_factory=list)
    levels: list[Mark] = field(default_factory=list)

    @property
    def kind(self) -> str:
        if len(self.lines) > CROWD:
            return "crowd"
        return "few" if len(self.lines) <= COLOURS else ""

    def _place(self, x: float, y: float) -> tuple[float, float]:
        return self.x.place(x), round(100 - self.y.place(y), 2)

    def _corners(self, points: Sequence[tuple[float, float]]) -> str:
        kept = [*points[: -1 : math.ceil(len(points) / _MOST_POINTS)], points[-1]]
        return " ".join(f"{10 * x:.0f},{10 * y:.0f}" for x, y in (self._place(*point) for point in kept))

    def line(self, kind: str, title: str, points: Sequence[tuple[float, float]]) -> None:
        self.lines.append(Mark(kind, title, path=f"M{self._corners(points)}"))

    def area(self, kind: str, title: str, spans: Sequence[tuple[float, float, float]]) -> None:
        """Shade between two edges. Each span is an x and the two values of y there."""
        one, other = [(x, y) for x, y, _ in spans], [(x, y) for x, _, y in reversed(spans)]
        self.areas.append(Mark(kind, title, path=f"{self._corners(one)} {self._corners(other)}"))

    def dot(self, kind: str, title: str, x: float, y: float) -> None:
        self.dots.append(Mark(kind, title, *self._place(x, y)))

    def level(self, title: str, y: float) -> None:
        self.levels.append(Mark("", title, *self._place(self.x.low, y)))


@dataclass
class Row:
    label: str
    note: str = ""
    bars: list[Mark] = field(default_factory=list)
    dots: list[Mark] = field(default_factory=list)  # `width` is the radius
    rules: list[Mark] = field(default_factory=list)


@dataclass
class Rows:
    """Labelled rows along one axis."""

    title: str
    x: Axis
    kind: str = ""
    legend: dict[str, str] = field(default_factory=dict)
    rows: list[Row] = field(default_factory=list)

    def row(self, label: str, note: str = "") -> Row:
        self.rows.append(Row(label, note))
        return self.rows[-1]

    def bar(self, kind: str, title: str, start: float, stop: float, y: float = 0) -> Mark:
        left = self.x.place(start)
        return Mark(kind, title, left, y, round(self.x.place(stop) - left, 2))
