"""The course of one run, from its log: quality as it went, and what each second was spent on."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from mlhpc.formats.logs import Record
from mlhpc.formats.mllog import RESUMED_RECORD
from mlhpc.utils.values import number

START_UP, EARLY_STAGING, WAITING = "Start-up", "Staging before the clock", "Waiting for other instances"
STAGING, TRAINING, EVALUATION, SAVING, OTHER = "Staging", "Training", "Evaluation", "Checkpoints", "Other"
UNTIMED = (START_UP, EARLY_STAGING, WAITING)
TIMED = (STAGING, TRAINING, EVALUATION, SAVING, OTHER)
_EDGES = {f"{span}_{edge}" for span in ("staging", "epoch", "eval", "save") for edge in ("start", "stop")}


class Point(NamedTuple):
    epoch: float | None
    seconds: float | None  # on the clock
    quality: float


@dataclass
class RunTrace:
    points: list[Point] = field(default_factory=list)
    phases: Counter[str] = field(default_factory=Counter)  # milliseconds
    span: tuple[float, float] | None = None  # Unix milliseconds; a run that never stopped ends with its last record

    def seconds(self, *phases: str) -> float:
        return sum(self.phases[phase] for phase in phases) / 1000


def _attempts(records: Sequence[Record]) -> list[list[Record]]:
    """Split a resumed run's log into its attempts, each from its own init_start."""
    resumed = any(record.key == RESUMED_RECORD for record in records)
    attempts: list[list[Record]] = [[]]
    for record in records:
        if resumed and record.key == "init_start" and attempts[-1]:
            attempts.append([])
        attempts[-1].append(record)
    return attempts


def _edges(records: Sequence[Record]) -> list[Record]:
    """Return the starts and stops of the phases in order of time, without other ranks' echoes."""
    firsts: dict[object, Record] = {}
    for record in records:
        if record.key in _EDGES:
            epoch, step = number(record.about("epoch_num")), number(record.about("step_num"))
            counted = epoch is not None or record.key.startswith("staging")
            firsts.setdefault((record.key, epoch, step) if counted else record.order, record)
    return sorted(firsts.values(), key=lambda record: record.time_ms)


def _phase(under_way: dict[str, float | None]) -> str:
    """Name the phase from the open spans. An evaluation of an earlier epoch overlaps training and counts as that."""
    if "staging" in under_way or "save" in under_way:
        return STAGING if "staging" in under_way else SAVING
    if "eval" in under_way and under_way["eval"] in (None, under_way.get("epoch", under_way["eval"])):
        return EVALUATION
    return TRAINING if "epoch" in under_way else OTHER


def _spend(records: Sequence[Record], began: float, start: float, stop: float) -> Counter[str]:
    spent: Counter[str] = Counter()
    under_way: dict[str, float | None] = {}
    now = began

    def advance(to: float) -> None:
        nonlocal now
        to, phase = min(max(to, now), stop), _phase(under_way)
        spent[EARLY_STAGING if phase == STAGING else START_UP] += round(max(0, min(to, start) - now))
        spent[phase] += round(max(0, to - max(now, start)))
        now = to

    for record in _edges(records):
        advance(record.time_ms)
        span, _, edge = record.key.partition("_")
        if edge == "start":
            under_way[span] = number(record.about("epoch_num"))
        else:
            under_way.pop(span, None)
        if record.key == "staging_stop":
            waited = round(min(1000 * max(0, number(record.about("waited_seconds")) or 0), spent[EARLY_STAGING]))
            spent.update({WAITING: waited, EARLY_STAGING: -waited})
    advance(stop)
    return spent


def trace(records: Sequence[Record], quality_key: str | None) -> RunTrace:
    made, points = RunTrace(), dict[object, Point]()
    for attempt in _attempts(records) if records else []:
        first = {record.key: record for record in reversed(attempt)}
        started, stopped = first.get("run_start"), first.get("run_stop")
        stop = stopped.time_ms if stopped else max(record.time_ms for record in attempt)
        start = started.time_ms if started else stop
        timed = started is not None and start <= stop
        measured: dict[object, Point] = {}
        for record in attempt[: attempt.index(stopped)] if stopped else attempt:
            if record.key == quality_key and (quality := number(record.value)) is not None:
                epoch = number(record.about("epoch_num"))
                seconds = made.seconds(*TIMED) + max(0, record.time_ms - start) / 1000 if timed else None
                measured.setdefault(record.order if epoch is None else (epoch, quality), Point(epoch, seconds, quality))
        repeated = {point.epoch for point in measured.values()}  # a killed attempt may have gone past its checkpoint
        points = {key: point for key, point in points.items() if point.epoch not in repeated} | measured
        began = min(first["init_start"].time_ms, start) if "init_start" in first else start
        if timed or started is None:
            made.phases += _spend(attempt, began, start, stop)
        if timed:
            made.span = (made.span[0] if made.span else start, stop)
    made.points = list(points.values())
    return made
