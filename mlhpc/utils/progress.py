"""Telling the user how a run is going: a bar in a terminal, plain lines in a batch job."""

import sys
import time
from typing import Any

_LINE_SECONDS = 30


class Progress:
    """Reports progress on standard error, from rank 0 only."""

    def __init__(self, speaks: bool) -> None:
        self._speaks = speaks
        self._bar: Any = None
        self._spoke = time.monotonic()

    def say(self, text: str) -> None:
        if self._speaks:
            self.close()
            print(f"{text}\n", end="", file=sys.stderr, flush=True)  # one write, as two threads may speak
            self._spoke = time.monotonic()

    def remind(self, text: str) -> None:
        """Say this in a batch job that has been silent for half a minute."""
        if self._speaks and time.monotonic() - self._spoke >= _LINE_SECONDS and not sys.stderr.isatty():
            self.say(text)

    def count(self, task: str, done: int, total: int, note: str = "") -> None:
        self.bar(task, done, total, note)
        self.remind(f"{task}  {done}/{total}  {note}".rstrip())

    def bar(self, task: str, done: int, total: int, note: str = "") -> None:
        """Draw a bar, but only in a terminal. `close`, or `say`, comes between one task and the next."""
        if not (self._speaks and sys.stderr.isatty()):
            return
        if self._bar is None:
            from rich import console, progress
            from rich.markup import escape

            columns = ["{task.description}", progress.BarColumn(), progress.MofNCompleteColumn()]
            columns += [progress.TimeRemainingColumn(), "{task.fields[note]}"]
            self._bar = progress.Progress(
                *columns,  # type: ignore[arg-type]
                console=console.Console(stderr=True),
                transient=True,
                refresh_per_second=4,
            )
            self._bar.add_task(escape(task), total=total, note=note)
            self._bar.start()
        self._bar.update(self._bar.task_ids[0], completed=done, note=note)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None
