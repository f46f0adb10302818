"""Where the time went."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

from mlhpc.report import charts
from mlhpc.report.charts import Rows
from mlhpc.report.results import traces
from mlhpc.report.results.entries import ResultView, RunView
from mlhpc.report.results.groups import ChartGroup
from mlhpc.utils.text import duration, percent

_KINDS = {
    traces.START_UP: "start-up",
    traces.EARLY_STAGING: "early-staging",
    traces.WAITING: "waiting",
    traces.STAGING: "staging",
    traces.TRAINING: "training",
    traces.EVALUATION: "evaluation",
    traces.SAVING: "saving",
    traces.OTHER: "other",
}
_LEAST = 0.001  # of the time on the clock; a shorter phase is not shown
_MOST_BARS = 12  # of one result's runs; more get one bar, for their mean


class Share(NamedTuple):
    phase: str
    kind: str
    seconds: float
    of_clock: float | None  # None: before the clock starts


def _means(members: Sequence[RunView]) -> dict[str, float]:
    traced = [member.trace for member in members if member.trace.phases]
    return {phase: statistics.fmean(trace.seconds(phase) for trace in traced) for phase in _KINDS} if traced else {}


def shares(entry: ResultView) -> list[Share]:
    means = _means(entry.typical)
    clock = sum(means.get(phase, 0) for phase in traces.TIMED)
    return [
        Share(phase, _KINDS[phase], seconds, seconds / clock if clock and phase in traces.TIMED else None)
        for phase, seconds in means.items()
        if seconds > 0 and (seconds >= _LEAST * clock or phase in (traces.START_UP, traces.EVALUATION))
    ]


def data_wait(entry: ResultView) -> str:
    waits = [(wait, one.trace.seconds(traces.TRAINING)) for one in entry.typical if (wait := one.data_wait_seconds)]
    training = sum(seconds for _, seconds in waits)
    return f"{percent(sum(wait for wait, _ in waits) / training)} of training was waiting for data." if training else ""


def chart(group: ChartGroup) -> Rows | None:
    """Draw the phases as bars, lined up where the clock starts."""
    members = group.entries[0].members
    if len(group.entries) > 1:
        bars = [(group.label(entry), _means(entry.typical)) for entry in group.entries]
    elif len(members) > _MOST_BARS:
        bars = [(f"Mean of {len(group.entries[0].typical):,} runs", _means(group.entries[0].typical))]
    else:
        bars = [(member.name, _means([member])) for member in members]
    bars = [(label, means) for label, means in bars if means]
    if not bars:
        return None
    before, after = ([sum(means[p] for p in phases) for _, means in bars] for phases in (traces.UNTIMED, traces.TIMED))
    unit, scale = charts.time_unit(max(before) + max(after))
    ends = (-max(before) / scale, max(after) / scale)
    made = Rows("Where the time went", charts.linear(f"{unit.capitalize()}; the clock starts at 0", ends, margin=0.01))
    for (label, means), untimed, timed in zip(bars, before, after, strict=True):
        row, now = made.row(label, duration(timed)), -untimed
        for phase, seconds in means.items():
            if seconds > _LEAST * timed:
                title = f"{phase}: {duration(seconds)}"
                row.bars.append(made.bar(_KINDS[phase], title, now / scale, (now + seconds) / scale))
            now += seconds
    drawn = {bar.kind for row in made.rows for bar in row.bars}
    made.legend = {phase: kind for phase, kind in _KINDS.items() if kind in drawn}
    return made
