"""A sweep over settings: its points in the order of merit, each with its result."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlhpc.core.config import overrides
from mlhpc.launch.modes import ranking
from mlhpc.report.results.entries import ResultView
from mlhpc.report.results.naming import short_names
from mlhpc.rules import title_of


@dataclass
class Grid:
    folder: Path
    benchmark: str
    quality: str
    varied: dict[str, str]  # of the varied settings, with their short forms
    points: list[tuple[dict[str, Any], ResultView | None]]

    @property
    def entries(self) -> list[ResultView]:
        return [entry for _, entry in self.points if entry]


def read(folder: Path, entries: Sequence[ResultView]) -> Grid:
    """Read a sweep's ranking, and name each of its entries by its settings."""
    index = ranking.read_index(folder)
    varied = list(dict.fromkeys(key for point in index["points"] for key in point["settings"]))
    keys = dict(zip(varied, short_names([(None, key.split("."), 1) for key in varied], "."), strict=True))
    found = {entry.result.folder.path: entry for entry in entries}
    points = [(row, found.get(folder / row["folder"])) for row in ranking.rows(folder, index)]
    for row, entry in points:
        row["settings"] = {key: overrides.shown(value) for key, value in row["settings"].items()}
        if entry:
            entry.point = " ".join(f"{keys[key]}={value}" for key, value in row["settings"].items()) or row["folder"]
    return Grid(folder, title_of(str(index["benchmark"])), str(index["quality"].get("name", "quality")), keys, points)
