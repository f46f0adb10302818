"""Finding the largest count that holds a utilisation, in few trials."""

from collections.abc import Callable

_SATURATED = 0.95  # below this, the accelerators take all that the storage gives
_CLOSE = 0.03  # trials that differ by less cannot be told apart
_ESTIMATES = 4  # then bisect, for storage whose rate changes with the load


def largest(utilisation: Callable[[int], float], required: float, most: int) -> int:
    """Return the largest count from 1 to `most` that holds, or 0 if even 1 is too many."""
    holds, fails, count, estimates = 0, most + 1, 1, 0
    while True:
        reached = utilisation(count)
        holds, fails = (count, fails) if reached >= required else (holds, count)
        bracketed = fails <= most
        if fails - holds <= max(1, _CLOSE * holds * bracketed):
            return holds
        if reached < max(_SATURATED, required) and estimates < _ESTIMATES:
            count, estimates = int(count * reached / required), estimates + 1
        else:
            count = (holds + fails) // 2 if bracketed else 2 * count
        count = min(max(count, holds + 1), fails - 1)
