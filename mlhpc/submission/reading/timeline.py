"""Whether a log's records tell of one whole run, on a clock that ran forwards."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path

from mlhpc.formats.logs import Record
from mlhpc.formats.mllog import RESUMED_RECORD
from mlhpc.rules import QUALITY_KEYS
from mlhpc.submission.findings import Finding, warning
from mlhpc.utils.values import number

_MILESTONES = frozenset({"run_start", "epoch_start", "epoch_stop", "eval_start", "eval_stop", "run_stop"})
# Ranks on different nodes disagree a little about the time. A minute is no such disagreement.
_SKEW_MS, _JUMP_MS = 1_000, 60_000


def _interleaved(records: Sequence[Record]) -> bool:
    """Tell whether two runs share the log. The ranks of one run may differ in seed, but not in quality or end."""
    if len({str(record.value) for record in records if record.key == "seed"}) < 2:
        return False
    stops = [record.time_ms for record in records if record.key == "run_stop"]
    qualities = {(str(one.about("epoch_num")), str(one.value)) for one in records if one.key in QUALITY_KEYS}
    return len(dict(qualities)) < len(qualities) or max(stops, default=0) - min(stops, default=0) > _JUMP_MS


def _second_run(records: Sequence[Record], start: Record, stop: Record | None) -> Record | None:
    """Find where another run begins. A repeated run_start may be only another rank's echo."""
    later = [record for record in records if record.key in ("init_start", "run_start") and record.order > start.order]
    for record in later:
        after_the_end = stop is not None and record.order > stop.order
        if record.key == "init_start" or (after_the_end and abs(record.time_ms - start.time_ms) > _SKEW_MS):
            return record
    return later[0] if later and _interleaved(records) else None


def _clock_fault(records: Sequence[Record], start: Record, stop: Record, path: Path) -> Finding | None:
    if stop.time_ms <= start.time_ms:
        seconds = (start.time_ms - stop.time_ms) / 1000
        message = f"the clock runs backwards or stands still: run_stop is {seconds:g} s before run_start"
        return Finding("clock-backwards", message, path, stop.line)
    milestones: dict[tuple[str, float | None], Record] = {}
    for record in records[start.order : stop.order + 1]:
        if record.key in _MILESTONES:
            milestones.setdefault((record.key, number(record.about("epoch_num"))), record)
    steps = [(before.time_ms - after.time_ms, after.line) for before, after in itertools.pairwise(milestones.values())]
    back, line = max(steps, default=(0, 0))
    if back <= _SKEW_MS:
        return None
    message = f"the clock runs backwards by {back / 1000:g} s"
    # Buffered output reorders records too, but it cannot stamp one outside the timed region.
    if any(not start.time_ms - _JUMP_MS <= r.time_ms <= stop.time_ms + _JUMP_MS for r in milestones.values()):
        return Finding("clock-backwards", f"{message}, so the run took longer than its log says", path, line)
    return warning("clock-backwards", f"{message}, so the run may have taken that much longer", path, line)


def fault(records: Sequence[Record], first: Mapping[str, Record], path: Path) -> Finding | None:
    """Say what keeps the log from giving one run's time. `first` has the first record of each key."""
    start, stop = first.get("run_start"), first.get("run_stop")
    if RESUMED_RECORD in first:
        return Finding("resumed", "the run was resumed, so it has no valid time", path, first[RESUMED_RECORD].line)
    if start and (second := _second_run(records, start, stop)):
        return Finding("multiple-runs", "a second run starts here, in the same file", path, second.line)
    if stop is None:
        message = "the log is cut short: it has no run_stop, so the run crashed or is still going"
        return Finding("log-truncated", message, path, records[-1].line)
    if start is None:
        return Finding("log-truncated", "the log's beginning is cut off: it has no run_start", path, records[0].line)
    return _clock_fault(records, start, stop, path)
