"""Building a submission tree: refuse what would be rejected, build aside, check, then rename."""

import contextlib
import dataclasses
import os
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from mlhpc import __version__
from mlhpc.errors import InputError
from mlhpc.formats import versions
from mlhpc.formats.redaction import Redactor
from mlhpc.rules import OFFICIAL
from mlhpc.submission import system as description
from mlhpc.submission.checking import check
from mlhpc.submission.checking.rules import review
from mlhpc.submission.findings import Finding, errors_in, regraded, warning
from mlhpc.submission.packaging import implementation, source, systems, withhold
from mlhpc.submission.packaging.implementation import PlacedResult
from mlhpc.submission.reading import discover, folders
from mlhpc.submission.reading.folders import FAILED, PLACES, POWER, PRUNED, SCALING_FILE
from mlhpc.submission.scoring import score
from mlhpc.submission.scoring.result import Result
from mlhpc.utils import files

_OUTSIDE_WINDOW = "other_runs"
_RESEARCH = "use --division research"
_NEVER_PACKAGED = {"pruned-invalid", "placeholder", "system-invalid", "bad-file"}


class Refused(InputError):
    """The submission would be rejected, so none was written."""

    def __init__(self, findings: Sequence[Finding]) -> None:
        super().__init__(f"no package was written: {findings[0]}")
        self.findings = findings


class Package(NamedTuple):
    root: Path
    results: list[Result]  # as checked in the package
    notes: list[Finding]  # about the inputs
    withheld: withhold.Withheld


def _gather(paths: Sequence[Path], metric: str | None, rule_set: str | None) -> list[folders.Folder]:
    found = {}
    for path in paths:
        for folder in discover.find(path, metric, rule_set, insist=False):
            if folder.metric not in PLACES and folder.logs:
                raise InputError(
                    f"{folder.path} is not a whole result; give the folder that holds all its logs or runs,"
                    f" with --metric tts or --metric throughput. For single runs, {_RESEARCH}"
                )
            found[folder.path.resolve()] = folder
    if len(rule_sets := sorted({folder.rule_set for folder in found.values()})) > 1:
        raise InputError(f"the results follow different rule sets, {' and '.join(rule_sets)}; choose one with --rules")
    return list(found.values())


def _prepared(folder: folders.Folder, system_file: Path | None, notes: list[Finding]) -> Result:
    """Score a result as it will be submitted: under its full description, and without failed instances."""
    result = score.score_folder(folder)
    if folder.metric == "throughput" and result.has_score:
        failed = [run for run in result.runs if not run.valid]
        notes += [warning("left-out", f"this log is not packaged: {run.why_invalid}", run.path) for run in failed]
        folder.logs = [run.name for run in result.counted]
    if (folder.path / FAILED).is_dir():
        notes.append(warning("left-out", "these logs are not packaged", folder.path / FAILED))
    if result.runs:
        if folder.system is None and system_file is None:
            raise InputError(
                f"{folder.path}: no system description is at hand; write one with `mlhpc system --out FILE`"
                " and give --system FILE"
            )
        folder.system = systems.described(result, description.read(system_file) if system_file else {})
        folder.system_file = system_file or folder.system_file
        notes += [fault for fault in folder.faults if fault.code != "system-invalid"]
        folder.faults = []
    result = score.score_folder(folder)
    review(result)
    if folder.system is not None and folder.system_file:
        result.findings += description.faults(folder.system, folder.system_file)
    return result


def _refusals(results: Sequence[Result], excused: Collection[str]) -> Iterator[Finding]:
    timed = {result.benchmark for result in results if result.folder.metric == "tts"}
    for result in results:
        path = result.folder.path
        yield from errors_in(regraded(check.excusing(result, excused), "error", _NEVER_PACKAGED))
        if result.benchmark is not None and result.benchmark not in OFFICIAL:
            yield Finding("unofficial", f"{result.benchmark!r} is not an MLPerf HPC benchmark; {_RESEARCH}", path)
        if result.folder.metric == "throughput" and result.benchmark not in timed:
            yield Finding("throughput-without-tts", f"no time to solution was given for {result.benchmark}", path)


def _write_result(result: Result, target: Path) -> PlacedResult:
    names = folders.submitted_names([run.name for run in result.runs])
    counted = {run.name for run in result.counted}
    logs = [
        (run, names[run.name] if run.name in counted else f"{_OUTSIDE_WINDOW}/{names[run.name]}") for run in result.runs
    ]
    logs += [(run, f"{PRUNED}/{run.path.name}") for run in result.pruned]
    for run, name in logs:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(run.path, target / name)
    if (result.folder.path / POWER).is_dir():
        source.copy_folder(result.folder.path / POWER, target / POWER)
    if result.rcp and not result.rcp.passed:  # only --rcp-bypass lets it come this far
        (target / "package_checker_params").write_text("rcp-bypass")  # the checker overlooks it before a newline
    if result.folder.metric == "tts" and result.rcp and result.rcp.passed:
        if (result.rcp.factor or 1) > 1:
            files.write_json(target / SCALING_FILE, {"scaling_factor": result.rcp.factor})
    elif result.folder.metric == "tts" and (result.folder.path / SCALING_FILE).is_file():
        shutil.copyfile(result.folder.path / SCALING_FILE, target / SCALING_FILE)  # the committee's
    return PlacedResult(result, logs)


def _build(root: Path, results: Sequence[Result], code: Path | None) -> list[Finding]:
    (root / "systems").mkdir(parents=True)
    groups = defaultdict(list)
    sources: dict[Path, Path] = {}
    for result, system in zip(results, systems.system_names(results), strict=True):
        place = Path("results", system, PLACES[str(result.folder.metric)], str(result.benchmark))
        if place in sources:
            raise InputError(f"{sources[place]} and {result.folder.path} would both be {place}; give one of them")
        sources[place] = result.folder.path
        files.write_json(root / "systems" / f"{system}.json", result.folder.system)
        groups[system, result.benchmark].append(_write_result(result, root / place))
    return [note for (system, _), placed in groups.items() for note in implementation.write(root, system, placed, code)]


def _submitter(results: Sequence[Result]) -> str:
    names = sorted({str((result.folder.system or {})["submitter"]) for result in results})
    if len(names) > 1:
        raise InputError(f"the results have different submitters, {' and '.join(names)}; package each one's apart")
    return systems.file_name(names[0])


@contextlib.contextmanager
def aside(root: Path) -> Iterator[Path]:
    """Yield a hidden folder in which to build `root`. A failure leaves nothing behind."""
    if os.path.lexists(root):
        raise InputError(f"{root} exists already, and a package is never overwritten; give another --out")
    new = [folder for folder in root.parents if not os.path.lexists(folder)]
    try:
        root.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".mlhpc-", dir=root.parent) as scratch:
            yield Path(scratch, root.name).absolute()
            Path(scratch, root.name).rename(root)
    except OSError as error:
        raise InputError(f"cannot build {root}: {error}; fix that, or give another --out") from None
    finally:
        for folder in new:
            with contextlib.suppress(OSError):
                folder.rmdir()  # only if it is empty


def _relocated(findings: Sequence[Finding], old: Path, new: Path) -> list[Finding]:
    return [
        dataclasses.replace(found, file=new / found.file.relative_to(old)) if found.file.is_relative_to(old) else found
        for found in findings
    ]


def package(
    paths: Sequence[Path],
    out: Path,
    *,
    system_file: Path | None = None,
    metric: str | None = None,
    rule_set: str | None = None,
    code: Path | None = None,
    rcp_bypass: bool = False,
    division: str | None = None,
) -> Package:
    """Write `out`/<submitter> from the results under `paths`, or raise and write nothing."""
    if code is not None and not code.is_dir():
        raise InputError(f"{code}: no such folder; give --code the folder of the code that ran")
    notes: list[Finding] = []
    results = [_prepared(folder, system_file, notes) for folder in _gather(paths, metric, rule_set)]
    for result in results:
        if division and result.division not in (None, division):
            raise InputError(f"{result.folder.path}: the logs say division {result.division!r}; leave --division out")
    excused = {"shared-node", *(["rcp-fail"] if rcp_bypass else [])}
    if refusals := list(_refusals(results, excused)):
        raise Refused(refusals)
    notes += [found for result in results for found in result.findings if found.code == "extra-runs"]
    root = out / _submitter(results)
    with aside(root) as draft:
        notes += _build(draft, results, code)
        withheld = withhold.clean(draft, Redactor())
        manifest = {"mlhpc": __version__, "rules": results[0].folder.rule_set, "withheld": withheld}
        versions.PACKAGE.write(draft / folders.PACKAGE_FILE, manifest)
        checked = score.score(draft)
        check.examine(checked, draft, excused)
        for result in checked:
            result.findings = _relocated(result.findings, draft, root)
        if refusals := errors_in([*notes, *(found for result in checked for found in result.findings)]):
            raise Refused(refusals)
    return Package(root, checked, notes, withheld)
