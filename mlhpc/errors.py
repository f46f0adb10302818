"""The failures that a user is told about in words, with no traceback."""

import difflib
from collections.abc import Iterable
from pathlib import Path


class MlhpcError(Exception):
    """A failure whose message names its cause."""

    exit_status = 3


class InputError(MlhpcError):
    """Bad input. The message names the file or key, the cause and the remedy."""

    exit_status = 2
    path: Path | None = None  # of a damaged file


class RunError(MlhpcError):
    """A failure while running: a lost rank, a diverged loss, a full disk."""


def with_status(exit_status: int, message: str) -> MlhpcError:
    """Return the failure that ends a command with this status, which is 128 + N after signal N."""
    error = InputError(message) if exit_status == InputError.exit_status else RunError(message)
    error.exit_status = exit_status
    return error


def nearest(word: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    """Return the known word that is spelt most like this one, whatever the case, or None if none is near."""
    by_lower_case = {choice.lower(): choice for choice in known}
    matches = difflib.get_close_matches(word[:200].lower(), by_lower_case, n=1, cutoff=cutoff)
    return by_lower_case[matches[0]] if matches else None


def suggest(word: str, known: Iterable[str]) -> str:
    """Return the end of a message about an unknown word: its nearest match, or else every choice."""
    choices = list(known)
    meant = nearest(word, choices)
    return f"did you mean {meant}?" if meant else f"choose from {', '.join(choices)}"
