"""The test against reference convergence points (RCPs), with the numbers that MLCommons' checker keeps to itself."""

import functools
import importlib.resources
import itertools
import json
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mlhpc.rules import LATEST_RULES, OFFICIAL, epoch_unit
from mlhpc.submission.scoring.arithmetic import olympic_mean

_CONFIDENCE = 0.95
_TOLERANCE = 1e-4


class _Point(NamedTuple):
    batch: int
    mean: float
    deviation: float
    runs: int


class Reference(NamedTuple):
    match: str  # exact, interpolated, below_smallest
    mean: float
    limit: float


@dataclass(frozen=True)
class Verdict:
    verdict: str  # pass, fail
    reason: str
    batch_size: int | None = None
    match: str | None = None
    mean_epochs: float | None = None
    reference_mean: float | None = None
    min_epochs: float | None = None
    factor: float | None = None

    @property
    def passed(self) -> bool:
        return self.verdict == "pass"


def _between(low: _Point, high: _Point, batch: int, runs: int) -> _Point:
    def line(at_low: float, at_high: float) -> float:
        return (at_high - at_low) / (high.batch - low.batch) * (batch - low.batch) + at_low

    return _Point(batch, line(low.mean, high.mean), line(low.deviation, high.deviation), runs)


@functools.cache
def reference_runs(benchmark: str, rule_set: str) -> Mapping[int, Sequence[float]]:
    """Return the epochs of every reference run by rising batch size, even at sizes that the test leaves out."""
    file = importlib.resources.files("mlperf_logging") / "rcp_checker" / f"hpc_{rule_set}" / f"rcps_{benchmark}.json"
    return dict(sorted((entry["BS"], entry["Epochs to converge"]) for entry in json.loads(file.read_text()).values()))


@functools.cache
def _points(benchmark: str, rule_set: str) -> list[_Point]:
    """Return the shipped points, without those that a neighbour or a line between neighbours beats."""
    entries = reference_runs(benchmark, rule_set).items()
    points = [_Point(batch, olympic_mean(e), statistics.pstdev(e), len(e) - 2) for batch, e in entries]
    points = points[points.index(min(points, key=lambda point: point.mean)) :]
    kept = points[:1]
    for point, upper in itertools.pairwise(points[1:]):
        if point.mean <= _between(kept[-1], upper, point.batch, 0).mean:
            kept.append(point)
    return kept + points[1:][-1:]


def _limit(point: _Point, submitted: int) -> float:
    from scipy.special import stdtrit  # slow to import, and the open division does without

    if point.deviation == 0:
        return point.mean
    t = float(stdtrit(point.runs + submitted - 2, _CONFIDENCE))
    exact = point.mean - t * point.deviation * math.sqrt(1 / point.runs + 1 / submitted)
    # The official checker bisects. Pruning can end within its tolerance of the limit, so land where it lands.
    low, high = 0.0, point.mean
    while high - low > _TOLERANCE:
        middle = (low + high) / 2
        low, high = (low, middle) if middle > exact else (middle, high)
    return (low + high) / 2


def applies(benchmark: str | None, division: str | None, rule_set: str) -> bool:
    return division == "closed" and benchmark in OFFICIAL and rule_set in OFFICIAL[benchmark].rule_sets


def reference(benchmark: str, rule_set: str, batch: int) -> Reference | None:
    """Return the reference's mean epochs at a batch size and the fewest allowed, or None above the largest point."""
    points, runs = _points(benchmark, rule_set), OFFICIAL[benchmark].runs
    index = next((index for index, point in enumerate(points) if point.batch >= batch), None)
    if index is None:
        return None
    point, match = points[index], "exact"
    if point.batch != batch and index == 0:
        match = "below_smallest"
    elif point.batch != batch:
        point, match = _between(points[index - 1], point, batch, 2 * runs), "interpolated"
    return Reference(match, point.mean, _limit(point, runs - 2))


def has_convergence_point(benchmark: str, batch: int, rule_set: str = LATEST_RULES) -> bool:
    """Tell whether closed runs at this many samples per update can be judged, which needs a point at or above it."""
    return applies(benchmark, "closed", rule_set) and batch <= max(reference_runs(benchmark, rule_set))


def judge(benchmark: str, rule_set: str, batches: Sequence[int | None], epochs: Sequence[float | None]) -> Verdict:
    """Test runs, given each one's batch size and its epochs to converge (None if it did not)."""
    sizes = sorted({batch for batch in batches if batch})
    if len(sizes) != 1:
        return Verdict("fail", f"the logs have different batch sizes: {sizes}" if sizes else "no batch size is logged")
    batch = sizes[0]
    mean = olympic_mean(math.inf if value is None else value for value in epochs)
    known = mean if math.isfinite(mean) else None
    point = reference(benchmark, rule_set, batch)
    if point is None:
        largest = _points(benchmark, rule_set)[-1].batch
        reason = f"batch {batch} is above the largest reference point, {largest}; reference runs must be supplied"
        return Verdict("fail", reason, batch, "above_largest", known)
    if known is None:
        reason = f"{list(epochs).count(None)} runs did not converge"
        return Verdict("fail", reason, batch, point.match, None, point.mean, point.limit)
    reason = (
        f"{mean:.6g} {epoch_unit(benchmark)} on average at batch {batch}; the reference takes {point.mean:.6g}"
        f" ({point.match.replace('_', ' ')}) and the least allowed is {point.limit:.6g}"
    )
    factor = max(1.0, point.mean / mean) if mean > 0 else None
    return Verdict(
        "pass" if mean >= point.limit else "fail", reason, batch, point.match, mean, point.mean, point.limit, factor
    )
