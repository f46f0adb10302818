"""A result in words and figures: its score, the check's findings, its system and its settings."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from datetime import datetime, timezone
from typing import Any, NamedTuple

from mlhpc.report.results.entries import Entry
from mlhpc.report.results.groups import Group
from mlhpc.submission.findings import Finding, by_code
from mlhpc.submission.scoring.result import Throughput
from mlhpc.utils.text import byte_size, counted, duration, energy, number

_SHOWN_PER_CODE = 10
# Where and how a run kept its files is no part of an experiment.
_INCIDENTAL = ("format", "benchmark", "timeout.", "log_every", "profile.", "submission.")


class Tile(NamedTuple):
    name: str
    figure: str
    note: str = ""


class Findings(NamedTuple):
    """Those of one code."""

    first: Finding
    total: int
    shown: list[tuple[str, str]]  # place and message


class Differences(NamedTuple):
    keys: list[str]
    values: list[dict[str, str]]  # per result


def _minutes(minutes: float | None) -> str:
    return "none" if minutes is None else f"{number(minutes)} min"


def tiles(entry: Entry) -> Iterator[Tile]:
    result, figures, word = entry.result, entry.result.figures, entry.epoch_word
    if result.folder.is_one_log:
        (member,) = entry.members
        reached = member.epochs is not None
        yield Tile(
            "Time to the target" if result.has_score else "Time on the clock",
            duration(member.seconds),
            "" if result.has_score else "not a valid time",
        )
        yield Tile(word.capitalize(), number(member.epochs_run), "target reached" if reached else "target not reached")
        yield Tile(
            "Final quality",
            number(member.quality),
            f"target: {entry.target}".replace("<=", "\N{LESS-THAN OR EQUAL TO}").replace(
                ">=", "\N{GREATER-THAN OR EQUAL TO}"
            )
            if entry.target
            else "",
        )
    elif isinstance(figures, Throughput):
        yield Tile("Time to train all", _minutes(entry.minutes), "first start to last stop")
        yield Tile(
            "Models trained", number(figures.M_scored), f"{figures.pruned_logs} more pruned" * bool(figures.pruned_logs)
        )
        yield Tile("Models per minute", number(figures.models_per_minute, 3))
        if figures.T:
            yield Tile(
                f"{entry.unit.capitalize()}s",
                number(figures.T),
                f"{number(figures.S)} for each model" * bool(figures.S),
            )
        if figures.proven_scale:
            yield Tile(
                "Proven scale", number(figures.proven_scale), f"{counted(figures.proven_instances, 'instance')} at once"
            )
        return
    else:
        others = {"raw": figures.tts_raw_minutes, "normalised": figures.tts_rcp_normalised_minutes}
        notes = [f"{name} {_minutes(value)}" for name, value in others.items() if value and value != entry.minutes]
        if entry.minutes is None and entry.median_minutes:
            notes = [f"the valid runs' median is {duration(60 * entry.median_minutes)}"]
        in_seconds = duration(60 * entry.minutes) if entry.minutes and entry.minutes < 2 else ""
        yield Tile("Time to solution", _minutes(entry.minutes), ", ".join(filter(None, [in_seconds, *notes])))
        yield Tile("Valid runs", f"{sum(run.valid for run in result.runs):,} of {len(result.runs):,}")
        yield Tile(f"{word.capitalize()} to the target", number(entry.epochs), "median")
    size, unit = entry.size
    if size:
        yield Tile(f"{unit.capitalize()}s", number(size), f"batch {number(entry.batch)}" * bool(entry.batch))


def usage(entry: Entry) -> list[Tile]:
    """Empty where nothing was measured."""
    result, used = entry.result, entry.result.usage
    scope = "of the run" if result.folder.is_one_log else "to train all" if entry.is_throughput else "to solution"
    known = [
        (result.mlperf_power_joules, Tile(f"Energy {scope}", energy(result.mlperf_power_joules), "from power logs")),
        (
            used.energy_joules,
            Tile(f"Estimated energy {scope}", energy(used.energy_joules), " + ".join(used.energy_sources)),
        ),
        (
            used.peak_host_memory_bytes,
            Tile("Peak host memory", byte_size(used.peak_host_memory_bytes), "of the largest rank"),
        ),
        (
            used.peak_device_memory_bytes,
            Tile("Peak device memory", byte_size(used.peak_device_memory_bytes), "of the largest rank"),
        ),
    ]
    return [tile for value, tile in known if value]


def state(entry: Entry) -> tuple[str, str]:
    """The check's verdict, and its tone."""
    if entry.point:
        converged, runs = sum(member.epochs is not None for member in entry.members), len(entry.members)
        return f"{converged} of {runs} converged", "good" if converged == runs > 0 else "warn" if converged else "bad"
    if entry.result.passed:
        return "no errors", "good"
    return "errors" if entry.result.has_score else "no score", "bad"


def findings(entry: Entry) -> list[Findings]:
    """Errors first. Files are named from the result's folder or tree, since the page may travel."""
    folder, groups = entry.result.folder, []
    # A sweep's point is not meant to have a score.
    kept = (found for found in entry.result.findings if not (entry.point and found.code == "too-few-runs"))
    for alike in by_code(kept):
        shown = []
        for found in alike[:_SHOWN_PER_CODE]:
            inside = found.file.is_relative_to(folder.path)
            name = os.path.relpath(found.file, folder.path if inside else folder.organisation or folder.path)
            shown.append(("" if name == "." else f"{name}:{found.line}" if found.line else name, found.message))
        groups.append(Findings(alike[0], len(alike), shown))
    return groups


def shared_findings(entries: Sequence[Entry]) -> list[tuple[Finding, list[tuple[Entry, str]]]]:
    """Per code: one such finding, and the results that have it, each with its first message."""
    codes: dict[tuple[str, str], tuple[Finding, list[tuple[Entry, str]]]] = {}
    for entry in entries:
        for first, _, _ in findings(entry):
            codes.setdefault((first.severity, first.code), (first, []))[1].append((entry, first.message))
    return [codes[key] for key in sorted(codes)]


def byline(entry: Entry) -> str:
    division = entry.result.division
    parts = [entry.name, division and f"{division} division", f"rules {entry.result.folder.rule_set}"]
    if not entry.result.folder.organisation:
        parts[1:1] = [entry.organisation, entry.system]
    if starts := [member.trace.span[0] for member in entry.members if member.trace.span]:
        with contextlib.suppress(ValueError, OverflowError, OSError):
            day = datetime.fromtimestamp(min(starts) / 1000, timezone.utc)
            parts.append(f"{day.day} {day:%B %Y}".replace(" ", "\N{NO-BREAK SPACE}"))
    return " \N{MIDDLE DOT} ".join(filter(None, parts))


def system(entry: Entry) -> dict[str, Any]:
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


def logged_settings(entry: Entry) -> dict[str, str]:
    return dict(sorted(entry.typical[0].run.settings.items())) if entry.members else {}


def differences(group: Group) -> Differences:
    """By our own keys where every result has its config.yaml, and otherwise by the logs' keys."""
    entries: Sequence[Entry] = group.entries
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
