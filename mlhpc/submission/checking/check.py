"""Whether a result would be accepted: the score's findings, the rules' other demands, and MLCommons' checkers."""

import math
import os
from collections.abc import Collection, Sequence
from pathlib import Path

from mlhpc.rules import OFFICIAL
from mlhpc.submission import mlcommons
from mlhpc.submission.checking import borrowing, tree
from mlhpc.submission.checking.rules import review
from mlhpc.submission.findings import Finding, errors_in, regraded, warning
from mlhpc.submission.reading import discover, folders
from mlhpc.submission.scoring.result import Result
from mlhpc.submission.scoring.score import score, score_folder


def check(
    path: Path, metric: str | None = None, rule_set: str | None = None, original: Path | None = None
) -> list[Result]:
    """Score and check every result under `path`. With `original`, they are re-runs of the results there."""
    results = score(path, metric, rule_set)
    examine(results, path)
    if original is not None:
        metrics = {result.folder.metric for result in results} & set(folders.PLACES)
        found = discover.find(original, metrics.pop() if len(metrics) == 1 else metric, rule_set, insist=False)
        originals = [score_folder(folder) for folder in found]
        for result in results:
            result.findings += borrowing.faults(result, originals)
    return results


def excusing(result: Result, excused: Collection[str]) -> list[Finding]:
    """Return the findings, with those that are left to the review committee turned into warnings."""
    if "shared-node" in excused and result.shares_cpu_nodes:
        excused = {*excused, "scale-exceeds-system"}
    return regraded(result.findings, "warning", excused)


def examine(results: Sequence[Result], path: Path, excused: Collection[str] = (), most_logs: float = math.inf) -> None:
    """Add the check's findings to the results under `path`. MLCommons' tools see those of up to `most_logs` logs."""
    tops, visited = {Path(os.path.abspath(path)), path.resolve()}, set()
    for result in results:
        review(result)
        result.findings = excusing(result, excused)
        if root := result.folder.organisation:
            whole = not tops.isdisjoint((root / "results", root, *root.parents))
            result.findings = regraded(result.findings, "error", {"system-invalid"})
            result.findings += tree.result_faults(result, result.folder.spelt(root), whole)
            if whole and root not in visited:  # the tree's own faults go with its first result
                visited.add(root)
                result.findings += tree.file_faults(result.folder.spelt(root))
        if result.benchmark in OFFICIAL and 0 < len(result.runs) <= most_logs:
            _ask_mlcommons(result, rcp_bypass="rcp-fail" in excused)


def _ask_mlcommons(result: Result, rcp_bypass: bool) -> None:
    """Record each checker's verdict. Its objections become findings where none of ours gives the cause already."""
    folder = result.folder
    result.checkers["compliance"] = "pass" if all(run.compliant for run in result.runs) else "fail"
    if folder.metric not in folders.PLACES:
        return
    # In a tree they see every log. Elsewhere, ask about the logs that `package` would submit.
    runs = [run for run in (result.runs if folder.organisation else result.counted) if run.path.is_file()]
    if result.division == "closed":
        objections = mlcommons.seed_objections([run.path for run in runs], folder.rule_set)
        result.checkers["seeds"] = "fail" if objections else "pass"
        if objections and not any(found.code.startswith("seed-") for found in result.findings):
            result.findings.append(warning("official-seeds", f"MLCommons' seed checker: {objections[0]}", folder.path))
    names = folders.submitted_names([run.name for run in runs])
    objections = mlcommons.package_objections(
        {names[run.name]: run.path for run in runs},
        folder.path / folders.POWER,
        f"{folders.PLACES[folder.metric]}/{result.benchmark}",
        str(result.division),
        folder.rule_set,
        rcp_bypass,
    )
    if result.rcp and (unsized := [run for run in runs if run.logged_batch is None]):
        objections = [f"it stops at {unsized[0].name}, which has no global_batch_size, unless it reads that log first"]
    result.checkers["package"] = "fail" if objections else "pass"
    if objections and not errors_in(result.findings):
        message = f"MLCommons' package checker: {'; '.join(objections)}"
        result.findings.append(Finding("official-package", message, folder.path))
