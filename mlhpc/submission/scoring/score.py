"""Scoring: time to solution and throughput, with the findings that bear on the number."""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from mlhpc.errors import InputError
from mlhpc.submission import system as description
from mlhpc.submission.findings import Finding, Severity, errors_in, regraded, warning
from mlhpc.submission.reading import discover
from mlhpc.submission.reading.folders import SCALING_FILE, Folder
from mlhpc.submission.reading.run import Run, one_for_all, read_run
from mlhpc.submission.scoring import arithmetic, energy, rcp
from mlhpc.submission.scoring.rcp import Verdict
from mlhpc.submission.scoring.result import Result, Throughput, TimeToSolution
from mlhpc.utils.files import read_json
from mlhpc.utils.values import count, number

_Value = TypeVar("_Value")


def score(path: Path, metric: str | None = None, rule_set: str | None = None) -> list[Result]:
    """Score every result under `path`: a log, a run's folder, a results folder or a whole repository."""
    return [score_folder(folder) for folder in discover.find(path, metric, rule_set)]


def score_folder(folder: Folder) -> Result:
    runs, pruned = (
        [read_run(folder.path / name, name, folder.rule_set) for name in names]
        for names in (folder.logs, folder.pruned)
    )
    benchmark = commonest(run.benchmark for run in runs or pruned)
    division = commonest(run.division for run in runs or pruned)
    result = Result(folder, benchmark, division, runs, pruned, list(runs), findings=list(folder.faults))
    mixture = list(strangers(result, runs))
    result.findings += mixture
    rules = result.rules
    needed = rules.runs if rules and not mixture else None  # None: these logs can have no score

    if not runs:
        result.findings.append(Finding("no-logs", "the folder is empty of logs named result_*.txt", folder.path))
    if folder.metric == "throughput":
        _score_throughput(result, needed)
    elif folder.metric == "tts":
        _score_time(result, needed)
    elif folder.is_one_log:
        result.findings += runs[0].faults
    elif runs:
        result.findings.append(Finding("metric-unknown", "the folder is under neither strong/ nor weak/", folder.path))
    energy.account(result)
    result.findings = [*_without_echoes(result), *_repeats(result), *_labels(result)]
    return result


def commonest(values: Iterable[_Value | None]) -> _Value | None:
    counts = Counter(value for value in values if value is not None)
    return counts.most_common(1)[0][0] if counts else None


def strangers(result: Result, runs: Sequence[Run]) -> Iterator[Finding]:
    for code, key, usual in (
        ("mixed-benchmarks", "submission_benchmark", result.benchmark),
        ("mixed-divisions", "submission_division", result.division),
    ):
        for run in runs:
            if run.text(key) not in (None, usual):
                message = f"{code.replace('-', ' ')}: this log has {run.text(key)!r} and the folder {usual!r}"
                yield Finding(code, message, run.path, run.line(key))


def _without_echoes(result: Result) -> Iterator[Finding]:
    """Yield the findings, but give each compliance complaint only once for all the unofficial runs."""
    trials = {run.path for run in result.runs + result.pruned if run.unofficial_because}
    alike: dict[object, list[Finding]] = {}
    for index, found in enumerate(result.findings):
        echoes = found.code == "noncompliant" and found.file in trials
        alike.setdefault((found.severity, found.message) if echoes else index, []).append(found)
    for first, *others in alike.values():
        more = len({found.file for found in others} - {first.file})
        yield dataclasses.replace(first, message=f"{first.message} (and in {more} more)") if more else first


def _repeats(result: Result) -> Iterator[Finding]:
    """Report scored runs that are copies of each other, or have the same seed."""
    binding = result.division == "closed" or result.folder.metric == "throughput"
    originals: dict[bytes, Run] = {}
    seeded: dict[int, Run] = {}
    for run in result.counted:
        if run.seed is not None and (other := seeded.setdefault(run.seed, run)) is not run:
            message = f"seed {run.seed} is also that of {other.name}"
            yield Finding("seed-duplicate", message, run.path, run.line("seed"), "error" if binding else "warning")
        if run.valid and (other := originals.setdefault(run.fingerprint, run)) is not run:
            yield Finding("duplicate-log", f"this is the same run as {other.name}", run.path)
    if result.division == "closed":
        unseeded = [run for run in result.runs if run.first and run.seed is None]
        yield from one_for_all("seed-missing", unseeded, "seed", "no whole-number seed is logged here")


def _labels(result: Result) -> Iterator[Finding]:
    for key in ("submission_org", "submission_platform"):
        if unnamed := [run for run in result.runs + result.pruned if description.is_placeholder(run.value(key))]:
            yield from one_for_all("placeholder", unnamed, key, f"{key} is {unnamed[0].value(key)!r} here")
    trials = [run for run in result.runs + result.pruned if run.unofficial_because]
    yield from one_for_all("unofficial", trials, "mlhpc_run", "; ".join(result.unofficial_because))


def convergence_of(result: Result, runs: Sequence[Run], rival: bool = False) -> Verdict | None:
    """Run the convergence test on some of a result's runs, or return None where it does not apply."""
    if result.benchmark is None or not rcp.applies(result.benchmark, result.division, result.folder.rule_set):
        return None
    batches = [run.rival_batch if rival else run.batch for run in runs]
    return rcp.judge(result.benchmark, result.folder.rule_set, batches, [run.epochs for run in runs])


def _test_convergence(result: Result) -> None:
    runs = result.counted
    result.rcp = ours = convergence_of(result, runs)
    if ours and not ours.passed:
        result.findings.append(Finding("rcp-fail", f"the convergence test fails: {ours.reason}", result.folder.path))
    if ours and (accumulating := [run for run in runs if run.batch != run.rival_batch]):
        rival = convergence_of(result, runs, rival=True)
        if rival and (rival.verdict, rival.factor) != (ours.verdict, ours.factor):
            reading = (
                "with accumulation" if ours.batch_size == runs[0].logged_batch else "as MLCommons' checker reads it"
            )
            message = (
                f"judged at batch {ours.batch_size}; {reading}, the verdict is {rival.verdict}"
                f" with factor {rival.factor or 1:.6g}: {rival.reason}"
            )
            result.findings += one_for_all("rcp-batch-differs", accumulating[:1], "global_batch_size", message)


def _too_few(result: Result, have: int, needed: int, kind: str) -> None:
    if result.runs:
        message = f"too few runs: {have} {kind}, and {result.benchmark} needs {needed}"
        result.findings.append(Finding("too-few-runs", message, result.folder.path))


def _launch_time(run: Run) -> float:
    """Return the time that orders a run: its run_start, or its first record if it died before that."""
    start = run.time("run_start")
    return min((record.time_ms for record in run.first.values()), default=math.inf) if start is None else start


def _score_time(result: Result, needed: int | None) -> None:
    figures = result.figures = TimeToSolution(scale=result.system_units)
    path = result.folder.path
    if needed is not None and len(result.runs) < needed:
        _too_few(result, len(result.runs), needed, "logged")
    elif needed is not None:
        ordered = sorted(result.runs, key=_launch_time)
        times = [run.minutes or math.inf for run in ordered]
        window = arithmetic.median_window(times, needed)
        if len(ordered) > needed:
            result.counted = ordered[window]
            figures.window = [run.name for run in result.counted]
            message = f"{len(ordered)} runs for {needed} places; the median window is {', '.join(figures.window)}"
            result.findings.append(warning("extra-runs", message, path))
        if math.isfinite(mean := arithmetic.olympic_mean(times[window])):
            figures.tts_raw_minutes = mean
        else:
            failed = ", ".join(run.name for run in result.counted if not run.valid)
            result.findings.append(Finding("too-many-failures", f"there is no result; invalid: {failed}", path))
        _test_convergence(result)
    faults = [fault for run in result.runs for fault in run.faults]
    result.findings += regraded(faults, "warning") if result.has_score else faults
    _apply_factors(result, figures)


def _apply_factors(result: Result, figures: TimeToSolution) -> None:
    file, raw = result.folder.path / SCALING_FILE, figures.tts_raw_minutes
    computed = result.rcp.factor if result.rcp else None
    if raw is not None and computed is not None:
        figures.tts_rcp_normalised_minutes = raw * computed
    if file.exists():
        try:
            stored = number(read_json(file, "fix the file").get("scaling_factor"))
        except InputError:
            stored = None
        if stored is None or not 0 < stored < 1e9:
            result.findings.append(Finding("scaling-invalid", "the file gives no usable scaling_factor", file))
            return
        figures.scaling_json = stored
    if raw is None:
        return
    packaged = figures.scaling_json or 1.0
    figures.tts_minutes = raw * packaged
    if result.rcp and result.rcp.passed and computed and not math.isclose(computed, packaged, rel_tol=1e-6):
        found = f"the file has {packaged:.6g}" if figures.scaling_json else "the file is absent"
        result.findings.append(warning("scaling-mismatch", f"the computed factor is {computed:.6g}, but {found}", file))


def _score_throughput(result: Result, needed: int | None) -> None:
    valid = result.counted = [run for run in result.runs if run.valid]
    figures = result.figures = Throughput(T=result.system_units, M_scored=len(valid), pruned_logs=len(result.pruned))
    for run in result.runs:
        result.findings += run.faults
        if not run.valid:
            result.findings.append(Finding("scored-invalid", "this invalid log is left out of the score", run.path))
    if needed is not None and len(valid) < needed:
        _too_few(result, len(valid), needed, "valid")
    elif needed is not None:
        figures.ttta_minutes = arithmetic.covering_minutes([run.span for run in valid])
        figures.models_per_minute = len(valid) / figures.ttta_minutes
        _test_convergence(result)
    figures.S_logged = next((run.units for run in valid or result.runs if run.units), None)
    proof = {run.fingerprint: run.span for run in valid + _valid_pruned(result, figures)}
    figures.proven_instances = arithmetic.most_at_once(proof.values())
    if valid and figures.T:
        _find_scale(result, figures, figures.T)
    for run in valid:
        if run.units not in (None, figures.S_logged):
            message = f"this instance has {run.units} units and the first {figures.S_logged}"
            result.findings.append(Finding("mixed-scales", message, run.path, run.line("number_of_nodes")))


def why_not_prunable(result: Result, run: Run) -> list[Finding]:
    """Say why a log is not a valid run of the folder's kind. A trial may be non-compliant among other trials."""
    complaints = [fault for fault in run.faults if fault.code == "noncompliant"]
    excused = not complaints or all(other.unofficial_because for other in result.counted)
    return errors_in(run.faults) or list(strangers(result, [run])) or ([] if excused else complaints)


def _valid_pruned(result: Result, figures: Throughput) -> list[Run]:
    """Return the pruned runs that prove scale, and report the others."""
    # The rule was written down as the 2.0 round was being run.
    severity: Severity = "warning" if result.folder.rule_set in ("1.0.0", "2.0.0") else "error"
    known = {run.fingerprint: run for run in result.runs}
    proving = []
    for run in result.pruned:
        if causes := why_not_prunable(result, run):
            figures.invalid_pruned_logs.append(run.name)
            message = f"the pruned log {run.name} is not valid: {causes[0].message}"
            result.findings.append(Finding("pruned-invalid", message, run.path, causes[0].line, severity))
        elif (other := known.setdefault(run.fingerprint, run)) is not run:
            result.findings.append(warning("duplicate-log", f"the same run as {other.name} proves no more", run.path))
        elif (run.units or math.inf) < (figures.S_logged or 0):
            message = f"this instance has {run.units} units, so it does not prove one of {figures.S_logged}"
            result.findings.append(warning("mixed-scales", message, run.path, run.line("number_of_nodes")))
        else:
            result.findings += run.faults
            proving.append(run)
    figures.invalid_pruned_logs.sort()
    return proving


def _find_scale(result: Result, figures: Throughput, system: int) -> None:
    first = result.counted[0]
    at_once = arithmetic.most_at_once(run.span for run in result.counted)
    ranks = count(first.value("number_of_ranks"))
    figures.S, figures.S_source = arithmetic.instance_scale(system, at_once, figures.S_logged, ranks)
    figures.proven_scale = figures.S * figures.proven_instances
    place = (first.path, first.line("number_of_nodes"))
    size = figures.S_logged or "an unlogged number of"
    clash = f"{at_once} instances of {size} units ran at once on a system of {system}"
    if figures.S_source == "number_of_ranks":
        result.findings.append(warning("scale-from-ranks", f"{clash}; S is number_of_ranks, {ranks}", *place))
    elif figures.S_source == "upper_bound" and not (result.shares_cpu_nodes and first.eligibility):
        # Our own logs state their nodes truly, so there a fraction of one is a fact and no fault.
        result.findings.append(Finding("scale-exceeds-system", f"{clash}; S is at most {figures.S:g}", *place))
    if result.shares_cpu_nodes:
        message = f"instances share a CPU node (S = {figures.S:g}), which the rules do not cover"
        result.findings.append(warning("shared-node", message, *place))
