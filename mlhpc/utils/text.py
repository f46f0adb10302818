"""Numbers as people read them. Whatever is not a finite number shows as a dash."""

import math
import re
from typing import Any

from mlhpc.utils import values

ABSENT = "\N{EN DASH}"
FILTERS = ("number", "duration", "percent", "size", "energy", "counted")
_SPACE = "\N{NO-BREAK SPACE}"
# Control characters, halves of surrogate pairs (from file names that are not UTF-8) and overrides of text direction.
_ILLEGIBLE = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069]")


def legible(text: str) -> str:
    return _ILLEGIBLE.sub("\N{REPLACEMENT CHARACTER}", text)


def number(value: Any, digits: int = 4) -> str:
    """At least `digits` significant digits, less trailing zeros: 0.1235, 495.7, 82,944."""
    known = values.number(value)
    if known is None:
        return ABSENT
    if known == 0:
        return "0"
    if not 1e-5 <= abs(known) < 1e15:
        return f"{known:.{digits}g}"
    text = f"{known:,.{max(0, digits - 1 - math.floor(math.log10(abs(known))))}f}"
    return text.rstrip("0").rstrip(".") if "." in text else text


def _in_units(value: Any, units: dict[str, float], digits: int, switch: float = 0.9995) -> str:
    """In the largest unit of which there are `switch` or more."""
    known = values.number(value)
    if known is None:
        return ABSENT
    unit = max((name for name in units if abs(known) >= switch * units[name]), key=units.__getitem__, default=None)
    unit = unit or next(iter(units))
    return f"{number(known / units[unit], digits)}{_SPACE}{unit}"


def duration(seconds: Any, digits: int = 3) -> str:
    if 0 < abs(values.number(seconds) or 0) < 0.9995:
        return _in_units(seconds, {"ms": 1e-3}, digits)
    return _in_units(seconds, {"s": 1, "min": 60, "h": 3600}, digits, switch=2)


def size(count: Any, digits: int = 3) -> str:
    """Of bytes."""
    return _in_units(count, {"B": 1, "kB": 1e3, "MB": 1e6, "GB": 1e9, "TB": 1e12, "PB": 1e15}, digits)


def energy(joules: Any, digits: int = 3) -> str:
    return _in_units(joules, {"J": 1, "kJ": 1e3, "MJ": 1e6, "GJ": 1e9}, digits)


def percent(share: Any) -> str:
    """Of a share of 1."""
    known = values.number(share)
    if known is None:
        return ABSENT
    return f"{known:.1%}" if 0 < abs(known) < 0.0995 or 0.995 <= known < 1 else f"{known:,.0%}"


def counted(count: Any, noun: str, plural: str = "") -> str:
    """1 run, 2 runs."""
    return f"{number(count)} {noun if count == 1 else plural or noun + 's'}"
