"""Standard output holds a command's answer and nothing else."""

import contextlib
import json
import os
import sys
from collections.abc import Iterator
from typing import Any, TextIO


class Output:
    def __init__(self) -> None:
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
        try:
            with contextlib.redirect_stdout(sys.stderr):
                yield
        finally:
            os.dup2(saved, 1)
            os.close(saved)
            self._stream = before

    def text(self, text: str) -> None:
        """Print for people; under --json that means standard error."""
        print(text, file=sys.stderr if self.wants_json else self._stream, flush=True)

    def answer(self, document: Any, text: str) -> None:
        """Print the command's result: the document under --json, and otherwise the text."""
        shown = json.dumps(document, indent=2, allow_nan=False) if self.wants_json else text
        print(shown, file=self._stream, flush=True)

    def error(self, message: str) -> None:
        # One write, so that the lines of several ranks do not run into each other.
        sys.stderr.write(f"mlhpc: error: {message}\n")
        sys.stderr.flush()
