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


def suggest(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown word: its nearest match, or else every choice."""
    choices = list(known)
    nearest = difflib.get_close_matches(word.lower(), [choice.lower() for choice in choices], n=1)
    if nearest:
        return f"did you mean {next(choice for choice in choices if choice.lower() == nearest[0])}?"
    return f"choose from {', '.join(choices)}"
