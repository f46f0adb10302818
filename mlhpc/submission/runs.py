"""One log, judged: what it says of its run, and whether that run counts."""

import contextlib
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mlhpc.core import registry
from mlhpc.core.mllog import EFFECTIVE_BATCH_RECORD, RESUMED_RECORD, RUN_RECORD
from mlhpc.errors import InputError
from mlhpc.rules import OFFICIAL, BenchmarkRules, Target
from mlhpc.submission import logs, official
from mlhpc.submission.findings import Finding, errors_in, regraded, warning
from mlhpc.submission.logs import Record, count, number

_MILESTONES = frozenset({"run_start", "epoch_start", "epoch_stop", "eval_start", "eval_stop", "run_stop"})
# Ranks on different nodes disagree a little about the time. A step back of a minute is no such disagreement.
_SKEW_MS, _JUMP_MS = 1_000, 60_000


def rules_of(benchmark: str | None) -> BenchmarkRules | None:
    if benchmark in OFFICIAL:
        return OFFICIAL[benchmark]
    return registry.find(benchmark).rules if benchmark in registry.names() else None


@dataclass
class Run:
    path: Path
    name: str  # its path within the results folder
    first: dict[str, Record]  # of each key
    faults: list[Finding] = field(default_factory=list)  # an error among them makes the run invalid
    compliant: bool = False  # by MLCommons' checker
    epochs: float | None = None  # to converge; None if it did not
    quality: float | None = None  # the last before run_stop
    fingerprint: bytes = b""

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
        """Of a valid run, in milliseconds."""
        return self.first["run_start"].time_ms, self.first["run_stop"].time_ms

    @property
    def minutes(self) -> float | None:
        return (self.span[1] - self.span[0]) / 60_000 if self.valid else None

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
    def effective_batch(self) -> int | None:
        """Samples per optimiser update. DeepCAM's reference leaves accumulation out of global_batch_size."""
        accumulation = count(self.value("gradient_accumulation_frequency")) or 1
        return count(self.value(EFFECTIVE_BATCH_RECORD)) or (self.logged_batch or 0) * accumulation or None

    @property
    def units(self) -> int | None:
        """The logged size: accelerators, or nodes where there are none."""
        nodes, accelerators = count(self.value("number_of_nodes")), count(self.value("accelerators_per_node"))
        return nodes * max(1, accelerators) if nodes and accelerators is not None else None

    @property
    def standing(self) -> dict[str, Any]:
        """This suite's own record; empty in other people's logs."""
        value = self.value(RUN_RECORD)
        return value if isinstance(value, dict) else {}

    @property
    def unofficial_because(self) -> list[str]:
        reasons = []
        if self.standing and self.standing.get("official") is not True:
            given = self.standing.get("reasons")
            reasons = [str(reason) for reason in given] if isinstance(given, list) and given else ["its log says so"]
        if RESUMED_RECORD in self.first:
            reasons.append("the run was resumed")
        if not reasons and self.benchmark is not None and self.benchmark not in OFFICIAL:
            reasons.append("it is not an MLPerf HPC benchmark")
        return reasons

    def document(self) -> dict[str, Any]:
        return {
            "log": self.name,
            "valid": self.valid,
            "converged": self.epochs is not None,
            "compliant": self.compliant,
            "minutes": self.minutes,
            "epochs": self.epochs,
            "quality": self.quality,
            "seed": self.seed,
        }


def _second_run(run: Run, records: Sequence[Record]) -> Record | None:
    """A further run_start is a new run, and not another rank's echo, after a new init_start or the first run's end."""
    start, stop = run.first.get("run_start"), run.first.get("run_stop")
    initialised_again = False
    for record in records:
        if start is None or record.line <= start.line:
            continue
        initialised_again |= record.key == "init_start"
        after_stop = stop is not None and record.line > stop.line and abs(record.time_ms - start.time_ms) > _SKEW_MS
        if record.key == "run_start" and (initialised_again or after_stop):
            return record
    return None


def _clock_faults(run: Run, records: Sequence[Record]) -> Iterator[Finding]:
    start, stop = run.first["run_start"], run.first["run_stop"]
    if stop.time_ms <= start.time_ms:
        seconds = (start.time_ms - stop.time_ms) / 1000
        message = f"the clock runs backwards or stands still: run_stop is {seconds:g} s before run_start"
        yield Finding("clock-backwards", message, run.path, stop.line)
        return
    milestones: dict[tuple[str, float | None], Record] = {}
    for record in records:
        if record.key in _MILESTONES and start.line <= record.line <= stop.line:
            milestones.setdefault((record.key, number(record.about("epoch_num"))), record)
    ordered = list(milestones.values())
    steps = [(before.time_ms - after.time_ms, after.line) for before, after in zip(ordered, ordered[1:], strict=False)]
    back, line = max(steps, default=(0, 0))
    if back > _SKEW_MS:
        message = f"the clock runs backwards by {back / 1000:g} s, so the run may have taken that much longer"
        yield Finding("clock-backwards", message, run.path, line, "error" if back > _JUMP_MS else "warning")


def _shape_faults(run: Run, records: Sequence[Record]) -> Iterator[Finding]:
    if RESUMED_RECORD in run.first:
        yield Finding("resumed", "the run was resumed, so it has no valid time", run.path, run.line(RESUMED_RECORD))
    elif second := _second_run(run, records):
        yield Finding("multiple-runs", "a second run starts here, in the same file", run.path, second.line)
    elif "run_stop" not in run.first:
        message = "the log is cut short: it has no run_stop, so the run crashed or is still going"
        yield Finding("log-truncated", message, run.path, records[-1].line)
    elif "run_start" not in run.first:
        yield Finding("log-truncated", "the log's beginning is cut off: it has no run_start", run.path, records[0].line)
    else:
        yield from _clock_faults(run, records)


def _judge_convergence(run: Run, records: Sequence[Record], target: Target) -> None:
    stop = run.first.get("run_stop")
    measured = [record for record in records if record.key == target.key and (stop is None or record.line < stop.line)]
    qualities = [quality for record in measured if (quality := number(record.value)) is not None]
    run.quality = qualities[-1] if qualities else None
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


def _target(run: Run, rules: BenchmarkRules) -> Target:
    """The benchmark's target, unless the run calls itself unofficial and states its own."""
    own = number(run.standing.get("target")) if run.unofficial_because else None
    return rules.target if own is None else Target(**{**vars(rules.target), "value": own})


def read_run(path: Path, name: str, rule_set: str) -> Run:
    records, damage = logs.read(path)
    run = Run(path, name, {record.key: record for record in reversed(records)}, list(damage))
    if not records:
        return run
    timeline = [(record.time_ms, record.key) for record in records]
    run.fingerprint = hashlib.blake2b(repr((run.seed, timeline)).encode(), digest_size=16).digest()
    run.faults += _shape_faults(run, records)

    try:
        rules = rules_of(run.benchmark)
    except InputError:  # a plug-in that does not load
        rules = None
    if rules is None:
        said = "the log names no benchmark" if run.benchmark is None else f"{run.benchmark!r} is not a known benchmark"
        run.faults.append(Finding("unknown-benchmark", said, path, run.line("submission_benchmark")))
        return run
    _judge_convergence(run, records, _target(run, rules))

    if run.benchmark in OFFICIAL:
        complaints = official.compliance(records, rule_set, path)
        run.compliant = not complaints and not errors_in(damage)
        if run.valid:  # otherwise the checker would only repeat the cause, at length
            # A trial on generated data gets its time, under the label that it gave itself.
            run.faults += regraded(complaints, "warning") if run.unofficial_because else complaints
    return run


def one_for_all(code: str, runs: Sequence[Run], key: str, message: str) -> list[Finding]:
    """One warning for a fault that several logs share, placed at the first of them."""
    if not runs:
        return []
    others = f" (and in {len(runs) - 1} more)" if len(runs) > 1 else ""
    return [warning(code, f"{message}{others}", runs[0].path, runs[0].line(key))]
