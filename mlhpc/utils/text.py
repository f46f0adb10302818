"""Numbers, units, plurals and tables as people read them. Whatever is not a finite number shows as a dash."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from mlhpc.utils import values

ABSENT = "\N{EN DASH}"


def number(value: Any, digits: int = 4) -> str:
    """Format a number with at least `digits` significant digits and no trailing zeros: 0.1235, 495.7, 82,944."""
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
    """Format a value in the largest unit of which it holds at least `switch`. The units are in rising order."""
    known = values.number(value)
    if known is None:
        return ABSENT
    unit = next(iter(units))
    for name, amount in units.items():
        if abs(known) >= switch * amount:
            unit = name
    return f"{number(known / units[unit], digits)} {unit}"


def duration(seconds: Any, digits: int = 3) -> str:
    if 0 < abs(values.number(seconds) or 0) < 0.9995:
        return _in_units(seconds, {"ms": 1e-3}, digits)
    return _in_units(seconds, {"s": 1, "min": 60, "h": 3600}, digits, switch=2)


def byte_size(count: Any, digits: int = 3) -> str:
    return _in_units(count, {"B": 1, "kB": 1e3, "MB": 1e6, "GB": 1e9, "TB": 1e12, "PB": 1e15}, digits)


def energy(joules: Any, digits: int = 3) -> str:
    return _in_units(joules, {"J": 1, "kJ": 1e3, "MJ": 1e6, "GJ": 1e9}, digits)


def percent(share: Any) -> str:
    """Format a share of 1, with a decimal where it would otherwise round to one digit or to 100%."""
    known = values.number(share)
    if known is None:
        return ABSENT
    return f"{known:.1%}" if 0 < abs(known) < 0.0995 or 0.995 <= known < 1 else f"{known:,.0%}"


def counted(count: Any, noun: str, plural: str = "") -> str:
    """Put a count before its noun: 1 run, 2 runs. Give the `plural` where adding an s does not make it."""
    return f"{number(count)} {noun if count == 1 else plural or noun + 's'}"


def with_spread(spread: values.Spread, form: Callable[[Any, int], str] = number) -> str:
    """Format a mean and its standard deviation, such as 0.1235 ± 0.0042."""
    return f"{form(spread.mean, 4)} ± {form(spread.deviation, 2)}" if spread.deviation else form(spread.mean, 4)


def printable(text: str) -> str:
    """Escape whatever a terminal would act on, in text that comes from a log or a file's name."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def _cell(value: Any) -> str:
    if value is None:
        return "-"
    return f"{value:.6g}" if isinstance(value, float) else printable(str(value))


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """Lay out rows in aligned columns for a terminal."""
    cells = [list(header), *([_cell(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
