"""A checked result, with all that the page says of it and of each of its runs."""

import contextlib
import statistics
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from mlhpc.errors import InputError
from mlhpc.formats import logs, reasons
from mlhpc.formats.mllog import RESUMED_RECORD
from mlhpc.formats.reasons import DATA_DEVIATIONS, Deviation
from mlhpc.formats.redaction import Redactor
from mlhpc.formats.run_folder import RunFolder
from mlhpc.report.results import traces
from mlhpc.report.results.traces import RunTrace
from mlhpc.rules import OFFICIAL, QUALITY_KEYS, Target, epoch_unit, title_of
from mlhpc.submission import Result
from mlhpc.submission import system as description
from mlhpc.submission.reading.records import StoredRun, record_of
from mlhpc.submission.reading.run import NOT_CONVERGED, Run
from mlhpc.submission.scoring.result import Throughput
from mlhpc.submission.scoring.score import commonest
from mlhpc.utils.values import count, number

_METRICS = {"tts": "time to solution", "throughput": "throughput", "run": "single run", None: "runs"}


def median(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.median(known) if known else None


def _flat(settings: Mapping[Any, Any], prefix: str = "", depth: int = 3) -> Iterator[tuple[str, str]]:
    for key, value in settings.items():
        if isinstance(value, Mapping) and depth:
            yield from _flat(value, f"{prefix}{key}.", depth - 1)
        elif value is not None:
            yield f"{prefix}{key}", str(value).replace("'", "") if isinstance(value, list | dict) else str(value)


@dataclass
class RunView:
    """One of a result's runs."""

    run: Run
    name: str
    trace: RunTrace
    record: StoredRun | None
    pruned: bool
    counted: bool
    hosts: str = ""

    @cached_property
    def epochs(self) -> float | None:
        """Return the epochs to the target. A resumed run has no time, but it may well have got there."""
        if RESUMED_RECORD not in self.run.first:
            return self.run.epochs
        target, quality = self.run.target, self.quality
        return self.epochs_run if target and quality is not None and target.met_by(quality) else None

    @property
    def quality(self) -> float | None:
        return self.trace.points[-1].quality if self.trace.points else None

    @property
    def seconds(self) -> float | None:
        """Return the time on the clock, whether the run counts or not."""
        return self.trace.seconds(*traces.TIMED) if self.trace.span else None

    @property
    def epochs_run(self) -> float | None:
        return self.trace.points[-1].epoch if self.trace.points else None

    @property
    def epoch_seconds(self) -> float | None:
        return self.trace.seconds(traces.TRAINING, traces.EVALUATION) / self.epochs_run if self.epochs_run else None

    @property
    def state(self) -> tuple[str, str]:
        """Return the run's state in a word or two, and the tone of its badge."""
        if self.run.valid:
            return ("pruned", "warn") if self.pruned else ("valid", "good") if self.counted else ("not scored", "")
        tone = "warn" if self.run.state == "resumed" else "bad"
        return f"pruned, {self.run.state}" if self.pruned else self.run.state, tone

    @property
    def ending(self) -> str | None:
        """Say why one of our own runs stopped short of its target."""
        result = self.record.result if self.record else {}
        if self.record is None or not result.get("reason") or result.get("status") == "success":
            return None
        home = self.record.folder  # in a launch, this is runs/<i>
        return Redactor.of_folders(home, home.parent.parent).message(str(result["reason"]))

    @cached_property
    def _metrics(self) -> list[dict[str, Any]]:
        return RunFolder(self.record.folder).read_metrics() if self.record else []

    def metric_curve(self, key: str) -> list[tuple[float, float]]:
        """Return one figure of the run's metrics.jsonl by epoch."""
        points = ((number(line.get("epoch")), number(line.get(key))) for line in self._metrics)
        return [(epoch, value) for epoch, value in points if epoch is not None and value is not None]

    @property
    def train_loss(self) -> Any:
        return self._metrics[-1].get("train_loss") if self._metrics else None

    @property
    def learning_rate(self) -> Any:
        return self._metrics[-1].get("lr") if self._metrics else None

    @property
    def data_wait_seconds(self) -> float:
        return sum(seconds for _, seconds in self.metric_curve("data_wait_seconds"))


@dataclass
class ResultView:
    result: Result
    members: list[RunView]
    target: Target | None
    lost: list[dict[str, Any]] = field(default_factory=list)  # a launch's instances that did not succeed
    whole_check: bool = True
    name: str = ""
    anchor: str = ""
    point: str = ""  # its settings, if it is a point of a sweep
    variant: str = ""  # the settings that tell an exploratory result from the others on the page

    @cached_property
    def is_exploratory(self) -> bool:
        """Tell whether these are runs of this suite that were not made to be submitted."""
        result = self.result
        if self.point:
            return True
        if result.folder.organisation or not any(run.eligibility for run in result.runs):
            return False
        if result.division == "closed":  # as any run on one's own data is by default
            return result.folder.is_one_log and self.header("submission_org") is None
        return result.folder.is_one_log or bool(result.deviations) or self.header("submission_org") is None

    @property
    def benchmark(self) -> str:
        return title_of(self.result.benchmark or "Unknown benchmark")

    @property
    def metric(self) -> str:
        return _METRICS[self.result.folder.metric]

    @property
    def epoch_unit(self) -> str:
        return epoch_unit(self.result.benchmark)

    @property
    def is_throughput(self) -> bool:
        return isinstance(self.result.figures, Throughput)

    @property
    def typical(self) -> list[RunView]:
        """Return the runs that stand for the result: the scored ones, or all if none is."""
        return [member for member in self.members if member.counted and member.run.valid] or self.members

    def usual(self, key: str) -> int | None:
        return commonest(count(member.run.value(key)) for member in self.members)

    def header(self, key: str) -> str | None:
        text = commonest(member.run.text(key) for member in self.members)
        return None if text == "unspecified" or description.is_placeholder(text) else text

    def described(self, key: str) -> str | None:
        value = (self.result.folder.system or {}).get(key)
        return None if description.is_blank(value) or str(value).upper() in ("N/A", "NONE", "-") else str(value)

    @property
    def record(self) -> StoredRun | None:
        return next((member.record for member in self.members if member.record), None)

    def recorded(self, section: str, key: str) -> Any:
        return self.record.section(section).get(key) if self.record else None

    @property
    def organisation(self) -> str | None:
        return self.described("submitter") or self.header("submission_org")

    @property
    def system(self) -> str | None:
        return self.described("system_name") or self.header("submission_platform")

    @property
    def processor(self) -> str | None:
        return self.described("host_processor_model_name") or self.recorded("hardware", "processor")

    @property
    def accelerator(self) -> str | None:
        return self.described("accelerator_model_name") or self.recorded("hardware", "accelerator")

    @property
    def batch(self) -> int | None:
        return commonest(member.run.batch for member in self.members)

    @property
    def unit(self) -> str:
        """Name what the rules measure this system in."""
        described = count((self.result.folder.system or {}).get("accelerators_per_node"))
        return "accelerator" if (self.usual("accelerators_per_node") if described is None else described) else "node"

    @property
    def size(self) -> tuple[float | None, str]:
        """Return the size of one run, and its unit. Our own runs may share a node, so they count ranks."""
        figures = self.result.figures
        if any(member.run.eligibility for member in self.members):
            return self.usual("number_of_ranks"), "rank"
        stated = figures.S if isinstance(figures, Throughput) else figures.scale
        return stated or commonest(member.run.units for member in self.members), self.unit

    @property
    def minutes(self) -> float | None:
        """Return the score."""
        figures = self.result.figures
        if self.result.folder.is_one_log:
            return self.result.runs[0].minutes
        return figures.ttta_minutes if isinstance(figures, Throughput) else figures.tts_minutes

    @property
    def median_minutes(self) -> float | None:
        """Return the median time of the valid runs, which may be too few for a score."""
        return median(run.minutes for run in self.result.runs)

    @property
    def missed_minutes(self) -> float | None:
        """Return the median time of the runs that ended short of their target."""
        return median(run.clock_minutes for run in self.result.runs if run.state == NOT_CONVERGED)

    @property
    def epochs(self) -> float | None:
        return median(member.epochs for member in self.members if not member.pruned)

    @property
    def quality(self) -> float | None:
        return median(member.quality for member in self.typical)

    @cached_property
    def unofficial_because(self) -> list[str]:
        return self.result.unofficial_because

    @property
    def label(self) -> str:
        """Return the warning that goes beside an unofficial result wherever it appears."""
        if reasons.find(self.result.deviations, Deviation.GENERATED_DATA):
            return "generated data"
        return "unofficial" if self.unofficial_because else ""

    @property
    def data_deviations(self) -> tuple[tuple[Deviation, object], ...]:
        return tuple((reason.code, reason.value) for reason in self.result.deviations if reason.code in DATA_DEVIATIONS)

    @property
    def has_official_task(self) -> bool:
        """Tell whether the data and the target are the reference's, so that epochs can be compared."""
        rules = OFFICIAL.get(self.result.benchmark or "")
        return rules is not None and self.target == rules.target and not self.data_deviations

    @cached_property
    def config(self) -> dict[str, str]:
        """Return the settings of one of our own runs, by their dotted keys."""
        if self.record:
            with contextlib.suppress(InputError):
                return dict(_flat(Redactor().settings(self.record.settings())))
        return {}


def entry_of(result: Result, whole_check: bool) -> ResultView:
    instances, counted, members = result.folder.instances, {run.name for run in result.counted}, []
    hosts = {Path(str(one.get("log"))).name: one["hosts"] for one in instances if isinstance(one.get("hosts"), list)}
    for index, run in enumerate(result.runs + result.pruned):
        record = record_of(run, result.folder.path) if run.eligibility else None
        key = run.target.key if run.target else next((key for key in QUALITY_KEYS if key in run.first), None)
        name = run.name.removesuffix("/mllog.txt").rpartition("/")[2].removesuffix(".txt")
        where = [str(host) for host in hosts.get(run.path.name, [])]
        members.append(
            RunView(
                run,
                "this run" if name == "mllog" else name,
                traces.trace(logs.read(run.path)[0], key),
                record,
                pruned=index >= len(result.runs),
                counted=run.name in counted,
                hosts=", ".join(where) if len(where) <= 2 else f"{where[0]} and {len(where) - 1} more",
            )
        )
    target = commonest(member.run.target for member in members if member.run.benchmark == result.benchmark)
    lost = [instance for instance in instances if instance.get("status") != "success"]
    return ResultView(result, members, target, lost, whole_check)
