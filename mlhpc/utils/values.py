"""Numbers out of files that anyone may have written."""

import math
from typing import Any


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
