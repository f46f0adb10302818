"""What can be wrong with a result: each code, the rule behind it and its remedy."""

import dataclasses
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from mlhpc.formats.logs import Damage
from mlhpc.utils.text import printable

Severity = Literal["error", "warning"]
_SHOWN_PER_CODE = 20

# Code: (rule, what to do).
CODES = {
    # One log
    "unreadable": ("Every log is a readable file.", "Restore the file or its permissions."),
    "no-records": ("A log holds MLLOG records.", "Put the run's real log here, saved as UTF-8, or remove the file."),
    "record-damaged": (
        "A record is one whole JSON object with time_ms, key, value and metadata, and ends its line.",
        "Restore the log from the run's own copy, or repeat the run with MLLOG going to a file of its own.",
    ),
    "records-merged": (
        "Each record has its own line; MLCommons' tools read only the last of a line.",
        "Let one rank write the log, to a file of its own.",
    ),
    "log-truncated": ("A run ends with run_stop.", "Wait for the run to end, restore the whole log, or run it again."),
    "multiple-runs": ("One file holds one run of one instance.", "Split the file, and stop the logger from appending."),
    "clock-backwards": (
        "The clock runs forwards from run_start to run_stop and is never paused.",
        "Fix the node's time service and repeat the run.",
    ),
    "resumed": ("A timed run is never interrupted.", "Repeat the run from its start."),
    "not-converged": (
        "A run counts when it meets the target before a run_stop with status success.",
        "Repeat the run with more epochs or other settings.",
    ),
    "noncompliant": ("Every log passes MLCommons' compliance checker.", "Fix the setting or the logging and rerun."),
    "unknown-benchmark": (
        "A log names a benchmark of the rule set, or a plug-in that is installed or states its rules in the log.",
        "Install the plug-in that defines it, or correct submission_benchmark.",
    ),
    "unofficial": (
        "The closed division takes only the official benchmarks, data and settings.",
        "For a closed entry, train on the official data with official settings. In an open one, declare it.",
    ),
    # A results folder
    "no-logs": ("A results folder holds logs named result_<i>.txt.", "Point at the folder of logs, or rename them."),
    "log-misnamed": ("A log is named result_<i>.txt.", "Rename it, or move it away if it is no run of this result."),
    "log-absent": ("Every run that was launched is accounted for.", "Wait for the launch to end, or restore the log."),
    "metric-unknown": ("A result is a time to solution or a throughput.", "Score it by itself, with --metric."),
    "too-few-runs": ("A result has as many runs as the rules ask of its benchmark.", "Add the missing runs."),
    "too-many-failures": ("A time to solution allows one invalid run.", "Fix the cause and repeat the whole set."),
    "extra-runs": (
        "Of more runs than the rules ask for, the window of consecutive runs with the median score is submitted.",
        "Keep every log; `mlhpc package` submits the window and files the others beside it.",
    ),
    "scored-invalid": ("Every scored instance is valid.", "Set failed runs apart with `mlhpc prune --apply`."),
    "pruned-invalid": (
        "Pruned logs are compliant, converged runs; only those prove scale.",
        "Take the log out of pruned_results; `mlhpc prune --apply` sets it apart.",
    ),
    "left-out": (
        "A crashed or unconverged instance is neither scored nor pruned, and proves nothing.",
        "Keep its log with your own records.",
    ),
    "pruned-tts": ("Only a throughput result may be pruned.", "Move the logs back; the median window is scored."),
    "duplicate-log": ("Each log is a run of its own.", "Remove the copy."),
    "mixed-benchmarks": ("A results folder holds one benchmark.", "Move the log to its benchmark's folder."),
    "mixed-divisions": ("A results folder holds one division.", "Move the log to a folder of its division."),
    "mixed-scales": ("The runs of a result have one size.", "Keep the runs of each size in a folder of their own."),
    "mixed-settings": (
        "The runs of a result differ only in their seeds.",
        "Repeat the runs that differ, with the same settings.",
    ),
    "mixed-headers": ("The logs of a result name one organisation and platform.", "Use the same for every run."),
    "seed-missing": (
        "Closed runs log their seed. No HPC round demanded it, but today's seed checker does.",
        "Log the key `seed`, or ask the committee for seed-checker-bypass.",
    ),
    "seed-duplicate": (
        "The scored runs have distinct seeds.",
        "Repeat the run with another seed; in a throughput result, `mlhpc prune --apply` withdraws it.",
    ),
    "placeholder": (
        "A submission names its real organisation and platform.",
        "Set submission.org and submission.platform before the runs, and fill in the system description.",
    ),
    "rcp-fail": (
        "Closed runs may not converge in significantly fewer epochs than the reference at their batch size.",
        "Use a reference point's settings, or ask the committee for an audit (`mlhpc package --rcp-bypass`).",
    ),
    "rcp-batch-differs": (
        "Convergence is judged at the samples per update; MLCommons' checker reads only global_batch_size.",
        "Run without gradient accumulation, or tell the committee the effective batch.",
    ),
    "scaling-mismatch": (
        "A time to solution that converges faster than the reference carries its factor in scaling.json.",
        "Quote the normalised time; `mlhpc package` writes the file.",
    ),
    "scaling-invalid": ('scaling.json is {"scaling_factor": f}, with f above 0.', "Fix or remove the file."),
    "scale-exceeds-system": (
        "The instances that run at one moment fit in the system.",
        "Log the instance's number_of_nodes, not the job's, and check the system's size.",
    ),
    "scale-from-ranks": (
        "number_of_nodes and accelerators_per_node give the size of one instance.",
        "Log the instance's number_of_nodes, not the job's.",
    ),
    "shared-node": (
        "The rules count whole nodes or accelerators; they do not cover instances that share a CPU node.",
        "Give each instance its own nodes, or ask the committee before submitting.",
    ),
    "size-missing": ("Throughput logs give number_of_nodes and accelerators_per_node.", "Log both and rerun."),
    "size-mismatch": ("A time to solution is listed under a system of its size.", "Describe the size that was used."),
    "cache-not-cleared": ("Caches are flushed before every run.", "Drop the page cache, or reboot, before each run."),
    "init-too-long": (
        "Untimed initialisation takes at most 30 minutes (closed) or 4 hours (open).",
        "Shorten it, or start the clock earlier.",
    ),
    "sample-count": ("Runs use the whole official data set.", "Check the data folder and rerun."),
    "power-invalid": (
        "Every run has power/result_<i>/, with as many node_<j>.txt and sw_<k>.txt as the others, each a whole log.",
        "Restore the power logs, or remove power/ to submit without them.",
    ),
    "power-sparse": (
        "Power is read at least once a second and 60 times, from before run_start to after run_stop.",
        "Measure again, for longer or more often.",
    ),
    "energy-partial": (
        "An energy to solution needs the same counters from every run that the score rests on.",
        "Make the counters readable on every node.",
    ),
    # A submission tree
    "folder-mismatch": ("A results folder is named after its logs' benchmark.", "Rename the folder."),
    "division-mismatch": ("The logs and the system description name one division.", "Correct the description."),
    "system-invalid": (
        "Each system has a description with MLCommons' 33 fields, its counts written as strings.",
        "Write or complete it with `mlhpc system --out FILE`.",
    ),
    "system-incomplete": ("The rules require an answer in these fields.", "Fill them in."),
    "throughput-without-tts": (
        "A throughput result is submitted beside a time to solution for the same benchmark.",
        "Add the time-to-solution runs to the submission.",
    ),
    "bad-file": (
        "No name has a space or starts with a dot, no file exceeds 50 MB, no link dangles.",
        "Rename or remove it.",
    ),
    "code-missing": (
        "A submission holds the code, settings and scripts that repeat its runs.",
        "Package the runs with their folders, or give `mlhpc package --code DIR`.",
    ),
    "code-differs": ("The submitted code is the code that ran.", "Give that code with `mlhpc package --code DIR`."),
    "official-seeds": ("The result passes MLCommons' seed checker.", "Log each run's seed once, from one rank."),
    "official-score": (
        "MLCommons' summariser times every compliant log, even one that did not converge.",
        "Expect another figure from it, or repeat the set.",
    ),
    "official-package": ("The result passes MLCommons' package checker.", "Fix what it reports."),
    # Hyperparameter borrowing
    "borrow-no-original": ("A re-run replaces a result of the same benchmark and metric.", "Point --original at it."),
    "borrow-other-system": (
        "A re-run uses the original's system and software.",
        "Rerun there, and keep each result with its system description.",
    ),
    "borrow-above-scale": (
        "A throughput re-run may not exceed the original's proven scale.",
        "Rerun with fewer or smaller instances.",
    ),
}


@dataclass(frozen=True)
class Finding:
    code: str
    message: str
    file: Path
    line: int | None = None
    severity: Severity = "error"

    @property
    def rule(self) -> str:
        return CODES[self.code][0]

    @property
    def remedy(self) -> str:
        return CODES[self.code][1]

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}" if self.line else str(self.file)

    def __str__(self) -> str:
        return f"{self.place}: {self.severity} {self.code}: {self.message}"

    def document(self) -> dict[str, Any]:
        return {**dataclasses.asdict(self), "file": str(self.file), "rule": self.rule, "remedy": self.remedy}


def warning(code: str, message: str, file: Path, line: int | None = None) -> Finding:
    return Finding(code, message, file, line, "warning")


def regraded(findings: Iterable[Finding], severity: Severity, only: Collection[str] = CODES) -> list[Finding]:
    return [dataclasses.replace(found, severity=severity) if found.code in only else found for found in findings]


def errors_in(findings: Iterable[Finding]) -> list[Finding]:
    return [found for found in findings if found.severity == "error"]


def codes_by_severity(findings: Collection[Finding]) -> dict[str, list[str]]:
    return {
        f"{severity}s": sorted({found.code for found in findings if found.severity == severity})
        for severity in ("error", "warning")
    }


def of_damage(damage: Iterable[Damage], log: Path) -> list[Finding]:
    """Turn a log's damage into findings. Two records on a line only warn, since MLCommons' parser reads on."""
    found = [Finding(fault.code, fault.message, log, fault.line) for fault in damage]
    return regraded(found, "warning", {"records-merged"})


def by_code(findings: Iterable[Finding]) -> list[list[Finding]]:
    """Group the distinct findings by severity and code, errors first."""
    groups: dict[tuple[str, str], list[Finding]] = {}
    for found in dict.fromkeys(findings):
        groups.setdefault((found.severity, found.code), []).append(found)
    return [groups[key] for key in sorted(groups)]


def findings_text(findings: Iterable[Finding], remedies: bool = True) -> list[str]:
    """Return a line for each finding, and the rule and remedy once per code."""
    lines = []
    for alike in by_code(findings):
        lines += [printable(str(found)) for found in alike[:_SHOWN_PER_CODE]]
        if len(alike) > _SHOWN_PER_CODE:
            lines.append(f"... and {len(alike) - _SHOWN_PER_CODE} more; --json lists them all")
        if remedies:
            lines += [f"    rule: {alike[0].rule}", f"    to do: {alike[0].remedy}"]
    return lines
