"""One log, judged: what it says of its run, and whether that run counts."""

import contextlib
import dataclasses
import functools
import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mlhpc.core.config import registry
from mlhpc.errors import InputError
from mlhpc.formats import logs, reasons, versions
from mlhpc.formats.logs import Record
from mlhpc.formats.mllog import EFFECTIVE_BATCH_RECORD, RESUMED_RECORD, RUN_RECORD, USAGE_RECORD
from mlhpc.formats.reasons import DATA_DEVIATIONS, Deviation, Reason
from mlhpc.formats.usage import Usage
from mlhpc.rules import OFFICIAL, BenchmarkRules, Target
from mlhpc.rules.pace import Band, band_of
from mlhpc.submission import mlcommons
from mlhpc.submission.findings import Finding, Severity, errors_in, of_damage, regraded
from mlhpc.submission.reading import timeline
from mlhpc.utils.values import count, number

NOT_CONVERGED = "not converged"
_SETTING = re.compile(
    r"(sgd_)?opt_(?!step$)|scheduler_|gradient_accum|dropout$|batchnorm_|(global|effective)_batch_size"
)


def _plain(value: Any) -> str:
    return re.sub(r"[0-9]+\.[0-9]+(e-?[0-9]+)?", lambda digits: f"{float(digits[0]):.6g}", str(value))


@functools.cache
def rules_of(benchmark: str | None) -> BenchmarkRules | None:
    """Return the rules of an official benchmark or of an installed plug-in."""
    if benchmark is None or benchmark in OFFICIAL:
        return OFFICIAL.get(benchmark or "")
    try:
        return registry.find(benchmark).rules
    except (InputError, ImportError):
        return None


def _stated_rules(stated: Any) -> BenchmarkRules | None:
    with contextlib.suppress(KeyError, TypeError):
        target, runs = stated["target"], count(stated["runs"])
        if runs and (value := number(target["value"])) is not None:
            higher = target["higher_is_better"] is True
            return BenchmarkRules(Target(str(target["key"]), str(target["metric"]), value, higher), runs)
    return None


def _own_record(value: Any, log: Path, stored_format: versions.Format = versions.RUN_RECORD) -> dict[str, Any]:
    """Return the value of one of this suite's records in its current version, or nothing if it is damaged."""
    return stored_format.upgraded(value, log) if isinstance(value, dict) and value else {}


@dataclass
class Run:
    path: Path
    name: str  # its path within the results folder
    first: dict[str, Record]  # of each key
    faults: list[Finding] = field(default_factory=list)  # an error among them makes the run invalid
    compliant: bool = False  # by MLCommons' checker
    target: Target | None = None  # its own, if it is unofficial and was given one
    curve: list[tuple[float, float]] = field(default_factory=list)  # epoch and quality, up to run_stop
    epochs: float | None = None  # to converge; None if it did not
    quality: float | None = None  # the last before run_stop
    fingerprint: bytes = b""  # equal for copies of one run
    usage: Usage = field(default_factory=Usage)  # by this suite's own record
    mlperf_power_joules: float | None = None  # by the power logs beside it

    def value(self, key: str) -> Any:
        return self.first[key].value if key in self.first else None

    def text(self, key: str) -> str | None:
        value = self.value(key)
        return value if isinstance(value, str) else None

    def line(self, key: str) -> int | None:
        return self.first[key].line if key in self.first else None

    def time(self, key: str) -> float | None:
        return self.first[key].time_ms if key in self.first else None

    @property
    def valid(self) -> bool:
        return not errors_in(self.faults)

    @property
    def why_invalid(self) -> str:
        return errors_in(self.faults)[0].message

    @property
    def span(self) -> tuple[float, float]:
        """Return the times of run_start and run_stop in milliseconds. The log must have both."""
        return self.first["run_start"].time_ms, self.first["run_stop"].time_ms

    @property
    def minutes(self) -> float | None:
        return (self.span[1] - self.span[0]) / 60_000 if self.valid else None

    @property
    def clock_seconds(self) -> float | None:
        """Return the time from run_start to run_stop even if the run does not count, unless the log is in doubt."""
        if any(fault.code not in ("not-converged", "noncompliant") for fault in errors_in(self.faults)):
            return None
        return (self.span[1] - self.span[0]) / 1000

    @property
    def clock_minutes(self) -> float | None:
        return self.clock_seconds and self.clock_seconds / 60

    @property
    def state(self) -> str:
        if self.valid:
            return "valid"
        if RESUMED_RECORD in self.first:
            return "resumed"
        if any(fault.code == "not-converged" for fault in self.faults):
            return NOT_CONVERGED
        return "unfinished" if self.first and "run_stop" not in self.first else "invalid"

    @property
    def epochs_run(self) -> float | None:
        return self.curve[-1][0] if self.curve else None

    @property
    def benchmark(self) -> str | None:
        return self.text("submission_benchmark")

    @property
    def division(self) -> str | None:
        return self.text("submission_division")

    @property
    def seed(self) -> int | None:
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            return int(self.value("seed"))
        return None

    @property
    def logged_batch(self) -> int | None:
        return count(self.value("global_batch_size"))

    @property
    def batch(self) -> int | None:
        """Return the batch that convergence is judged at: the samples per update, if the log states them."""
        return count(self.value(EFFECTIVE_BATCH_RECORD)) or self.logged_batch

    @property
    def rival_batch(self) -> int | None:
        """Return the other way to read the batch of a log with accumulation, which global_batch_size may leave out."""
        if EFFECTIVE_BATCH_RECORD in self.first or not self.logged_batch:
            return self.logged_batch
        return self.logged_batch * (count(self.value("gradient_accumulation_frequency")) or 1)

    @property
    def settings(self) -> dict[str, str]:
        """Return the logged hyperparameters, to the digits that survive single precision."""
        return {key: _plain(record.value) for key, record in self.first.items() if _SETTING.match(key)}

    @property
    def units(self) -> int | None:
        """Return the logged number of accelerators, or of nodes where there are none."""
        nodes, accelerators = count(self.value("number_of_nodes")), count(self.value("accelerators_per_node"))
        return nodes * max(1, accelerators) if nodes and accelerators is not None else None

    @functools.cached_property
    def eligibility(self) -> dict[str, Any]:
        """Return the record in which this suite says whether the run is official. Other people's logs have none."""
        return _own_record(self.value(RUN_RECORD), self.path)

    @property
    def base(self) -> str | None:
        """Return the benchmark that, by the log, a plug-in derives from."""
        stated = self.eligibility.get("base")
        return stated if isinstance(stated, str) and re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]*", stated) else None

    @property
    def rules(self) -> BenchmarkRules | None:
        """Return the benchmark's rules. For a plug-in that is not installed here, the log states them."""
        return (
            None if self.benchmark is None else rules_of(self.benchmark) or _stated_rules(self.eligibility.get("rules"))
        )

    @property
    def deviations(self) -> list[Reason]:
        found, stated = [], self.eligibility
        if stated and stated.get("official") is not True:
            found = reasons.read_all(stated.get("deviations")) or [Reason(Deviation.OTHER, "its log says so")]
        if RESUMED_RECORD in self.first:
            found.append(Reason(Deviation.RESUMED, "the run was resumed"))
        if not found and self.benchmark is not None and self.benchmark not in OFFICIAL:
            found.append(Reason(Deviation.NOT_MLPERF, "it is not an MLPerf HPC benchmark"))
        return found

    @property
    def unofficial_because(self) -> list[str]:
        return reasons.texts(self.deviations)

    @property
    def band(self) -> Band | None:
        """Return the course of the published runs at this run's batch, if it trained on the official data."""
        if any(reason.code in DATA_DEVIATIONS for reason in self.deviations):
            return None
        benchmark = str(self.base or self.benchmark)
        if rules := OFFICIAL.get(benchmark):
            for key, whole in (("train_samples", rules.train_samples), ("eval_samples", rules.eval_samples)):
                if whole and count(self.value(key)) not in (None, whole):
                    return None
        return band_of(benchmark, self.batch if EFFECTIVE_BATCH_RECORD in self.first else self.rival_batch)

    @property
    def pace(self) -> str | None:
        """Say how the run compares with the published ones. An epoch that max_steps may have cut short is left out."""
        curve = self.curve[:-1] if reasons.find(self.deviations, Deviation.MAX_STEPS) else self.curve
        return self.band.judge(curve) if self.band else None

    def document(self) -> dict[str, Any]:
        return {
            "log": self.name,
            "valid": self.valid,
            "converged": self.epochs is not None,
            "compliant": self.compliant,
            "minutes": self.minutes,
            "clock_minutes": self.clock_minutes,
            "epochs": self.epochs,
            "epochs_run": self.epochs_run,
            "pace": self.pace,
            "quality": self.quality,
            "seed": self.seed,
            **self.usage.document(),
            "mlperf_power_joules": self.mlperf_power_joules,
        }


def _judge_convergence(run: Run, records: Sequence[Record], target: Target) -> None:
    stop = run.first.get("run_stop")
    if RESUMED_RECORD in run.first:  # it has no time, but its last attempt says how far it came
        latest = next(record for record in reversed(records) if record.key in (RESUMED_RECORD, "run_stop"))
        stop = latest if latest.key == "run_stop" else None
    measured = [record for record in records[: stop.order if stop else None] if record.key == target.key]
    qualities = [quality for record in measured if (quality := number(record.value)) is not None]
    run.quality = qualities[-1] if qualities else None
    points = ((number(record.about("epoch_num")), number(record.value)) for record in measured)
    run.curve = sorted({epoch: value for epoch, value in points if epoch is not None and value is not None}.items())
    if stop is None:
        return
    epochs = number(measured[-1].about("epoch_num")) if measured else None
    if not any(map(target.met_by, qualities)):
        last = "none is logged" if run.quality is None else f"the last is {run.quality:g}"
        cause = f"no {target.key} before run_stop meets the target, {target}; {last}"
    elif stop.about("status") != "success":
        cause = f"run_stop has status {stop.about('status')!r}, although the target was met"
    elif epochs is None or not 0 <= epochs < 2**53:
        cause = f"the last {target.key} has no usable epoch_num"
    else:
        run.epochs = round(epochs, 3)
        return
    run.faults.append(Finding("not-converged", f"the run did not converge: {cause}", run.path, stop.line))


def _target(run: Run, records: Sequence[Record], usual: Target) -> Target:
    """Return the target that the run was last given. Only a run that calls itself unofficial may have its own."""
    if not run.deviations:
        return usual
    last = {record.key: record for record in records}
    stated = _own_record(last[RUN_RECORD].value, run.path) if RUN_RECORD in last else {}
    deviation = reasons.find(reasons.read_all(stated.get("deviations")), Deviation.TARGET)
    own = number(deviation and deviation.value)
    if "target_accuracy_reached" in last and RESUMED_RECORD not in last:  # it has more digits than an older record
        own = number(last["target_accuracy_reached"].value)
    return usual if own is None else dataclasses.replace(usual, value=own)


def read_run(path: Path, name: str, rule_set: str) -> Run:
    records, faults = logs.read(path)
    damage = of_damage(faults, path)
    run = Run(path, name, {record.key: record for record in reversed(records)}, list(damage))
    if not records:
        return run
    events = list(dict.fromkeys((record.time_ms, record.key) for record in records))
    run.fingerprint = hashlib.blake2b(repr((run.seed, events)).encode(), digest_size=16).digest()
    # That of a resumed run's last attempt covers them all.
    latest = next((record for record in reversed(records) if record.key in (USAGE_RECORD, "run_start")), None)
    run.usage = Usage.read(_own_record(latest and latest.value, path, versions.USAGE_RECORD))
    if fault := timeline.fault(records, run.first, path):
        run.faults.append(fault)

    rules = run.rules
    if rules is None:
        said = "the log names no benchmark" if run.benchmark is None else f"{run.benchmark!r} is not a known benchmark"
        run.faults.append(Finding("unknown-benchmark", said, path, run.line("submission_benchmark")))
        return run
    run.target = _target(run, records, rules.target)
    _judge_convergence(run, records, run.target)

    if run.benchmark in OFFICIAL:
        complaints = mlcommons.compliance(records, rule_set, path)
        run.compliant = not complaints and not errors_in(damage)
        if run.valid:  # otherwise the checker would only repeat the cause, at length
            # A trial on generated data gets its time, under the label that it gave itself.
            run.faults += regraded(complaints, "warning") if run.unofficial_because else complaints
    return run


def one_for_all(
    code: str, runs: Sequence[Run], key: str, message: str, severity: Severity = "warning"
) -> list[Finding]:
    """Report a fault that several logs share as one finding, placed at the first of them."""
    if not runs:
        return []
    others = f" (and in {len(runs) - 1} more)" if len(runs) > 1 else ""
    return [Finding(code, f"{message}{others}", runs[0].path, runs[0].line(key), severity)]
