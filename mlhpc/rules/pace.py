"""Whether a run converges like the published runs at its batch size, which can be told long before it ends.

`python -m perf pace` derives the bands in pace.json from published logs, and explains their margins.
"""

import bisect
import functools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlhpc.rules import OFFICIAL, Target

ON_TRACK, AHEAD, BEHIND = "on-track", "ahead", "behind"
BANDS_FILE = Path(__file__).with_name("pace.json")


@dataclass(frozen=True)
class Band:
    """The range of the best quality so far, at each epoch, within which a run is on track."""

    target: Target
    batch: int
    runs: int  # that it was derived from
    epochs: Sequence[float]
    slow: Sequence[float]
    fast: Sequence[float]

    def _at(self, edge: Sequence[float], epoch: float) -> float:
        upper = max(1, bisect.bisect_left(self.epochs, epoch))
        share = (epoch - self.epochs[upper - 1]) / (self.epochs[upper] - self.epochs[upper - 1])
        return edge[upper - 1] + share * (edge[upper] - edge[upper - 1])

    def until(self, epoch: float) -> list[tuple[float, float, float]]:
        """Return the epochs up to this one, each with the slow and the fast edge there."""
        epochs = [at for at in self.epochs if at < epoch]
        if self.epochs[0] <= epoch <= self.epochs[-1]:
            epochs.append(epoch)
        return [(at, self._at(self.slow, at), self._at(self.fast, at)) for at in epochs]

    def judge(self, curve: Sequence[tuple[float, float]]) -> str | None:
        """Judge a run by its evaluations, each an epoch and a quality, up to the first that meets the target."""
        met = [index for index, (_, quality) in enumerate(curve) if self.target.met_by(quality)]
        curve = curve[: met[0] + 1] if met else curve
        if not curve or (epoch := curve[-1][0]) < self.epochs[0]:
            return None
        if epoch > self.epochs[-1]:
            return BEHIND
        sign = 1 if self.target.higher_is_better else -1
        best = max(sign * quality for _, quality in curve)  # so that one spike does not count against it
        if best < sign * self._at(self.slow, epoch):
            return BEHIND
        fast = self._at(self.fast, epoch)
        return AHEAD if best > sign * fast and not self.target.met_by(fast) else ON_TRACK

    @classmethod
    def read(cls, stored: dict[str, Any]) -> "Band":
        target = OFFICIAL[stored["benchmark"]].target
        return cls(target, *(stored[name] for name in ("batch", "runs", "epochs", "slow", "fast")))


@functools.cache
def _bands() -> dict[tuple[str, int | None], Band]:
    stored = json.loads(BANDS_FILE.read_text(encoding="utf-8"))["bands"]
    return {(band["benchmark"], band["batch"]): Band.read(band) for band in stored}


def band_of(benchmark: str, batch: int | None) -> Band | None:
    """Return the band at this many samples per update, or None if no published run has that batch."""
    return _bands().get((benchmark, batch))
