"""Results that share charts: one alone, or several with one measure of quality."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from mlhpc.report.charts import COLOURS
from mlhpc.report.results.entries import ResultView


class Labelled(Protocol):
    @property
    def label(self) -> str: ...


def badge(things: Iterable[Labelled]) -> str:
    labels = {thing.label for thing in things} or {""}
    return labels.pop() if len(labels) == 1 else "partly unofficial" if "" in labels else "unofficial"


@dataclass
class ChartGroup:
    entries: Sequence[ResultView]

    @cached_property
    def _colours(self) -> dict[str, str]:
        """Assign the colours. If there are too few, they go to the best points of a sweep or the quickest results."""
        quickest = sorted(self.entries, key=lambda one: 0 if one.point else one.median_minutes or math.inf)[:COLOURS]
        chosen = {entry.anchor for entry in quickest}
        anchors = [entry.anchor for entry in self.entries if entry.anchor in chosen]
        return {anchor: f"c{index}" for index, anchor in enumerate(anchors)}

    @cached_property
    def _labels_differ(self) -> bool:
        return len({entry.label for entry in self.entries}) > 1

    @cached_property
    def _metrics_differ(self) -> bool:
        return len({entry.is_throughput for entry in self.entries}) > 1

    def colour(self, entry: ResultView) -> str:
        return self._colours.get(entry.anchor, "rest")

    def label(self, entry: ResultView) -> str:
        notes = ["throughput"] if entry.is_throughput and self._metrics_differ else []
        if entry.label and self._labels_differ:
            notes.append(entry.label)
        return f"{entry.name} ({', '.join(notes)})" if notes else entry.name

    def legend(self, entry: ResultView) -> str:
        return self.label(entry) if entry.anchor in self._colours else f"{len(self.entries) - COLOURS} more"

    @property
    def title(self) -> str:
        return " and ".join(dict.fromkeys(entry.benchmark for entry in self.entries))

    @property
    def labels(self) -> list[str]:
        return [self.label(entry) for entry in self.entries]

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
