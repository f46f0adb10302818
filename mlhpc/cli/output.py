"""Standard output holds a command's answer and nothing else."""

import contextlib
import json
import os
import sys
from collections.abc import Iterator
from typing import Any, TextIO

from mlhpc.utils.credentials import redact


class _PipeSafe:
    """A stream whose reader may leave, as after `| head`. The text is then lost, but not the command's exit status."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
            self._stream.flush()
        except BrokenPipeError:
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
        return len(text)


def _write_line(text: str, stream: TextIO) -> None:
    """Write once, so that the lines of several ranks do not run into each other."""
    _PipeSafe(stream).write(f"{text}\n")


def _reopen_closed_streams() -> None:
    """Point a stream that was closed, as by `>&-`, at nothing. Otherwise the next file opened would take its place."""
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:
            nowhere = os.open(os.devnull, os.O_RDWR)  # the lowest free descriptor
            os.set_inheritable(nowhere, True)
            setattr(sys, name, os.fdopen(nowhere, "r" if name == "stdin" else "w"))


class Output:
    def __init__(self) -> None:
        _reopen_closed_streams()
        self.wants_json = False
        self._stream: TextIO = sys.stdout

    @contextlib.contextmanager
    def reserved(self, wants_json: bool) -> Iterator[None]:
        """Send whatever libraries print, from Python or from C, to standard error."""
        self.wants_json = wants_json
        sys.stdout.flush()
        before, saved = self._stream, os.dup(1)
        if sys.stdout is sys.__stdout__:
            self._stream = os.fdopen(saved, "w", encoding=before.encoding, errors="backslashreplace", closefd=False)
        os.dup2(2, 1)
        errors: Any = _PipeSafe(sys.stderr)
        try:
            with contextlib.redirect_stdout(errors), contextlib.redirect_stderr(errors):
                yield
        finally:
            self._stream.flush()
            os.dup2(saved, 1)
            os.close(saved)
            self._stream = before

    def text(self, text: str) -> None:
        """Print text for people, which under --json goes to standard error."""
        _write_line(text, sys.stderr if self.wants_json else self._stream)

    def answer(self, document: Any, text: str) -> None:
        """Print the command's result: the document under --json, and otherwise the text."""
        _write_line(json.dumps(document, indent=2, allow_nan=False) if self.wants_json else text, self._stream)

    def error(self, message: str) -> None:
        _write_line(f"mlhpc: error: {redact(message)}", sys.stderr)
