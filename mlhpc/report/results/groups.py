"""Results that share charts: one alone, or several with one measure of quality."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from mlhpc.report.charts import COLOURS, Plot
from mlhpc.report.results.entries import ResultView
from mlhpc.rules.pace import Band


class Labelled(Protocol):
    @property
    def label(self) -> str: ...


def badge(things: Iterable[Labelled]) -> str:
    labels = {thing.label for thing in things} or {""}
    return labels.pop() if len(labels) == 1 else "partly unofficial" if "" in labels else "unofficial"


def _identity(entry: ResultView) -> str:
    """Return what a colour stands for. Runs that differ only in their seed share one."""
    return entry.variant or entry.anchor


@dataclass
class ChartGroup:
    entries: Sequence[ResultView]

    @cached_property
    def _colours(self) -> dict[str, str]:
        """Assign the colours. If there are too few, they go to the best points of a sweep or the quickest results."""
        quickest = sorted(self.entries, key=lambda one: 0 if one.point else one.median_minutes or math.inf)
        chosen = list(dict.fromkeys(map(_identity, quickest)))[:COLOURS]
        in_order = [name for name in dict.fromkeys(map(_identity, self.entries)) if name in chosen]
        return {name: f"c{index}" for index, name in enumerate(in_order)}

    @cached_property
    def _labels_differ(self) -> bool:
        return len({entry.label for entry in self.entries}) > 1

    @cached_property
    def _metrics_differ(self) -> bool:
        return len({entry.is_throughput for entry in self.entries}) > 1

    def colour(self, entry: ResultView) -> str:
        return self._colours.get(_identity(entry), "rest")

    def _noted(self, name: str, entry: ResultView) -> str:
        notes = ["throughput"] if entry.is_throughput and self._metrics_differ else []
        if entry.label and self._labels_differ:
            notes.append(entry.label)
        return f"{name} ({', '.join(notes)})" if notes else name

    def label(self, entry: ResultView) -> str:
        return self._noted(entry.name if entry.variant in ("", entry.name) else f"{entry.name}: {entry.variant}", entry)

    def legend(self, entry: ResultView) -> str:
        if _identity(entry) in self._colours:
            return self._noted(entry.variant or entry.name, entry)
        return f"{len(set(map(_identity, self.entries))) - COLOURS} more"

    @property
    def quality_name(self) -> str:
        return next((f"Validation {one.target.metric}" for one in self.entries if one.target), "Validation quality")

    @property
    def targets(self) -> list[float]:
        return sorted({entry.target.value for entry in self.entries if entry.target})

    @cached_property
    def band(self) -> Band | None:
        """Return the published runs' band, if one and the same applies to every run here."""
        bands = [member.run.band for entry in self.entries for member in entry.members if member.run.curve]
        return bands[0] if bands and all(band is bands[0] for band in bands) else None

    def draw_band(self, plot: Plot) -> None:
        if self.band and (spans := self.band.until(plot.x.high)):
            title = f"Band of published runs at batch {self.band.batch:,}"
            plot.area("band", title, spans)
            plot.legend[title] = "band"

    @property
    def title(self) -> str:
        return " and ".join(dict.fromkeys(entry.benchmark for entry in self.entries))

    @property
    def labels(self) -> list[str]:
        return [self._noted(entry.name, entry) for entry in self.entries]

    @property
    def is_comparison(self) -> bool:
        return len(self.entries) > 1

    @property
    def badge(self) -> str:
        return badge(self.entries)

    @property
    def tasks_differ(self) -> bool:
        return len({(entry.data_deviations, entry.target) for entry in self.entries if entry.members}) > 1


def by_benchmark(entries: Sequence[ResultView]) -> list[ChartGroup]:
    """Group results by benchmark. A plug-in that keeps a benchmark's target goes with that benchmark."""
    alike: dict[object, list[ResultView]] = {}
    for entry in entries:
        rules = entry.result.rules
        alike.setdefault(rules.target if rules else entry.result.benchmark, []).append(entry)
    return [ChartGroup(members) for members in alike.values()]
