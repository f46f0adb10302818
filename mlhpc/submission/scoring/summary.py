"""What a result achieved, and under which conditions: all that comparing it with another needs."""

import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from mlhpc.core.config import registry
from mlhpc.errors import InputError
from mlhpc.formats import reasons
from mlhpc.formats.reasons import Deviation
from mlhpc.formats.usage import Usage
from mlhpc.rules import OFFICIAL, Target
from mlhpc.submission.findings import errors_in
from mlhpc.submission.reading.folders import PLACES
from mlhpc.submission.reading.records import StoredRun, record_of
from mlhpc.submission.reading.run import Run
from mlhpc.submission.scoring import lineage
from mlhpc.submission.scoring.result import Result, Throughput
from mlhpc.utils.values import count

FEW = "few"  # a sweep's point, or another launch of fewer runs than a time to solution needs
POWER_LOGS = "MLPerf Power logs"
_LEAVE_QUALITY = {"not-converged", "resumed", "noncompliant"}  # the faults that cast no doubt on it


@dataclass
class RunSummary:
    log: str
    valid: bool  # it has a time to the target
    seed: int | None = None
    quality: float | None = None
    epochs: float | None = None  # to the target
    seconds: float | None = None  # on the clock, whether or not it met the target
    energy_joules: float | None = None


@dataclass
class ResultSummary:
    # Summaries are comparable where all of these agree.
    benchmark: str  # of a changed model, the one that it derives from
    rules: str
    metric: str
    quality_key: str
    higher_is_better: bool
    target: float
    data: str
    measure: str  # a folder's metric, or FEW
    data_origin: str | None = None
    given_weights: bool = False

    variant: str | None = None  # the plug-in with the changed model
    quality: float | None = None  # the mean over its runs of the last evaluation
    seconds: float | None = None  # to the target: the runs' mean, the time to solution, or the time to train all
    models_per_minute: float | None = None
    epochs: float | None = None
    accelerated: bool = False
    units: int | None = None  # accelerators, or nodes where there are none
    energy_joules: float | None = None
    energy_sources: list[str] = field(default_factory=list)
    power_watts: float | None = None
    peak_host_memory_bytes: int | None = None
    peak_device_memory_bytes: int | None = None
    unofficial_because: list[str] = field(default_factory=list)
    runs: list[RunSummary] = field(default_factory=list)


def _quality(run: Run, record: StoredRun | None, target: Target) -> float | None:
    """Return the last quality, even of a run that missed the target, unless it failed or its log is in doubt."""
    if any(fault.code not in _LEAVE_QUALITY for fault in errors_in(run.faults)):
        return None
    if record and record.result.get("status") == "failed":
        return None
    # As for the target, an error of exactly 0 is a broken evaluation.
    return run.quality if run.quality or target.higher_is_better else None


def _run_summary(run: Run, record: StoredRun | None, target: Target) -> RunSummary:
    quality, joules = _quality(run, record, target), run.mlperf_power_joules or run.usage.energy_joules
    return RunSummary(run.name, run.valid, run.seed, quality, run.epochs, run.clock_seconds, joules)


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.fmean(known) if known else None


def _add_figures(outcome: ResultSummary, result: Result, runs: Mapping[str, RunSummary]) -> None:
    counted = result.counted or result.runs
    own = [runs[run.name] for run in counted]
    outcome.quality, outcome.epochs = _mean(run.quality for run in own), _mean(run.epochs for run in own)
    if outcome.measure in PLACES:
        figures, usage = result.figures, result.usage
        minutes = figures.ttta_minutes if isinstance(figures, Throughput) else figures.tts_minutes
        outcome.seconds = span = minutes and 60 * minutes
        outcome.models_per_minute = figures.models_per_minute if isinstance(figures, Throughput) else None
    else:  # a run that missed the target has no time to it, but has used energy all the same
        span, usage = _mean(run.seconds for run in own), Usage.of_all([run.usage for run in counted], 1 / len(own))
        outcome.seconds = span if all(run.valid for run in own) else None
    outcome.energy_joules = result.mlperf_power_joules or usage.energy_joules
    outcome.energy_sources = [POWER_LOGS] if result.mlperf_power_joules else usage.energy_sources
    outcome.power_watts = outcome.energy_joules / span if outcome.energy_joules and span else None
    outcome.peak_host_memory_bytes = usage.peak_host_memory_bytes
    outcome.peak_device_memory_bytes = usage.peak_device_memory_bytes


def _only(values: Iterable[Any], what: str, result: Result) -> Any:
    distinct = list(dict.fromkeys(values))
    if len(distinct) > 1:
        raise InputError(f"{result.folder.path}: its runs differ in {what}, so they are no one result; give them apart")
    return distinct[0]


def _nothing_to_show(result: Result) -> InputError:
    causes = errors_in(fault for run in result.runs for fault in run.faults) or errors_in(result.findings)
    cause = next((found for found in causes if found.code not in _LEAVE_QUALITY), None)
    if cause is None:
        return InputError(f"{result.folder.path}: no run came to an orderly end after an evaluation; repeat the runs")
    return InputError(f"{cause.place}: {cause.message}. {cause.remedy}")


def _base(result: Result, otherwise: str | None) -> str | None:
    if result.benchmark is None or result.benchmark in OFFICIAL:
        return None
    if logged := [run.base for run in result.runs if run.base]:
        return _only(logged, "the benchmark that they derive from", result)
    try:
        return registry.find(result.benchmark).base
    except InputError:
        return otherwise


def of(result: Result, base: str | None = None) -> ResultSummary:
    """Summarise a result. One that has no quality to show, or whose runs are not alike, is refused.

    `base` is the benchmark that its plug-in derives from, in case neither the logs nor an installed plug-in say.
    """
    folder, rules = result.folder, result.rules
    if rules is None or result.benchmark is None:
        raise _nothing_to_show(result)
    if folder.metric is None:
        raise InputError(
            f"{folder.path}: nothing says what these logs measure; add --metric tts or --metric throughput"
        )
    _only((run.benchmark for run in result.runs if run.benchmark), "their benchmark", result)
    records = {run.name: record_of(run, folder.path) for run in result.runs}
    runs = {run.name: _run_summary(run, records[run.name], rules.target) for run in result.runs}
    finished = [run for run in result.runs if runs[run.name].quality is not None]
    if not finished:
        raise _nothing_to_show(result)

    benchmark = _base(result, base) or result.benchmark
    fallback = lineage.digest(sorted(run.fingerprint for run in finished))
    data = _only((lineage.of(run, records[run.name], benchmark, fallback) for run in finished), "their data", result)
    few = folder.metric == "tts" and len(runs) < rules.runs and not folder.organisation
    outcome = ResultSummary(
        benchmark=benchmark,
        variant=None if benchmark == result.benchmark else result.benchmark,
        rules=folder.rule_set,
        metric=rules.target.metric,
        quality_key=rules.target.key,
        higher_is_better=rules.target.higher_is_better,
        target=_only(((run.target or rules.target).value for run in finished), "their target", result),
        data=data.label,
        measure=FEW if few else folder.metric,
        data_origin=data.origin,
        given_weights=any(reasons.find(run.deviations, Deviation.GIVEN_WEIGHTS) for run in finished),
        accelerated=bool(count((folder.system or {}).get("accelerators_per_node")))
        or bool(count(finished[0].value("accelerators_per_node"))),
        units=result.system_units or finished[0].units,
        unofficial_because=result.unofficial_because,
        runs=list(runs.values()),
    )
    _add_figures(outcome, result, runs)
    return outcome
