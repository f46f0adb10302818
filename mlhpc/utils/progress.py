"""Telling the user how a run is going: a bar in a terminal, plain lines in a batch job."""

import sys
import time
from collections.abc import Mapping
from typing import Any

_LINE_SECONDS = 30


class Progress:
    """Speaks on standard error, from rank 0 only."""

    def __init__(self, speaks: bool) -> None:
        self._speaks = speaks
        self._bar: Any = None
        self._spoke = time.monotonic()

    def say(self, text: str) -> None:
        if self._speaks:
            self.close()
            print(text, file=sys.stderr, flush=True)
            self._spoke = time.monotonic()

    def step(self, epoch: int, done: int, total: int, loss: float | None) -> None:
        self.count(f"epoch {epoch}", done, total, "" if loss is None else f"loss {loss:.4g}")

    def count(self, task: str, done: int, total: int, note: str = "") -> None:
        """`close`, or `say`, comes between one task and the next."""
        if not self._speaks:
            return
        if sys.stderr.isatty():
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
        elif time.monotonic() - self._spoke > _LINE_SECONDS:
            self.say(f"{task}  {done}/{total}  {note}".rstrip())

    def epoch(self, line: Mapping[str, Any], metric: str, training_seconds: float, pace: str | None) -> None:
        waiting = line["data_wait_seconds"] / training_seconds
        text = (
            f"epoch {line['epoch']}  train loss {line['train_loss']:.4g}  eval loss {line['eval_loss']:.4g}  "
            f"{metric} {line['eval_metric']:.4g}  {line['samples_per_second']:.4g} samples/s  "
            f"{waiting:.0%} waiting for data"
        )
        if line["load_balance"] < 0.995:
            text += f"  load balance {line['load_balance']:.0%}"
        self.say(f"{text}  {pace}" if pace else text)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None
