"""What the rules demand of one result beyond its score, and MLCommons' checkers miss."""

from collections.abc import Iterator

from mlhpc.rules import INIT_MINUTES, OFFICIAL
from mlhpc.submission import system
from mlhpc.submission.findings import Finding, Severity, regraded, warning
from mlhpc.submission.reading.folders import PRUNED
from mlhpc.submission.reading.run import Run, one_for_all
from mlhpc.submission.scoring.result import Result
from mlhpc.submission.scoring.score import commonest
from mlhpc.utils.values import count


def review(result: Result) -> None:
    """Add the check's findings, and turn into errors the warnings that a submission may not have."""
    if result.division == "closed":
        result.findings = regraded(result.findings, "error", {"unofficial"})
    trials = [run for run in result.counted + result.pruned if run.valid and not run.compliant]
    if trials and result.benchmark in OFFICIAL:
        result.findings = regraded(result.findings, "error", {"noncompliant"})
    valid = [run for run in result.counted if run.valid]
    for faults in (_agreement, _conduct, _sizes, _surroundings):
        result.findings += faults(result, valid)


def _agreement(result: Result, runs: list[Run]) -> Iterator[Finding]:
    """Report logs that disagree with each other."""
    settings = [run.settings for run in runs]
    for key in sorted(set().union(*settings)):
        usual = commonest(own.get(key) for own in settings)
        if odd := [(run, own[key]) for run, own in zip(runs, settings, strict=True) if own.get(key, usual) != usual]:
            message = f"{key} is {odd[0][1]} here and {usual} in other logs"
            severity: Severity = "error" if result.division == "closed" else "warning"
            yield from one_for_all("mixed-settings", [run for run, _ in odd], key, message, severity)
    for key in ("submission_org", "submission_platform"):
        usual = commonest(run.text(key) for run in runs)
        if others := [run for run in runs if run.text(key) != usual]:
            message = f"{key} is {others[0].text(key)!r} here and {usual!r} in other logs"
            yield from one_for_all("mixed-headers", others, key, message)


def _untimed_minutes(run: Run) -> float:
    """Return the minutes from init_start to run_start, less the staging that rule set 3.0.0 allows there."""
    began, started = run.time("init_start"), run.span[0]
    staged_from, staged_to = (min(run.time(key) or started, started) for key in ("staging_start", "staging_stop"))
    return 0 if began is None else (started - began - max(0, staged_to - staged_from)) / 60_000


def _conduct(result: Result, runs: list[Run]) -> Iterator[Finding]:
    """Report faults in how each run was carried out."""
    unflushed = [run for run in runs if run.value("cache_clear") is False]
    yield from one_for_all("cache-not-cleared", unflushed, "cache_clear", "cache_clear is false here")
    allowed = INIT_MINUTES.get(result.division or "", INIT_MINUTES["open"])
    if slow := [run for run in runs if _untimed_minutes(run) > allowed]:
        message = f"{_untimed_minutes(slow[0]):.1f} minutes pass before the clock starts here; {allowed} are allowed"
        yield from one_for_all("init-too-long", slow, "run_start", message, "error")
    if rules := OFFICIAL.get(result.benchmark or ""):
        for key, whole in (("train_samples", rules.train_samples), ("eval_samples", rules.eval_samples)):
            if partial := [r for r in runs if whole not in (None, count(r.value(key))) and not r.unofficial_because]:
                yield from one_for_all("sample-count", partial, key, f"{key} is {partial[0].value(key)}, not {whole}")
    if result.folder.metric == "tts":
        timed = [run for run in result.counted if run.compliant and not run.valid]
        yield from one_for_all("official-score", timed, "run_stop", "this run is compliant, but counts as failed here")


def _sizes(result: Result, runs: list[Run]) -> Iterator[Finding]:
    key = "number_of_nodes"
    if result.folder.metric == "throughput":
        unsized = [run for run in runs if run.units is None]
        yield from one_for_all("size-missing", unsized, key, "the instance's size is not logged here", "error")
    elif result.folder.metric == "tts" and (usual := commonest(run.units for run in runs)):
        if odd := [run for run in runs if run.units not in (None, usual)]:
            message = f"the run has {odd[0].units} units here and {usual} in other logs"
            yield from one_for_all("mixed-scales", odd, key, message, "error")
        elif (described := result.system_units) not in (None, usual):
            message = f"the runs have {usual} units and the system description {described}"
            too_large = described is not None and usual > described
            yield from one_for_all("size-mismatch", runs[:1], key, message, "error" if too_large else "warning")


def _surroundings(result: Result, runs: list[Run]) -> Iterator[Finding]:
    """Report logs that disagree with their folder or their system description."""
    folder = result.folder
    if folder.metric == "tts" and folder.pruned:
        yield Finding("pruned-tts", "a time to solution has pruned logs", folder.path / PRUNED)
    if folder.organisation and result.benchmark not in (None, folder.location.name):
        yield Finding("folder-mismatch", f"the logs are of {result.benchmark!r}", folder.path)
    if folder.system is None or folder.system_file is None:
        return
    stated = folder.system.get("division")
    if runs and not system.is_blank(stated) and str(stated).lower() != result.division:
        message = f"the description has division {stated!r} and the logs {result.division!r}"
        yield Finding("division-mismatch", message, folder.system_file)
    for name, value in folder.system.items():
        if system.is_placeholder(value):
            yield warning("placeholder", f"{name} is {value!r}", folder.system_file)
