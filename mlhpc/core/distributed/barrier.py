"""A run's side of a launch: showing the supervisor its progress, and waiting for the other instances.

There are two gates. Past the first, the instances have staged, so none refills a page cache that its neighbour on the
node has flushed. At the second they agree on a moment to start their clocks.
"""

import json
import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from mlhpc.formats import notes

TICKET_VARIABLE = "MLHPC_TICKET"
# What a run passes through, in order. It waits in STAGED and READY.
MEETING, PREPARING, STAGING, STAGED = "meeting", "preparing", "staging", "staged"
FLUSHING, READY, TRAINING = "flushing", "ready", "training"


@dataclass(frozen=True)
class Ticket:
    notice: str  # the supervisor's note: under "gates", the Unix time at which each opens
    pulse: str  # this run's note
    poll_seconds: float
    pulse_seconds: float
    untimed_seconds: float  # the longest that the rules let a run take, staging aside, before its clock starts


class Supervision:
    """Only rank 0 talks; the others wait for it at their next barrier. Outside a launch it does nothing."""

    def __init__(self, is_root: bool) -> None:
        text = os.environ.get(TICKET_VARIABLE)
        self.in_launch = bool(text)
        self.progress: Callable[[], int] = lambda: 0  # grows whenever any rank gets on
        self.device: str | None = None
        self._ticket = Ticket(**json.loads(text)) if text and is_root else None
        self._phase, self._changed = MEETING, threading.Event()
        if self._ticket:
            threading.Thread(target=self._beat, args=(self._ticket,), name="pulse", daemon=True).start()

    def _beat(self, ticket: Ticket) -> None:
        while True:
            self._changed.clear()
            pulse = {"time": time.time(), "phase": self._phase, "progress": self.progress(), "device": self.device}
            notes.write(Path(ticket.pulse), pulse)
            self._changed.wait(ticket.pulse_seconds)

    def enter(self, phase: str) -> None:
        self._phase = phase
        self._changed.set()

    def wait(self, gate: str, go_on: Callable[[], bool], untimed_since: float | None) -> None:
        """Return when the gate opens, when `go_on` is false, or before the wait could make the run invalid.

        `untimed_since` is the Unix time from which initialisation counts; None while it does not. Should the
        supervisor vanish, the rank's keeper ends the run.
        """
        if (ticket := self._ticket) is None:
            return
        self.enter(gate)
        while go_on() and (untimed_since is None or time.time() - untimed_since < ticket.untimed_seconds):
            notice = notes.read(Path(ticket.notice))
            if (opens := notice.get("gates", {}).get(gate)) is not None:
                # The score compares the nodes' own clocks, so go by this one, unless it is far behind.
                time.sleep(max(0.0, min(opens - time.time(), opens - notice["time"] + 5)))
                return
            time.sleep(ticket.poll_seconds)
