"""A scored result, and its JSON form."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from mlhpc.formats import reasons
from mlhpc.formats.reasons import Reason
from mlhpc.formats.usage import Usage
from mlhpc.rules import OFFICIAL, BenchmarkRules
from mlhpc.submission import system
from mlhpc.submission.findings import Finding, codes_by_severity, errors_in
from mlhpc.submission.reading.folders import Folder
from mlhpc.submission.reading.run import Run
from mlhpc.submission.scoring.rcp import Verdict
from mlhpc.utils.values import count

UNVERIFIED = "Unverified: MLCommons has not verified these figures. MLPerf is a trademark of MLCommons."


@dataclass
class TimeToSolution:
    tts_raw_minutes: float | None = None
    scaling_json: float | None = None
    tts_minutes: float | None = None
    tts_rcp_normalised_minutes: float | None = None
    scale: int | None = None
    window: list[str] | None = None  # the scored logs, when there are more than the rules ask for


@dataclass
class Throughput:
    T: int | None = None
    S: float | None = None
    S_source: str | None = None
    S_logged: int | None = None
    M_scored: int = 0
    ttta_minutes: float | None = None
    models_per_minute: float | None = None
    pruned_logs: int = 0
    invalid_pruned_logs: list[str] = field(default_factory=list)
    proven_instances: int = 0
    proven_scale: float | None = None


@dataclass
class Result:
    folder: Folder
    benchmark: str | None
    division: str | None
    runs: list[Run]
    pruned: list[Run]
    counted: list[Run]  # those that the score and the convergence test rest on
    figures: TimeToSolution | Throughput = field(default_factory=TimeToSolution)
    rcp: Verdict | None = None
    findings: list[Finding] = field(default_factory=list)
    checkers: dict[str, str] = field(default_factory=dict)  # the verdicts of MLCommons' tools, once checked
    usage: Usage = field(default_factory=Usage)  # energy to solution as a software estimate, and the runs' peaks
    mlperf_power_joules: float | None = None  # energy to solution by MLPerf Power logs

    @property
    def rules(self) -> BenchmarkRules | None:
        return next(
            (run.rules for run in self.runs + self.pruned if run.benchmark == self.benchmark and run.rules), None
        )

    @property
    def system_units(self) -> int | None:
        return system.units(self.folder.system or {})

    @property
    def has_score(self) -> bool:
        if self.folder.is_one_log:
            return self.runs[0].valid
        if isinstance(self.figures, Throughput):
            return self.figures.ttta_minutes is not None
        return self.figures.tts_raw_minutes is not None

    @property
    def passed(self) -> bool:
        """Tell whether there is a score and no error."""
        return self.has_score and not errors_in(self.findings)

    @property
    def deviations(self) -> list[Reason]:
        return list(dict.fromkeys(reason for run in self.runs + self.pruned for reason in run.deviations))

    @property
    def unofficial_because(self) -> list[str]:
        return reasons.texts(self.deviations)

    @property
    def shares_cpu_nodes(self) -> bool:
        figures = self.figures
        if not isinstance(figures, Throughput) or count((self.folder.system or {}).get("accelerators_per_node")) != 0:
            return False
        return (figures.S or 1) < 1 and (figures.S_logged or 1) <= (figures.T or 0)

    def document(self) -> dict[str, Any]:
        document: dict[str, Any] = {
            "folder": self.folder.label,
            "ruleset": self.folder.rule_set,
            "benchmark": self.benchmark,
            "division": self.division,
            "metric": self.folder.metric,
            "passed": self.passed,
            "unofficial": bool(self.unofficial_because),
            "unofficial_because": self.unofficial_because,
            "deviations": reasons.documents(self.deviations),
            "global_batch_size": next((run.logged_batch for run in self.runs if run.logged_batch), None),
            "scored_logs": len(self.runs),
            "noncompliant_scored_logs": sorted(
                run.name for run in self.runs if not run.compliant and (self.benchmark or "") in (*OFFICIAL, "")
            ),
        }
        if isinstance(self.figures, TimeToSolution):
            document["run_minutes"] = {run.name: run.minutes for run in self.runs}
        return {
            **document,
            **dataclasses.asdict(self.figures),
            **self.usage.document(),
            "mlperf_power_joules": self.mlperf_power_joules,
            "rcp": self.rcp and dataclasses.asdict(self.rcp),
            **({"checkers": self.checkers} if self.checkers else {}),
            **codes_by_severity(self.findings),
            "findings": [finding.document() for finding in self.findings],
            "runs": [run.document() for run in self.runs + self.pruned],
        }
