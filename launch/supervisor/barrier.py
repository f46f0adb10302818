"""When the barriers between instances open. `mlhpc.core.distributed.barrier` is the runs' side of them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from mlhpc.core.distributed import barrier
from mlhpc.launch.config.settings import Launch

STARTING = "starting"  # no heartbeat yet
_PHASES = (
    STARTING,
    barrier.RENDEZVOUS,
    barrier.PREPARING,
    barrier.STAGING,
    barrier.STAGED,
    barrier.FLUSHING,
    barrier.READY,
    barrier.TRAINING,
)


def needed(share: float, expected: int) -> int:
    """Return the quorum. It is rounded down, so that even among a few instances one cannot hold up the rest."""
    return max(1, math.floor(share * expected + 1e-9))


@dataclass
class Barriers:
    """A barrier opens once all have arrived, `grace` after the quorum has, or `late` and `grace` after half have."""

    launch: Launch
    expected: set[int]  # at the next barrier
    closed: list[str] = field(default_factory=lambda: [barrier.STAGED, barrier.READY])
    _deadline: float = math.inf

    def update(self, now: float, phases: Mapping[int, str]) -> str | None:
        """Return the barrier to open now, if any. `phases` has every instance that has not ended."""
        self.expected &= phases.keys()
        if not self.closed or not phases:
            return None
        beyond = _PHASES[_PHASES.index(self.closed[0]) :]
        arrived = {index for index in self.expected if phases[index] in beyond}
        for share, patience in ((self.launch.quorum, self.launch.grace), (0.5, self.launch.late + self.launch.grace)):
            if len(arrived) >= needed(share, len(self.expected)):
                self._deadline = min(self._deadline, now + patience)
        if arrived != self.expected and now < self._deadline:
            return None
        self.expected, self._deadline = arrived, math.inf
        return self.closed.pop(0)
