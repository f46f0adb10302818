"""One run's MLPerf Power logs, summed as MLCommons' summariser sums them."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from mlhpc.formats import logs
from mlhpc.formats.logs import Record
from mlhpc.submission.findings import Finding, errors_in, of_damage, warning
from mlhpc.utils.values import number

_START, _READING, _STOP = "power_measurement_start", "power_reading", "power_measurement_stop"
_EFFICIENCY, _SWITCH = "conversion_eff", "interconnect_power_est"
_FEWEST_READINGS = 60
_SLACK_MS = 2_000  # a meter has its own clock, and reads once a second


class Unusable(Exception):
    def __init__(self, message: str, file: Path, line: int | None = None) -> None:
        self.finding = warning("power-invalid", message, file, line)


class Measured(NamedTuple):
    joules: float
    files: tuple[int, int]  # of nodes, and of switches
    doubts: list[Finding]


def _records(path: Path) -> list[Record]:
    records, damage = logs.read(path)
    if faults := errors_in(of_damage(damage, path)):
        raise Unusable(faults[0].message, path, faults[0].line)
    return records


def _watts(record: Record, path: Path) -> float:
    watts = number(record.value)
    if watts is None or not 0 <= watts < 1e12:
        raise Unusable(f"{record.key} is {record.value!r:.40}, not a number of watts", path, record.line)
    return watts


def _efficiency(records: Sequence[Record], path: Path) -> float:
    record = next((record for record in reversed(records) if record.key == _EFFICIENCY), None)
    if record is None:
        return 1.0
    share = number(record.value)
    if share is None or not 0 < share <= 1:
        raise Unusable(f"{_EFFICIENCY} is {record.value!r:.40}, not above 0 and at most 1", path, record.line)
    return share


def _node_watts(path: Path, span: tuple[float, float]) -> tuple[float, str | None]:
    """Return a node's mean power, and how its log falls short of the rules. A reading covers the time before it."""
    records = sorted(_records(path), key=lambda record: record.time_ms)
    keys = [record.key for record in records]
    if len({record.time_ms for record in records if record.key == _START}) != 1:
        raise Unusable(f"the log has {'more than one' if _START in keys else 'no'} {_START}", path)
    first, last = keys.index(_START), keys.index(_STOP) if _STOP in keys else None
    readings = [record for record in records[first:last] if record.key == _READING]
    times = [records[first].time_ms, *(record.time_ms for record in readings)]
    began, ended = times[0], max((r.time_ms for r in records if r.key == _STOP), default=times[-1])
    millijoules = math.fsum(_watts(r, path) * (r.time_ms - before) for r, before in zip(readings, times, strict=False))
    if not millijoules:
        raise Unusable(f"no {_READING} above 0 lies between the measurement's start and stop", path)
    doubt = None
    if last is None:
        doubt = f"the log has no {_STOP}, so its last reading is taken for the end"
    elif began > span[0] + _SLACK_MS or times[-1] < span[1] - _SLACK_MS:
        doubt = "the readings do not cover the run from run_start to run_stop"
    elif len(readings) < max(_FEWEST_READINGS, 0.95 * (ended - began) / 1000):
        doubt = f"the log has {len(readings)} readings in {(ended - began) / 1000:.0f} s"
    return _efficiency(records, path) * millijoules / (ended - began), doubt


def _switch_watts(path: Path) -> float:
    """Return a switch's first estimate, times the efficiency that precedes it."""
    records = _records(path)
    estimate = next((record for record in records if record.key == _SWITCH), None)
    if estimate is None:
        raise Unusable(f"the log has no {_SWITCH}", path)
    return _efficiency(records[: estimate.order], path) * _watts(estimate, path)


def measure(folder: Path, span: tuple[float, float]) -> Measured:
    """Sum the energy of the run with this span, which is in milliseconds. Raises `Unusable`."""
    nodes, switches = (sorted(folder.glob(pattern)) for pattern in ("node_*.txt", "sw_*.txt"))
    if not nodes:
        raise Unusable("this run has no power log named node_<j>.txt", folder)
    means = {path: _node_watts(path, span) for path in nodes}
    watts = math.fsum([*(mean for mean, _ in means.values()), *map(_switch_watts, switches)])
    doubts = [warning("power-sparse", doubt, path) for path, (_, doubt) in means.items() if doubt]
    return Measured(watts * (span[1] - span[0]) / 1000, (len(nodes), len(switches)), doubts)
