"""Turns a scheduler's warning, or Ctrl-C, into a request to stop at the next safe point."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
STOPPED_STATUSES = tuple(128 + number for number in STOP_SIGNALS)  # how a command exits after each


class StopRequest:
    def __init__(self) -> None:
        self.number = 0  # of the first signal
        self._interrupts = 0

    @property
    def raised(self) -> bool:
        return self.number != 0

    def _handle(self, number: int, frame: FrameType | None) -> None:
        # Slurm repeats SIGTERM, so only a second Ctrl-C means "now".
        self.number = self.number or number
        self._interrupts += number == signal.SIGINT
        if self._interrupts > 1:
            raise KeyboardInterrupt

    @contextlib.contextmanager
    def listening(self) -> Iterator["StopRequest"]:
        numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
        previous = {number: signal.signal(number, self._handle) for number in numbers}
        try:
            yield self
        finally:
            for number, handler in previous.items():
                # A repeat must not turn an orderly exit into a death by signal.
                signal.signal(number, signal.SIG_IGN if self.raised else handler)
