"""Experiments: runs named by the settings that varied, with the mean and the spread over their seeds."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from mlhpc.report import charts
from mlhpc.report.charts import Plot
from mlhpc.report.results import summary
from mlhpc.report.results.entries import ResultView, RunView
from mlhpc.report.results.groups import ChartGroup
from mlhpc.report.results.naming import short_names
from mlhpc.utils.text import number
from mlhpc.utils.values import Spread

Curve = Sequence[tuple[float, float]]
_MOST_NAMED = 3  # settings in a name; with more, the folder's name is easier to read


@dataclass
class Variant:
    """The results that share all their settings but the seed."""

    entries: list[ResultView]

    @property
    def members(self) -> list[RunView]:
        return [member for entry in self.entries for member in entry.members]

    @property
    def converged(self) -> list[RunView]:
        return [member for member in self.members if member.epochs is not None]

    @property
    def failed(self) -> list[RunView]:
        return [member for member in self.members if member.record and member.record.result.get("status") == "failed"]

    def spread(self, figure: str) -> Spread:
        """Return the mean and the spread of a figure. Time and epochs are those to the target, if any run got there."""
        runs = self.members
        if figure in ("seconds", "epochs_run"):  # those of a run that failed say only when it did
            failed = set(map(id, self.failed))
            runs = self.converged or [member for member in runs if id(member) not in failed]
        return Spread.of(getattr(member, figure) for member in runs)


def name_variants(group: ChartGroup) -> None:
    """Name each exploratory result by the settings in which it differs from the others."""
    entries = [entry for entry in group.entries if entry.is_exploratory and entry.config and not entry.point]
    if len(entries) < 2:
        return
    keys, settings = summary.differences(ChartGroup(entries))
    keys = [key for key in keys if key != "seed"]
    short = short_names([(None, key.split("."), 1) for key in keys], ".")
    names: dict[tuple[str, ...], str] = {}
    for entry, own in zip(entries, settings, strict=True):
        pairs = tuple(f"{name}={own.get(key, 'none')}" for name, key in zip(short, keys, strict=True))
        name = entry.name if len(pairs) > _MOST_NAMED else " ".join(pairs) or "the same settings"
        entry.variant = names.setdefault(pairs, name)


def variants(entries: Sequence[ResultView]) -> list[Variant]:
    alike = defaultdict(list)
    for entry in entries:
        alike[entry.variant or entry.anchor].append(entry)
    return [Variant(members) for members in alike.values()]


def _by_epoch(curves: Sequence[Curve], holds_last: bool) -> list[tuple[float, list[float]]]:
    """Collect the seeds' values at each epoch. With `holds_last`, a run that has ended keeps its last value.

    The best seeds stop first, so the mean of the others alone would seem to get worse.
    """
    seen: dict[float, list[float]] = {epoch: [] for epoch in sorted({at for curve in curves for at, _ in curve})}
    for curve in filter(None, curves):
        ending = [(epoch, curve[-1][1]) for epoch in seen if holds_last and epoch > curve[-1][0]]
        for epoch, value in [*curve, *ending]:
            seen[epoch].append(value)
    return list(seen.items())


def _plot(group: ChartGroup, key: str, title: str) -> Plot | None:
    """Draw each variant's mean by epoch, over a shade from its lowest to its highest seed."""
    courses = []
    for variant in variants(group.entries):
        curves = [one.run.curve if key == "quality" else one.metric_curve(key) for one in variant.members]
        if course := _by_epoch(curves, holds_last=key != "lr"):
            courses.append((variant.entries[0], course))
    if not courses:
        return None
    x = charts.linear("Epochs", [0, *(course[-1][0] for _, course in courses)], whole=True)
    drawn = [value for _, course in courses for _, seeds in course for value in seeds]
    if key == "quality":
        y = charts.quality_axis(group.quality_name, drawn, group.targets)
    else:
        y = charts.quality_axis(title, [0, *drawn] if max(drawn) < 5 * min(drawn) else drawn, [])
    plot = Plot(f"{title} against epochs", x, y)
    for entry, course in sorted(courses, key=lambda pair: group.colour(pair[0]) != "rest"):
        colour, label = group.colour(entry), entry.variant or entry.name
        if any(len(seeds) > 1 for _, seeds in course):
            plot.area(colour, f"{label}: all seeds", [(epoch, min(seeds), max(seeds)) for epoch, seeds in course])
        means = [(epoch, Spread.of(seeds).mean or 0) for epoch, seeds in course]
        plot.line(colour, label, means)
        plot.dot(colour, f"{label}: {number(means[-1][1])}", *means[-1])
        if group.is_comparison:
            plot.legend[group.legend(entry)] = f"stroke {colour}"
    return plot


def quality_plot(group: ChartGroup) -> Plot | None:
    if plot := _plot(group, "quality", "Quality"):
        group.draw_band(plot)
        for target in group.targets:
            plot.level(f"target {number(target)}", target)
    return plot


def training_plots(group: ChartGroup) -> list[Plot]:
    """Plot the training loss and the learning rate, which only this suite's own runs record."""
    plots = (_plot(group, "train_loss", "Training loss"), _plot(group, "lr", "Learning rate"))
    return [plot for plot in plots if plot]
