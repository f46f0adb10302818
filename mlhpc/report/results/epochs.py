"""Epochs to converge beside the reference's runs, and the verdict in words."""

import functools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from mlhpc.report import charts
from mlhpc.report.charts import Mark, Row, Rows
from mlhpc.report.results.entries import ResultView
from mlhpc.report.results.groups import ChartGroup
from mlhpc.rules import OFFICIAL
from mlhpc.rules.pace import ON_TRACK
from mlhpc.submission.scoring import rcp
from mlhpc.submission.scoring.arithmetic import olympic_mean
from mlhpc.submission.scoring.rcp import Verdict
from mlhpc.utils.text import counted, number, percent


class Words(NamedTuple):
    tone: str
    headline: str
    detail: str


@functools.cache
def _reference_runs(benchmark: str, rule_set: str) -> dict[int, Sequence[float]]:
    """Return the epochs of each reference run, at the batch sizes that the test uses."""
    runs = rcp.reference_runs(benchmark, rule_set)
    used = (
        batch for batch in runs if (at := rcp.reference(benchmark, rule_set, batch)) is not None and at.match == "exact"
    )
    return {batch: runs[batch] for batch in used}


def _has_reference(entry: ResultView) -> bool:
    result = entry.result
    return entry.has_official_task and rcp.applies(result.benchmark, "closed", result.folder.rule_set)


def _nearest_runs(entry: ResultView) -> dict[int, Sequence[float]]:
    """Return the reference's runs at the entry's batch size, or at those on either side."""
    verdict = _verdict(entry)
    if verdict is None or (batch := verdict.batch_size) is None:
        return {}
    runs = _reference_runs(str(entry.result.benchmark), entry.result.folder.rule_set)
    below, above = [size for size in runs if size <= batch], [size for size in runs if size >= batch]
    return {size: runs[size] for size in below[-1:] + above[:1]}


def _verdict(entry: ResultView) -> Verdict | None:
    """Return the convergence test's verdict, or what it would be where the rules ask for none."""
    members = [member for member in entry.members if member.counted]
    if not _has_reference(entry) or not members:
        return None
    batches, epochs = [member.run.batch for member in members], [member.epochs for member in members]
    rule_set = entry.result.folder.rule_set
    return entry.result.rcp or rcp.judge(str(entry.result.benchmark), rule_set, batches, epochs)


def _own_range(entry: ResultView) -> str:
    members = [member for member in entry.members if not member.pruned]
    epochs = sorted(member.epochs for member in members if member.epochs is not None)
    if not epochs:
        return "No run reached the target." if len(members) != 1 else "The run did not reach the target."
    spread = " to ".join(dict.fromkeys(map(number, (epochs[0], epochs[-1]))))
    who = "The run" if len(members) == 1 else f"{len(epochs):,} of {len(members):,} runs"
    return f"{who} reached the target, after {spread} {entry.epoch_unit if spread != '1' else 'epoch'}."


def _incomparable(entry: ResultView) -> Words:
    if entry.result.benchmark not in OFFICIAL:
        headline = "This benchmark has no reference runs."
    elif entry.data_deviations:
        headline = "Not comparable with the reference, which trains on the official data."
    elif not entry.has_official_task:
        headline = "Not comparable with the reference, which trains to the official target."
    else:
        headline = f"Rule set {entry.result.folder.rule_set} has no reference runs of this benchmark."
    return Words("", headline, _own_range(entry))


def words(entry: ResultView) -> Words:
    verdict, word = _verdict(entry), entry.epoch_unit
    if verdict is None:
        return Words("bad", "No verdict.", _own_range(entry)) if _has_reference(entry) else _incomparable(entry)
    binding = entry.result.rcp is not None
    tone = "bad" if binding else "warn"
    if verdict.mean_epochs is None or verdict.reference_mean is None or verdict.min_epochs is None:
        missed = verdict.mean_epochs is None and verdict.batch_size
        cause = "" if missed else f"{verdict.reason[0].upper()}{verdict.reason[1:]}. "
        return Words(tone, "Fails the convergence test." if binding else "No verdict.", cause + _own_range(entry))
    source = {
        "interpolated": " (interpolated between its two nearest batch sizes)",
        "below_smallest": " (at its smallest batch size, which is larger)",
    }.get(verdict.match or "", "")
    detail = (
        f"{number(verdict.mean_epochs)} {word}{' on average' if len(entry.members) > 1 else ''} at batch"
        f" {number(verdict.batch_size)}, where the reference takes {number(verdict.reference_mean)}{source};"
        f" the rules allow no fewer than {number(verdict.min_epochs)}."
    )
    slowest = verdict.reference_mean * max(max(runs) / olympic_mean(runs) for runs in _nearest_runs(entry).values())
    if not verdict.passed:
        headline = "Converges in fewer epochs than the reference"
        headline += ", so it fails the convergence test." if binding else "."
        detail += " That is more than chance explains: the model, data or settings are likely to differ from its own."
    elif round(verdict.mean_epochs, 3) > max(round(slowest, 3), 1.05 * verdict.reference_mean):
        more = percent(verdict.mean_epochs / verdict.reference_mean - 1)
        tone, headline = "warn", f"Needs {more} more {word} than the reference."
        detail += " The test allows that; it only costs time."
    else:
        tone, headline = "good", "Converges like the reference."
    if not binding:
        needed = OFFICIAL[str(entry.result.benchmark)].runs
        few = sum(member.counted for member in entry.members) < needed
        detail += " This is only a guide: the test " + (
            f"takes {needed} runs." if few else "applies only to scored results in the closed division."
        )
    elif verdict.passed and (verdict.factor or 1) > 1 and not entry.is_throughput:
        detail += f" The rules count this lead as luck, so the time is multiplied by {number(verdict.factor)}."
    return Words(tone, headline, detail)


def pace(entry: ResultView) -> Words | None:
    """Say how the runs that have not met the target compare with the published ones so far."""
    runs = [member.run for member in entry.members if member.epochs is None and member.run.pace]
    if not runs or runs[0].band is None:
        return None
    counts, band = Counter(str(run.pace) for run in runs), runs[0].band
    told = ", ".join(f"{count} {word}" for word, count in counts.most_common())
    if len(entry.members) == 1:
        told = f"{runs[0].pace} after {counted(runs[0].epochs_run, entry.epoch_unit.removesuffix('s'))}"
    detail = f"The best quality so far is set against a band of {band.runs:,} published runs at batch {band.batch:,}."
    return Words("good" if counts.keys() == {ON_TRACK} else "warn", f"Pace: {told}.", detail)


def headlines(group: ChartGroup) -> dict[tuple[str, str], list[tuple[str, str]]]:
    """Map each tone and headline to the results that got it, with their details."""
    said: dict[tuple[str, str], list[tuple[str, str]]] = {}
    for entry in group.entries:
        tone, headline, detail = words(entry)
        said.setdefault((tone, headline), []).append((group.label(entry), detail))
    return said


def _scatter(chart: Rows, row: Row, kind: str, epochs: Sequence[float], word: str) -> None:
    """Draw a dot for each count of epochs, whose area shows how many runs took that many."""
    counts = Counter(epochs)
    most = max(counts.values(), default=1)
    for value, runs in sorted(counts.items()):
        title = f"{counted(runs, 'run')}: {number(value)} {word}"
        radius = max(2.5, min(5 * most**0.5, 12) * (runs / most) ** 0.5)
        row.dots.append(Mark(kind, title, chart.x.place(value), width=round(radius, 1)))


def chart(group: ChartGroup) -> Rows | None:
    word, alone = group.entries[0].epoch_unit, len(group.entries) == 1
    own = [[m.epochs for m in entry.members if not m.pruned and m.epochs is not None] for entry in group.entries]
    verdicts = [_verdict(entry) for entry in group.entries]
    references = sorted({(size, tuple(runs)) for one in group.entries for size, runs in _nearest_runs(one).items()})
    values = [value for runs in (*own, *(runs for _, runs in references)) for value in runs]
    values += [verdict.min_epochs for verdict in verdicts if verdict and verdict.min_epochs]
    if not any(own) or len(values) < 2:
        return None
    axis = charts.linear(f"{word.capitalize()} to reach the target", values, whole=True, margin=0.06)
    made = Rows(f"{word.capitalize()} to converge", axis, "strips", {"Runs (a larger dot is more runs)": "dot c0"})
    for entry, epochs, verdict in zip(group.entries, own, verdicts, strict=True):
        label = group.label(entry) if not alone else "These runs" if len(entry.members) > 1 else "This run"
        tried = len(entry.result.runs)
        some = f"{len(epochs):,} of " if len(epochs) < tried else ""
        row = made.row(label, f"batch {number(entry.batch)}, {some}{counted(tried, 'run')}")
        _scatter(made, row, group.colour(entry), epochs, word)
        if verdict and verdict.min_epochs and verdict.mean_epochs:
            row.bars.append(
                made.bar("barred", f"fewer than {number(verdict.min_epochs)}", axis.low, verdict.min_epochs)
            )
            row.rules.append(Mark("mean", f"mean {number(verdict.mean_epochs)}", axis.place(verdict.mean_epochs)))
            made.legend |= {"Mean without the two extremes": "rule mean", "A mean here fails the test": "barred"}
    for size, runs in references:
        row = made.row("Reference", f"batch {number(size)}, {counted(len(runs), 'run')}")
        _scatter(made, row, "reference", runs, word)
        row.rules.append(Mark("mean", f"mean {number(mean := olympic_mean(runs))}", axis.place(mean)))
    return made
