"""Quality against epoch and against time."""

from typing import NamedTuple

from mlhpc.report import charts
from mlhpc.report.charts import Plot
from mlhpc.report.results.entries import ResultView, RunView
from mlhpc.report.results.groups import ChartGroup
from mlhpc.utils import text

_MOST_COLOURED = 5  # the later colours are too like those of pruned and failed runs


class _Curve(NamedTuple):
    member: RunView
    kind: str
    legend: str
    title: str


def _curves(group: ChartGroup) -> list[_Curve]:
    """Choose the lines: every run of a single result, or the typical run of each of several results."""
    if len(group.entries) > 1:
        middles = [(entry, _middle(entry)) for entry in group.entries]
        return [
            _Curve(member, group.colour(entry), group.legend(entry), group.label(entry))
            for entry, member in middles
            if member
        ]
    curves, members = [], group.entries[0].members
    for index, member in enumerate(members):
        if member.pruned:
            kind, legend = "pruned", "Pruned"
        elif member.epochs is None:
            kind, legend = "failed", "Not converged"
        elif 1 < len(members) <= _MOST_COLOURED and not group.entries[0].is_throughput:
            kind, legend = f"c{index}", member.name
        else:
            kind, legend = "c0", "Reached the target"
        if member.trace.points:
            curves.append(_Curve(member, kind, legend, member.name))
    return sorted(curves, key=lambda curve: curve.kind)


def _middle(entry: ResultView) -> RunView | None:
    measured = sorted((member for member in entry.typical if member.trace.points), key=lambda one: one.seconds or 0)
    return measured[(len(measured) - 1) // 2] if measured else None


def plots(group: ChartGroup) -> list[Plot]:
    curves, made = _curves(group), []
    if not curves:
        return []
    points = [point for curve in curves for point in curve.member.trace.points]
    qualities, targets = [point.quality for point in points], group.targets
    if group.band:
        spans = group.band.until(max(point.epoch or 0 for point in points))
        qualities += [edge for _, *edges in spans for edge in edges]
    y = charts.quality_axis(group.quality_name, qualities, targets)
    unit, seconds = charts.time_unit(max(point.seconds or 0 for point in points))
    word = group.entries[0].epoch_unit
    for title, along, column, scale in (
        (f"Quality against {word}", word.capitalize(), 0, 1),
        ("Quality against time", f"{unit.capitalize()} on the clock", 1, seconds),
    ):
        lines = [
            [(x / scale, point.quality) for point in curve.member.trace.points if (x := point[column]) is not None]
            for curve in curves
        ]
        if not any(lines):
            continue
        x_axis = charts.linear(along, [0, *(x for line in lines for x, _ in line)], whole=column == 0)
        plot = Plot(title, x_axis, y)
        for curve, line in sorted(zip(curves, lines, strict=True), key=lambda pair: pair[0].kind != "rest"):
            if line:
                plot.legend[curve.legend] = f"stroke {curve.kind}"
                plot.line(curve.kind, curve.title, line)
                if len(curves) <= charts.CROWD or len(line) == 1:
                    plot.dot(curve.kind, f"{curve.title}: {text.number(line[-1][1])}", *line[-1])
        for value in targets:
            plot.level(f"target {text.number(value)}", value)
        if column == 0:
            group.draw_band(plot)
        made.append(plot)
    return made
