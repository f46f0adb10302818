"""Short names that tell things apart."""

import os
from collections import Counter
from collections.abc import Hashable, Sequence
from pathlib import Path

from mlhpc.report.results.entries import ResultView
from mlhpc.submission.reading.folders import RUN_LOG

Place = tuple[Hashable, Sequence[str], int]  # a thing's kind, its path, and how much of that to show at least


def short_names(places: Sequence[Place], separator: str = "/") -> list[str]:
    """Shorten each path to the end that tells it from the others of its kind."""
    depths = [depth for _, _, depth in places]
    while True:
        names = [(kind, separator.join(path[-depth:])) for (kind, path, _), depth in zip(places, depths, strict=True)]
        uses = Counter(names)
        alike = [index for index, name in enumerate(names) if uses[name] > 1 and depths[index] < len(places[index][1])]
        if not alike:
            return [name for _, name in names]
        for index in alike:
            depths[index] += 1


def parts_of(folder: Path) -> tuple[str, ...]:
    return Path(os.path.abspath(folder)).parts[1:] or ("/",)


def place_of(entry: ResultView) -> Place:
    folder, parts = entry.result.folder, parts_of(entry.result.folder.path)
    if folder.organisation:
        kind = (entry.result.benchmark, entry.is_throughput)
        return kind, (*parts_of(folder.organisation), folder.location.parents[1].name), 2
    if entry.point:
        return None, (*parts[:-1], entry.point), 1
    if folder.is_one_log and folder.logs[0] != RUN_LOG:
        return None, (*parts, folder.logs[0]), 1
    return None, parts, 2 if parts[-1].isdigit() else 1
