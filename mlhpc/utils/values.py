"""Numbers out of files that anyone may have written."""

import math
from typing import Any


def number(value: Any) -> float | None:
    """A finite number, which logs and system descriptions may spell as a string."""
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
