"""A run's side of a launch: its heartbeat for the supervisor, and its waits for the other instances.

There are two barriers. Past the first, all instances have staged, so none refills a page cache that its neighbour on
the node has flushed. At the second, the start barrier, they agree on a moment to start their clocks.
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
# The phases of a run, in order, as they are stored. It waits in STAGED and READY.
RENDEZVOUS, PREPARING, STAGING, STAGED = "connecting", "preparing", "staging", "staged"
FLUSHING, READY, TRAINING = "flushing", "ready", "training"


@dataclass(frozen=True)
class Ticket:
    """What the agent tells a rank about its launch."""

    notice: str  # the supervisor's file: under "barriers", the Unix time at which each barrier opens
    heartbeat: str  # this run's file
    poll_seconds: float
    heartbeat_seconds: float
    untimed_seconds: float  # the longest that the rules let a run take, staging aside, before its clock starts


class Supervision:
    """Rank 0 talks to the supervisor; the others wait for it at their next barrier. Outside a launch it is idle."""

    def __init__(self, is_root: bool) -> None:
        text = os.environ.get(TICKET_VARIABLE)
        self.in_launch = bool(text)
        self.progress: Callable[[], int] = lambda: 0  # grows whenever any rank makes progress
        self.device: str | None = None
        self._ticket = Ticket(**json.loads(text)) if text and is_root else None
        self._phase, self._changed = RENDEZVOUS, threading.Event()
        if self._ticket:
            threading.Thread(target=self._beat, args=(self._ticket,), name="launch heartbeat", daemon=True).start()

    def _beat(self, ticket: Ticket) -> None:
        while True:
            self._changed.clear()
            beat = {"time": time.time(), "phase": self._phase, "progress": self.progress(), "device": self.device}
            notes.write(Path(ticket.heartbeat), beat)
            self._changed.wait(ticket.heartbeat_seconds)

    def enter(self, phase: str) -> None:
        self._phase = phase
        self._changed.set()

    def wait(self, barrier: str, go_on: Callable[[], bool], untimed_since: float | None) -> None:
        """Return when the barrier opens, when `go_on` is false, or before the wait could make the run invalid.

        `untimed_since` is the Unix time from which initialisation counts, or None while it does not count. Should the
        supervisor vanish, the rank's agent ends the run.
        """
        if (ticket := self._ticket) is None:
            return
        self.enter(barrier)
        while go_on() and (untimed_since is None or time.time() - untimed_since < ticket.untimed_seconds):
            notice = notes.read(Path(ticket.notice))
            if (opens := notice.get("barriers", {}).get(barrier)) is not None:
                # The score compares the nodes' own clocks, so go by this one, unless it is far behind.
                time.sleep(max(0.0, min(opens - time.time(), opens - notice["time"] + 5)))
                return
            time.sleep(ticket.poll_seconds)
