"""A throughput result's instances on one clock, and which of them held the rest up."""

import statistics
from typing import NamedTuple

from mlhpc.report import charts
from mlhpc.report.charts import Mark, Rows
from mlhpc.report.results import traces
from mlhpc.report.results.entries import ResultView, RunView, median
from mlhpc.utils.text import counted, duration, number, percent

_MOST_LABELLED = 16
_NAMED = 3
_LEGEND = {
    "c0": "Scored",
    "staging": "Staging",
    "straggler": "Straggler",
    "pruned": "Pruned",
    "failed": "Invalid or unfinished",
}


class Timeline(NamedTuple):
    chart: Rows
    text: str
    stragglers: list[RunView]


def stragglers(entry: ResultView) -> list[RunView]:
    """Return the scored instances that ran beyond Tukey's fence and 5% over the median, slowest first.

    Their time of finishing would not do, since instances may queue.
    """
    scored = [member for member in entry.members if member.counted and member.seconds]
    if len(scored) < 4:
        return []
    low, middle, high = statistics.quantiles((member.seconds or 0 for member in scored), method="inclusive")
    fence = max(high + 1.5 * (high - low), 1.05 * middle)
    return sorted((member for member in scored if (member.seconds or 0) > fence), key=lambda one: -(one.seconds or 0))


def _cause(member: RunView, scored: list[RunView], word: str) -> str:
    """Say where an instance lost the most time: in more epochs, in slower ones, or in staging."""
    epochs, pace = median(one.epochs_run for one in scored), median(one.epoch_seconds for one in scored)
    staging = member.trace.seconds(traces.STAGING) - (median(one.trace.seconds(traces.STAGING) for one in scored) or 0)
    if not (epochs and pace and member.epochs_run and member.epoch_seconds):
        return duration(member.seconds)
    losses = [
        ((member.epochs_run - epochs) * pace, f"{number(member.epochs_run)} {word} against {number(epochs)}"),
        ((member.epoch_seconds - pace) * epochs, f"{word} took {percent(member.epoch_seconds / pace - 1)} longer"),
        (staging, f"staging took {duration(staging)} longer"),
    ]
    return max(losses)[1] + (f", on {member.hosts}" if member.hosts else "")


def _text(entry: ResultView, slow: list[RunView]) -> str:
    scored = [member for member in entry.members if member.counted and member.trace.span]
    if not scored:
        return "No instance is scored."
    starts = [member.trace.span[0] / 1000 for member in scored if member.trace.span]
    seconds = [member.seconds or 0 for member in scored]
    parts = [
        f"The {counted(len(scored), 'scored instance')} started within {duration(max(starts) - min(starts))}."
        f" The median one ran for {duration(statistics.median(seconds))}, and the slowest for {duration(max(seconds))}."
    ]
    if slow:
        named = "; ".join(f"{one.name} ({_cause(one, scored, entry.epoch_unit)})" for one in slow[:_NAMED])
        more = f"; and {len(slow) - _NAMED} more" if len(slow) > _NAMED else ""
        parts.append(f"{counted(len(slow), 'straggler')} ran unusually long: {named}{more}.")
    else:
        parts.append("None stands out as a straggler.")
    if pruned := len(entry.result.pruned):
        last = max(member.trace.span[1] for member in scored if member.trace.span)
        later = [run.span[1] - last for run in entry.result.pruned if run.valid]
        late = [delay / 1000 for delay in later if delay > 0]
        saving = f", of which {len(late)} ended up to {duration(max(late))} after the last scored one" if late else ""
        parts.append(f"{counted(pruned, 'more was', 'more were')} pruned{saving}.")
    return " ".join(parts)


def timeline(entry: ResultView) -> Timeline | None:
    timed = sorted(((one.trace.span, one) for one in entry.members if one.trace.span), key=lambda pair: pair[0][::-1])
    if not entry.is_throughput or not timed:
        return None
    scored = [span for span, member in timed if member.counted]
    zero = min(start for start, _ in scored or [span for span, _ in timed])
    ends = [(end - zero) / 1000 for span, _ in timed for end in span]
    unit, scale = charts.time_unit(max(ends) - min(ends))
    axis = charts.linear(
        f"{unit.capitalize()} since the first scored start", [end / scale for end in ends], margin=0.02
    )
    dense, slow = len(timed) > _MOST_LABELLED, stragglers(entry)
    made = Rows("Instances, in the order of finishing", axis, "dense" if dense else "")
    names, kinds = {member.run.name for member in slow}, set()
    for index, (span, member) in enumerate(timed):
        if index == 0 or not dense:
            row = made.row("" if dense else member.name, "" if dense else duration(member.seconds))
            if scored:
                last = (max(stop for _, stop in scored) - zero) / 1000
                row.rules.append(Mark("finish", f"all are trained: {duration(last)}", axis.place(last / scale)))
        late = "straggler" if member.run.name in names else "c0"
        kind = "failed" if not member.run.valid else "pruned" if member.pruned else late
        start, stop = ((end - zero) / 1000 / scale for end in span)
        y = round(100 * (index + 0.5) / len(timed), 2)
        title = f"{member.name}: {duration(member.seconds)}, {member.state[0]}"
        row.bars.append(made.bar(kind, title, start, stop, y))
        kinds.add(kind)
        staged = made.bar("staging", title, start, start + member.trace.seconds(traces.STAGING) / scale, y)
        if staged.width >= 0.3:
            row.bars.append(staged)
            kinds.add("staging")
        if dense and kind != "c0" and (kind != "straggler" or len(slow) <= _MOST_LABELLED):
            row.dots.append(Mark(kind, title, axis.place(stop), y, 3))
    if dense:  # thin bars overlap, so the rare ones go on top
        row.bars.sort(key=lambda bar: bar.kind in ("pruned", "failed"))
    made.legend = {label: kind for kind, label in _LEGEND.items() if kind in kinds}
    made.legend |= {"All scored models trained": "rule finish"} if scored else {}
    return Timeline(made, _text(entry, slow), slow)
