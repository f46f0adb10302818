"""What the rules demand of a submission tree: its system descriptions, its code and its files."""

import os
from collections.abc import Iterator
from pathlib import Path

from mlhpc.submission import mlcommons
from mlhpc.submission import system as description
from mlhpc.submission.findings import Finding, Severity, warning
from mlhpc.submission.reading.folders import LOG_PATTERN, PLACES
from mlhpc.submission.scoring.result import Result

_LARGEST_FILE = 50 * 2**20


def result_faults(result: Result, root: Path, whole: bool) -> Iterator[Finding]:
    """Check a result against its tree. Unless the `whole` tree is checked, missing parts may be yet to come."""
    folder, benchmark = result.folder, result.folder.location.name
    if folder.system is not None and folder.system_file is not None:
        objections = mlcommons.system_objections(folder.system_file, folder.rule_set)
        result.checkers["system"] = "fail" if objections else "pass"
        yield from description.faults(folder.system, folder.system_file)
        for objection in objections:
            yield Finding("system-invalid", f"MLCommons' system checker: {objection}", folder.system_file)
    if folder.metric == "throughput":
        timed = (system / PLACES["tts"] / benchmark for system in (root / "results").iterdir())
        if not any(any(place.glob(LOG_PATTERN)) for place in timed):
            message = f"the submission has no time to solution for {benchmark}"
            severity: Severity = "error" if whole else "warning"
            yield Finding("throughput-without-tts", message, folder.path, None, severity)
    code = root / "benchmarks" / benchmark
    if whole and not (code.is_dir() and any(code.iterdir())):
        yield warning("code-missing", f"the submission has no code for {benchmark}", code)


def file_faults(root: Path) -> Iterator[Finding]:
    for parent, folders, files in os.walk(root):
        for name in sorted(folders + files):
            path = Path(parent, name)
            if name.startswith("."):  # as often as not a file manager's, and no part of what is uploaded
                yield warning("bad-file", "the name starts with a dot", path)
            elif " " in name:
                yield Finding("bad-file", "the name contains a space", path)
            elif not os.path.exists(path):
                yield Finding("bad-file", "the link dangles", path)
            elif (size := path.stat().st_size) > _LARGEST_FILE:
                yield Finding("bad-file", f"the file has {size / 2**20:.1f} MB", path)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
