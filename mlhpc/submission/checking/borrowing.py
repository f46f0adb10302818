"""A re-run with borrowed hyperparameters, held against the original entry."""

from collections.abc import Iterator, Sequence

from mlhpc.submission import system
from mlhpc.submission.findings import Finding
from mlhpc.submission.scoring.result import Result, Throughput
from mlhpc.submission.scoring.score import commonest

_NOT_THE_SYSTEM = ("status", "division", "hw_notes", "sw_notes")


def _differences(rerun: Result, original: Result) -> list[str]:
    """List how the system descriptions differ. If they give no more than sizes, compare the logged platform too."""
    ours, theirs = (system.completed(result.folder.system or {}) for result in (rerun, original))
    shared = [
        name
        for name in system.FIELDS
        if name not in _NOT_THE_SYSTEM and not (system.is_blank(ours[name]) or system.is_blank(theirs[name]))
    ]
    if set(shared) <= set(system.SIZE_FIELDS):
        shared.append(key := "submission_platform")
        ours[key], theirs[key] = (commonest(run.text(key) for run in result.runs) for result in (rerun, original))
        if system.is_blank(ours[key]) or system.is_placeholder(ours[key]):
            return ["neither a system description nor the logged platform shows that the system is the same"]
    return [
        f"{name} is {ours[name]!r} and was {theirs[name]!r}"
        for name in shared
        if ours[name] != theirs[name] and str(ours[name]).split() != str(theirs[name]).split()
    ]


def _proven(result: Result) -> float:
    """Return the proven scale. Without a system description, the logged size of an instance is taken on trust."""
    figures = result.figures
    assert isinstance(figures, Throughput)
    return (figures.S or figures.S_logged or 1) * figures.proven_instances


def faults(rerun: Result, originals: Sequence[Result]) -> Iterator[Finding]:
    folder = rerun.folder
    peers = [old for old in originals if (old.benchmark, old.folder.metric) == (rerun.benchmark, folder.metric)]
    peers = [old for old in peers if old.has_score]
    if not peers:
        message = f"the original has no {folder.metric} score for {rerun.benchmark}"
        yield Finding("borrow-no-original", message, folder.path)
        return
    differences = [_differences(rerun, old) for old in peers]
    alike = [old for old, differing in zip(peers, differences, strict=True) if not differing]
    if not alike:
        nearest = min(differences, key=len)
        message = f"this is not the original's system: {'; '.join(nearest)}"
        yield Finding("borrow-other-system", message, folder.system_file or folder.path)
    if folder.metric == "throughput":
        largest = max(alike or peers, key=_proven)
        if _proven(rerun) > _proven(largest) * (1 + 1e-9):  # S may be a fraction
            message = (
                f"the re-run used {_proven(rerun):g} units at once, and the valid logs of"
                f" {largest.folder.path} prove a scale of {_proven(largest):g}"
            )
            yield Finding("borrow-above-scale", message, folder.path)
