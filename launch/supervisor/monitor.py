"""One run under way: its heartbeat, its deadlines, and ending it when it misses one."""

import math
import time
from dataclasses import dataclass, field
from pathlib import Path

from mlhpc.core.config.settings import Timeouts
from mlhpc.formats import notes
from mlhpc.formats.control import RunFiles
from mlhpc.formats.launch_record import Instance
from mlhpc.launch.backends.base import Handle
from mlhpc.launch.supervisor import outcome, output
from mlhpc.launch.supervisor.barrier import STARTING
from mlhpc.utils import process

_LAST_WORDS_SECONDS = 8  # for the other ranks to record why one has gone
_LAUNCHER_SECONDS = 15  # for a launcher to end its ranks and return


@dataclass(eq=False)
class Watch:
    """Follows one run. Its times are on the supervisor's own clock, which stops while that is suspended."""

    instance: Instance
    slot: int
    files: RunFiles
    handle: Handle
    heard: float  # when its heartbeat last changed
    moved: float  # when its phase or its progress last changed
    overlaps: bool  # whether its step overlaps others
    started: float = field(default_factory=time.monotonic)  # by the real clock
    phase: str = STARTING
    device: str | None = None
    verdict: str | None = None  # why the supervisor ended it
    late: str | None = None  # its phase as the start barrier opened without it
    abandoned: bool = False
    _beat_time: float | None = None
    _progress: int | None = None
    _end_at: float = math.inf
    _abandon_at: float = math.inf

    def listen(self, now: float) -> None:
        if beat := notes.read(self.files.heartbeat):
            if beat["time"] != self._beat_time:
                self.heard = now
            if (beat["phase"], beat["progress"]) != (self.phase, self._progress):
                self.moved = now
            self._beat_time, self._progress = beat["time"], beat["progress"]
            self.phase, self.device = beat["phase"], beat["device"]
        if not self.is_ending and notes.read(self.files.fault):
            self.end_by(now + _LAST_WORDS_SECONDS, None)

    @property
    def is_ending(self) -> bool:
        return self._end_at < math.inf

    def overdue(self, now: float, timeouts: Timeouts) -> str | None:
        """Name the deadline that the run has missed. The ranks get time to name the faulty one first."""
        where = f"rank 0 (on {self.instance.hosts[0]})"
        if self.phase == STARTING:
            late = now - self.heard > timeouts.start
            return f"{where} did not start within {timeouts.start:g} s (timeout.start)" if late else None
        if now - self.heard > 2 * timeouts.silence:
            return f"{where} gave no sign of life for {2 * timeouts.silence:g} s (twice timeout.silence)"
        patience = timeouts.stall if self._progress else max(timeouts.stall, timeouts.start)
        if now - self.moved > patience + 2 * timeouts.silence:
            return f"no progress for {timeouts.stall:g} s (timeout.stall) while {self.phase}"
        return None

    def end_by(self, moment: float, verdict: str | None) -> None:
        if not self.is_ending:
            self.verdict = verdict
        self._end_at = min(self._end_at, moment)

    def account(self, ranks: int, launcher_output: Path, node_lost: str | None = None) -> outcome.Account:
        verdict = node_lost or self.verdict
        if verdict and self.phase == STARTING and (said := output.quotes(launcher_output).complaint):
            verdict += f"; its output: {said}"
        otherwise = f"its launcher {process.ending(self.handle.status() or 0)} with no result"
        return outcome.Account(ranks, verdict, otherwise, launcher_output)

    def is_over(self, now: float) -> bool:
        if self.handle.status() is not None:
            return True
        if now >= self._abandon_at:
            self.handle.abandon()
            self.abandoned = True
        elif now >= self._end_at and self._abandon_at == math.inf:
            self.handle.end()
            self._abandon_at = now + _LAUNCHER_SECONDS
        return self.abandoned
