"""Results that share charts: one alone, or several with one measure of quality."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from mlhpc.report.charts import COLOURS
from mlhpc.report.results.entries import Entry


class Labelled(Protocol):
    @property
    def label(self) -> str: ...


def badge(things: Iterable[Labelled]) -> str:
    """The label for all of them together."""
    labels = {thing.label for thing in things} or {""}
    return labels.pop() if len(labels) == 1 else "partly unofficial" if "" in labels else "unofficial"


@dataclass
class Group:
    entries: Sequence[Entry]

    @cached_property
    def _colours(self) -> dict[str, str]:
        """Where there are too many results to tell apart by colour, the best of a sweep or the quickest get one."""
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

    def colour(self, entry: Entry) -> str:
        return self._colours.get(entry.anchor, "rest")

    def label(self, entry: Entry) -> str:
        notes = ["throughput" * (entry.is_throughput and self._metrics_differ), entry.label * self._labels_differ]
        return f"{entry.name} ({', '.join(filter(None, notes))})" if any(notes) else entry.name

    def legend(self, entry: Entry) -> str:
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
        """For each of its charts."""
        return badge(self.entries)

    @property
    def tasks_differ(self) -> bool:
        return len({(entry.data_deviations, entry.target) for entry in self.entries if entry.members}) > 1


def by_benchmark(entries: Sequence[Entry]) -> list[Group]:
    """A plug-in that keeps a benchmark's target, as a changed model does, goes with that benchmark."""
    alike: dict[object, list[Entry]] = {}
    for entry in entries:
        rules = entry.result.rules
        alike.setdefault(rules.target if rules else entry.result.benchmark, []).append(entry)
    return [Group(members) for members in alike.values()]
