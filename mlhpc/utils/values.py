"""Numbers out of files that anyone may have written, and their spread."""

import math
import statistics
from collections.abc import Iterable
from typing import Any, NamedTuple


def number(value: Any) -> float | None:
    """Return a finite number or None. Logs and system descriptions may spell one as a string."""
    if isinstance(value, bool):
        return None
    try:
        parsed = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return parsed if math.isfinite(parsed) else None


def count(value: Any) -> int | None:
    parsed = number(value)
    return int(parsed) if parsed is not None and 0 <= parsed < 2**53 and parsed.is_integer() else None


class Spread(NamedTuple):
    mean: float | None
    deviation: float | None  # the sample's standard deviation, which needs two values

    @classmethod
    def of(cls, values: Iterable[Any]) -> "Spread":
        """Summarise those of the values that are finite numbers."""
        known = [value for value in map(number, values) if value is not None and abs(value) < 1e300]
        return cls(statistics.fmean(known) if known else None, statistics.stdev(known) if len(known) > 1 else None)
