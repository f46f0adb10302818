"""A rank's wait for the others to arrive, which has a deadline and is never silent for long."""

import sys
import time

from mlhpc.cluster.rank_env import Placement

_QUIET_SECONDS = 4


class Wait:
    def __init__(self, place: Placement, timeout: float) -> None:
        self.timeout, self._place, self._began = timeout, place, time.monotonic()
        self._has_spoken = False

    def is_over(self) -> bool:
        return time.monotonic() - self._began > self.timeout

    def report(self, awaited: str) -> None:
        """Say what this rank is waiting for, once, if the wait has lasted a few seconds."""
        place = self._place
        # Later ranks hold back, so that one slow node does not bring a line from each of thousands.
        if not self._has_spoken and time.monotonic() - self._began > _QUIET_SECONDS + place.rank / 10:
            self._has_spoken = True
            print(
                f"mlhpc: waiting up to {self.timeout:g} s (timeout.start) for {awaited}; "
                f"this is rank {place.rank} of {place.size}, going by {place.source}",
                file=sys.stderr,
                flush=True,
            )
