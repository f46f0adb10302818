"""Strong scaling: the time of one task on one kind of machine, at several sizes."""

import re
from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

from mlhpc.launch.supervisor.campaign import SWEEP_FILE
from mlhpc.report import charts
from mlhpc.report.charts import Plot
from mlhpc.report.results.entries import ResultView, median
from mlhpc.report.results.groups import ChartGroup
from mlhpc.submission.reading.run import NOT_CONVERGED
from mlhpc.utils.text import counted, duration


class ScalingPoint(NamedTuple):
    entry: ResultView
    units: float
    seconds: float
    basis: str
    speed_up: float = 1
    efficiency: float = 1


class Series(NamedTuple):
    name: str
    unit: str
    sizes: list[ScalingPoint]
    plots: list[Plot]


def _family(entry: ResultView) -> tuple[str, Hashable]:
    """Return a name and a key that results share if they differ only in size."""
    folder = entry.result.folder
    # Runs that did not converge can be compared only if they did the same work.
    work = None if entry.median_minutes else median(member.epochs_run for member in entry.members)
    rules = (entry.target, entry.result.division, folder.rule_set)
    task = (entry.benchmark, entry.size[1], entry.data_deviations, rules, work)
    if (folder.location.parent / SWEEP_FILE).is_file():
        return folder.location.parent.name, (task, folder.location.parent)
    hparams = frozenset(item for item in entry.config.items() if item[0].startswith(("hparams.", "precision")))
    # Each size of a machine is a system of its own in a submission, named like dgxa100_n16 and dgxa100_n128.
    system = re.sub(r"[0-9]+", "", folder.location.parents[1].name if folder.organisation else entry.system or "")
    machine = str(entry.accelerator or entry.processor or entry.system or "one machine")
    return ", ".join(filter(None, [entry.organisation, machine])), (task, hparams, system)


def _size(entry: ResultView) -> ScalingPoint | None:
    units, raw = entry.size[0], getattr(entry.result.figures, "tts_raw_minutes", None)
    minutes = raw or entry.median_minutes or entry.missed_minutes
    if entry.is_throughput or entry.point or not units or not minutes:
        return None
    valid = sum(run.valid for run in entry.result.runs)
    basis = {0: NOT_CONVERGED, 1: "one run"}.get(valid, f"median of {valid}")
    return ScalingPoint(entry, units, 60 * minutes, "raw score" if raw else basis)


def _plots(sizes: list[ScalingPoint], unit: str) -> list[Plot]:
    base, largest = sizes[0], sizes[-1].units
    x = charts.logarithmic(f"{unit.capitalize()}s", (base.units, largest), [size.units for size in sizes])
    name, scale = charts.time_unit(max(size.seconds for size in sizes))
    times = [(size.units, size.seconds / scale) for size in sizes]
    ideal = [times[0], (largest, times[0][1] * base.units / largest)]
    time_axis = charts.logarithmic(f"{name.capitalize()}, logarithmic", (y for _, y in times + ideal))
    time = Plot("Time, not converged" if base.basis == NOT_CONVERGED else "Time to the target", x, time_axis)
    shares = [(size.units, 100 * size.efficiency) for size in sizes]
    share_axis = charts.linear("Per cent of ideal", [0, *(y for _, y in shares)], margin=0.08)
    efficiency = Plot("Scaling efficiency", x, share_axis)
    for plot, points, best in ((time, times, ideal), (efficiency, shares, [(base.units, 100), (largest, 100)])):
        plot.legend = {"Measured": "stroke c0", "Ideal": "stroke ideal"}
        plot.line("ideal", "ideal", best)
        plot.line("c0", "measured", points)
        for size, point in zip(sizes, points, strict=True):
            plot.dot("c0", f"{counted(size.units, unit)}: {duration(size.seconds)}", *point)
    return [time, efficiency]


def series(group: ChartGroup) -> list[Series]:
    families: dict[tuple[str, Hashable], list[ScalingPoint]] = defaultdict(list)
    for size in filter(None, map(_size, group.entries)):
        families[_family(size.entry)].append(size)
    made = []
    for (name, _), sizes in families.items():
        if len({size.units for size in sizes}) > 1:
            sizes.sort(key=lambda size: (size.units, size.seconds))
            base, unit = sizes[0], sizes[0].entry.size[1]
            for index, size in enumerate(sizes):
                speed_up = base.seconds / size.seconds
                sizes[index] = size._replace(speed_up=speed_up, efficiency=speed_up * base.units / size.units)
            made.append(Series(name, unit, sizes, _plots(sizes, unit)))
    return made
