"""Turns a scheduler's warning, or Ctrl-C, into a request to stop: at the next safe point, or at once."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType

from mlhpc.errors import MlhpcError, with_status

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
STOPPED_STATUSES = tuple(128 + number for number in STOP_SIGNALS)  # how a command exits after each


class _Interrupt(KeyboardInterrupt):
    """Like Ctrl-C, but from the stop signal whose number is its argument."""


def as_failure(interrupt: KeyboardInterrupt) -> MlhpcError:
    number = signal.Signals(interrupt.args[0] if isinstance(interrupt, _Interrupt) else signal.SIGINT)
    return with_status(128 + number, "interrupted" if number == signal.SIGINT else f"stopped by {number.name}")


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


class StopAtOnce(StopRequest):
    """For work that has nothing to save. Only the first signal interrupts, so that none cuts the tidying up short."""

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if not self.raised:
            self.number = number
            raise _Interrupt(number)
