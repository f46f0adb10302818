"""Which results may be ranked together, and their ranks."""

import bisect
import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mlhpc.report import charts
from mlhpc.report.charts import Plot
from mlhpc.report.leaderboard.entries import BoardEntry
from mlhpc.rules import epoch_unit
from mlhpc.submission.findings import errors_in
from mlhpc.submission.packaging.research import NamedResult
from mlhpc.submission.reading.folders import SINGLE
from mlhpc.submission.scoring import lineage
from mlhpc.submission.scoring.summary import FEW, ResultSummary
from mlhpc.utils.text import number

_MOST_CURVES = 10
MEASURES = {"tts": "Time to solution", "throughput": "Throughput", FEW: "Mean of a few runs", SINGLE: "Single runs"}


class Conditions(NamedTuple):
    """Results share a board if all of these agree."""

    benchmark: str
    data: str
    data_name: str | None  # of a set that its label does not identify
    kind: str
    measure: str
    rules: str
    metric: str
    higher_is_better: bool
    target: float
    given_weights: bool
    unofficial: bool  # in the closed or the open division; research is free to depart from the rules


@dataclass
class BoardRow:
    entry: BoardEntry
    member: NamedResult
    by_quality: int | None = None
    by_time: int | None = None

    @property
    def outcome(self) -> ResultSummary:
        return self.member.outcome

    @functools.cached_property
    def chart(self) -> Plot | None:
        """Plot the quality of its first runs by epoch."""
        result, outcome, unit = self.member.result, self.outcome, epoch_unit(self.outcome.benchmark)
        runs = [run for run in result.counted or result.runs if run.curve]
        if not runs:
            return None
        title = f"Quality against {unit}"
        if len(runs) > _MOST_CURVES:
            title, runs = f"{title}, for {_MOST_CURVES} of {len(runs):,} runs", runs[:_MOST_CURVES]
        epochs, values = zip(*(point for run in runs for point in run.curve), strict=True)
        x = charts.linear(unit.capitalize(), [0, *epochs], whole=True)
        plot = Plot(title, x, charts.quality_axis(f"Validation {outcome.metric}", values, [outcome.target]))
        plot.level(f"target {number(outcome.target)}", outcome.target)
        for run in runs:
            plot.line("c0", run.name, run.curve)
            plot.dot("c0", f"{run.name}: {number(run.quality)}", *run.curve[-1])
        return plot

    @property
    def errors(self) -> list[str]:
        """Return the codes of its errors, except those that its board or its missing time already shows."""
        codes = {found.code for found in errors_in(self.member.result.findings)}
        return sorted(codes - {"not-converged", "resumed", "too-few-runs" if self.outcome.measure == FEW else ""})

    @property
    def exceeded(self) -> list[str]:
        """Name the declared budgets that the measured figures exceed."""
        if self.entry.metadata is None:
            return []
        budget, outcome = self.entry.metadata.budget, self.outcome
        peak = max(outcome.peak_host_memory_bytes or 0, outcome.peak_device_memory_bytes or 0)
        pairs = {
            "power": (outcome.power_watts, budget.power_watts),
            "energy": (outcome.energy_joules, budget.energy_joules),
            "memory": (peak / 1e9, budget.memory_gb),
        }
        return [name for name, (used, limit) in pairs.items() if used and limit and used > limit]


@dataclass
class Board:
    conditions: Conditions
    ranked_by: str  # quality or time
    rows: list[BoardRow]

    @property
    def anchor(self) -> str:
        return f"board-{lineage.digest(tuple(self.conditions))}"

    def rank(self, row: BoardRow) -> int | None:
        return row.by_quality if self.ranked_by == "quality" else row.by_time


def _conditions(entry: BoardEntry, outcome: ResultSummary) -> Conditions:
    name = outcome.data_origin and f"set {outcome.data_origin}"
    if entry.metadata and outcome.data.startswith(lineage.OTHER_DATA):  # each author keeps a copy in another place
        name = " ".join((entry.metadata.dataset or "").lower().split())
    return Conditions(
        outcome.benchmark,
        outcome.data,
        name,
        entry.kind_name,
        outcome.measure,
        outcome.rules,
        outcome.metric,
        outcome.higher_is_better,
        outcome.target,
        outcome.given_weights,
        bool(outcome.unofficial_because) and not entry.metadata,
    )


def ranks(costs: Sequence[float | None]) -> list[int | None]:
    """Rank by rising cost. Equal costs share a rank, as in 1, 2, 2, 4, and an unknown cost has none."""
    known = sorted(cost for cost in costs if cost is not None)
    return [None if cost is None else bisect.bisect_left(known, cost) + 1 for cost in costs]


def _costs(outcome: ResultSummary) -> tuple[float | None, float | None]:
    """Return the costs that rank a result by quality and by time."""
    quality = outcome.quality and (-outcome.quality if outcome.higher_is_better else outcome.quality)
    rate = outcome.models_per_minute and -outcome.models_per_minute
    return quality, rate if outcome.measure == "throughput" else outcome.seconds


def _board(conditions: Conditions, rows: list[BoardRow]) -> Board:
    in_quality, in_time = zip(*(_costs(row.outcome) for row in rows), strict=True)
    for row, by_quality, by_time in zip(rows, ranks(in_quality), ranks(in_time), strict=True):
        row.by_quality, row.by_time = by_quality, by_time
    first = rows[0].entry
    board = Board(conditions, "quality" if first.metadata and first.kind != "system" else "time", rows)
    rows.sort(key=lambda row: (board.rank(row) or len(rows) + 1, row.by_quality or 0, row.entry.title))
    return board


def _order(board: Board) -> tuple[object, ...]:
    """Sort boards by benchmark and data, and then with the latest rules first."""
    of = board.conditions
    age = [-int(part) for part in of.rules.split(".")]
    data = (of.data != lineage.OFFICIAL_DATA, of.data, of.data_name or "")
    return of.benchmark, data, of.kind, list(MEASURES).index(of.measure), age, repr(of)


def boards(entries: Sequence[BoardEntry]) -> list[Board]:
    groups = defaultdict(list)
    for entry in entries:
        for member in entry.members:
            groups[_conditions(entry, member.outcome)].append(BoardRow(entry, member))
    return sorted((_board(conditions, rows) for conditions, rows in groups.items()), key=_order)
