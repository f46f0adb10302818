"""A result in words and figures: its score, the check's findings, its system and its settings."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime, timezone
from typing import Any, NamedTuple

from mlhpc.report.results.entries import ResultView
from mlhpc.report.results.groups import ChartGroup
from mlhpc.submission.findings import Finding, by_code
from mlhpc.submission.reading.folders import SINGLE
from mlhpc.submission.reading.run import NOT_CONVERGED
from mlhpc.submission.scoring.result import Throughput, TimeToSolution
from mlhpc.utils.text import ABSENT, byte_size, counted, duration, energy, number
from mlhpc.utils.values import Spread

_SHOWN_PER_CODE = 10
# Where and how a run kept its files is no part of an experiment.
_INCIDENTAL = (
    "format",
    "benchmark",
    "timeout.",
    "log_every",
    "profile.",
    "submission.",
    "tensorboard",
    "checkpoint.best",
)


class Tile(NamedTuple):
    name: str
    figure: str
    note: str = ""


class FindingGroup(NamedTuple):
    """The findings of one code."""

    first: Finding
    total: int
    shown: list[tuple[str, str]]  # place and message


class Differences(NamedTuple):
    keys: list[str]
    values: list[dict[str, str]]  # per result


def _minutes(minutes: float | None) -> str:
    return "none" if minutes is None else f"{number(minutes)} min"


def _run_tiles(entry: ResultView) -> Iterator[Tile]:
    (member,) = entry.members
    if entry.result.has_score:
        yield Tile("Time to the target", duration(member.seconds))
    else:
        yield Tile("Time on the clock", duration(member.seconds), member.run.state)
    reached = "target reached" if member.epochs is not None else "target not reached"
    yield Tile(entry.epoch_unit.capitalize(), number(member.epochs_run), reached)
    target = f"target: {entry.target}" if entry.target else ""
    yield Tile("Final quality", number(member.quality), target.replace("<=", "≤").replace(">=", "≥"))


def _throughput_tiles(entry: ResultView, figures: Throughput) -> Iterator[Tile]:
    pruned, each = f"{figures.pruned_logs} more pruned", f"{number(figures.S)} for each model"
    yield Tile("Time to train all", _minutes(entry.minutes), "first start to last stop")
    yield Tile("Models trained", number(figures.M_scored), pruned if figures.pruned_logs else "")
    yield Tile("Models per minute", number(figures.models_per_minute, 3))
    if figures.T:
        yield Tile(f"{entry.unit.capitalize()}s", number(figures.T), each if figures.S else "")
    if figures.proven_scale:
        instances = counted(figures.proven_instances, "instance")
        yield Tile("Proven scale", number(figures.proven_scale), f"{instances} at once")


def _tts_tiles(entry: ResultView, figures: TimeToSolution) -> Iterator[Tile]:
    others = {"raw": figures.tts_raw_minutes, "normalised": figures.tts_rcp_normalised_minutes}
    notes = [f"{name} {_minutes(value)}" for name, value in others.items() if value and value != entry.minutes]
    if entry.minutes is None and entry.median_minutes:
        notes = [f"the valid runs' median is {duration(60 * entry.median_minutes)}"]
    if entry.minutes and entry.minutes < 2:
        notes.insert(0, duration(60 * entry.minutes))
    if not entry.median_minutes and entry.missed_minutes:
        notes = [f"not converged after {duration(60 * entry.missed_minutes)}"]
    yield Tile("Time to solution", _minutes(entry.minutes), ", ".join(notes))
    yield Tile("Valid runs", f"{sum(run.valid for run in entry.result.runs):,} of {len(entry.result.runs):,}")
    yield Tile(f"{entry.epoch_unit.capitalize()} to the target", number(entry.epochs), "median")


def _seed_tiles(entry: ResultView) -> Iterator[Tile]:
    def tile(name: str, values: Iterable[float | None], form: Callable[..., str] = number, note: str = "") -> Tile:
        mean, deviation = Spread.of(values)
        spread = f"± {form(deviation, 2)} over the seeds" if deviation else ""
        return Tile(name, form(mean), ", ".join(filter(None, [note, spread])))

    converged = [member for member in entry.members if member.epochs is not None]
    if converged:
        yield tile("Time to the target", (member.seconds for member in converged), duration)
    else:
        yield tile("Time on the clock", (member.seconds for member in entry.members), duration, NOT_CONVERGED)
    yield Tile("Converged", f"{len(converged):,} of {len(entry.members):,}")
    yield tile(entry.epoch_unit.capitalize(), (member.epochs_run for member in converged or entry.members))
    yield tile("Final quality", (member.quality for member in entry.members))


def tiles(entry: ResultView) -> Iterator[Tile]:
    figures, (size, unit) = entry.result.figures, entry.size
    if isinstance(figures, Throughput):
        yield from _throughput_tiles(entry, figures)
        return
    if entry.result.folder.is_one_log:
        yield from _run_tiles(entry)
    elif entry.is_exploratory and not entry.result.has_score:
        yield from _seed_tiles(entry)
    else:
        yield from _tts_tiles(entry, figures)
    if size:
        yield Tile(f"{unit.capitalize()}s", number(size), f"batch {number(entry.batch)}" if entry.batch else "")


def usage(entry: ResultView) -> list[Tile]:
    """Return a tile for each figure of energy or memory that was measured."""
    result, used = entry.result, entry.result.usage
    scope = {SINGLE: "of the run", "throughput": "to train all"}.get(result.folder.metric or "", "to solution")
    known = [
        Tile(f"Energy {scope}", energy(result.mlperf_power_joules), "from power logs"),
        Tile(f"Estimated energy {scope}", energy(used.energy_joules), " + ".join(used.energy_sources)),
        Tile("Peak host memory", byte_size(used.peak_host_memory_bytes), "of the largest rank"),
        Tile("Peak device memory", byte_size(used.peak_device_memory_bytes), "of the largest rank"),
    ]
    return [tile for tile in known if tile.figure != ABSENT]


def state(entry: ResultView) -> tuple[str, str]:
    """Return the check's verdict, or how many runs of an experiment converged, and the tone of its badge."""
    if entry.is_exploratory:
        converged, runs = sum(member.epochs is not None for member in entry.members), len(entry.members)
        return f"{converged} of {runs} converged", "good" if converged == runs > 0 else "warn" if converged else "bad"
    if entry.result.passed:
        return "no errors", "good"
    return "errors" if entry.result.has_score else "no score", "bad"


def findings(entry: ResultView) -> list[FindingGroup]:
    """Group the findings, errors first. Paths are relative to the result's folder, since the page may be shared."""
    folder, groups = entry.result.folder, []
    # A sweep's point is not meant to have a score.
    kept = (found for found in entry.result.findings if not (entry.point and found.code == "too-few-runs"))
    for alike in by_code(kept):
        shown = []
        for found in alike[:_SHOWN_PER_CODE]:
            inside = found.file.is_relative_to(folder.path)
            name = os.path.relpath(found.file, folder.path if inside else folder.organisation or folder.path)
            shown.append(("" if name == "." else f"{name}:{found.line}" if found.line else name, found.message))
        groups.append(FindingGroup(alike[0], len(alike), shown))
    return groups


def shared_findings(entries: Sequence[ResultView]) -> list[tuple[Finding, list[tuple[ResultView, str]]]]:
    """Return, for each code, one such finding and the results that have it, each with its first message."""
    codes: dict[tuple[str, str], tuple[Finding, list[tuple[ResultView, str]]]] = {}
    for entry in entries:
        for first, _, _ in findings(entry):
            codes.setdefault((first.severity, first.code), (first, []))[1].append((entry, first.message))
    return [codes[key] for key in sorted(codes)]


def byline(entry: ResultView) -> str:
    division = entry.result.division
    parts = [entry.name, division and f"{division} division", f"rules {entry.result.folder.rule_set}"]
    if not entry.result.folder.organisation:
        parts[1:1] = [entry.organisation, entry.system]
    if starts := [member.trace.span[0] for member in entry.members if member.trace.span]:
        with contextlib.suppress(ValueError, OverflowError, OSError):
            day = datetime.fromtimestamp(min(starts) / 1000, timezone.utc)
            parts.append(f"{day.day} {day:%B %Y}".replace(" ", "\N{NO-BREAK SPACE}"))
    return " \N{MIDDLE DOT} ".join(filter(None, parts))


def system(entry: ResultView) -> dict[str, Any]:
    torch = entry.recorded("versions", "torch")
    facts = {
        "Organisation": entry.organisation,
        "System": entry.system,
        "Nodes": entry.described("number_of_nodes") or entry.usual("number_of_nodes"),
        "Processor": entry.processor,
        "Accelerator": entry.accelerator,
        "Accelerators per node": entry.accelerator
        and (entry.described("accelerators_per_node") or entry.usual("accelerators_per_node")),
        "Network": entry.described("host_networking"),
        "Framework": entry.described("framework") or (torch and f"PyTorch {torch}"),
        "Precision": entry.recorded("hardware", "precision"),
        "mlhpc": entry.recorded("versions", "mlhpc"),
    }
    return {name: value for name, value in facts.items() if value}


def logged_settings(entry: ResultView) -> dict[str, str]:
    return dict(sorted(entry.typical[0].run.settings.items())) if entry.members else {}


def differences(group: ChartGroup) -> Differences:
    """Find the settings that differ, by our own keys if every result has its config.yaml, and else by the logs'."""
    entries: Sequence[ResultView] = group.entries
    own, seeded = all(entry.config for entry in entries), all(entry.result.folder.is_one_log for entry in entries)
    values = []
    for entry in entries:
        size, unit = entry.size
        settings = {key: value for key, value in entry.config.items() if not key.startswith(_INCIDENTAL)}
        row = {
            "benchmark": entry.result.benchmark,
            "size of a run": size and counted(size, unit),
            "hardware": entry.accelerator or entry.processor,
            "division": entry.result.division,
            "rules": entry.result.folder.rule_set,
            **(settings if own else logged_settings(entry)),
            "seed": entry.members[0].run.seed if seeded else None,
            "torch": entry.recorded("versions", "torch") if own else None,
        }
        values.append({key: str(value) for key, value in row.items() if value is not None})
    keys = dict.fromkeys(key for row in values for key in row)
    return Differences([key for key in keys if len({row.get(key) for row in values}) > 1], values)
