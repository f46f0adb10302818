"""How far a run has come."""

import math
from dataclasses import dataclass, field
from typing import Any

from mlhpc.core.config.settings import Batching
from mlhpc.core.training.setup import Setup
from mlhpc.formats.reasons import StopReason
from mlhpc.formats.versions import from_fields


@dataclass
class EpochMeters:
    batches: int = 0
    loss_sum: float = 0.0
    loss_weight: int = 0
    seconds: float = 0.0  # of training
    wait_seconds: float = 0.0
    load_balance: float = 1.0
    skipped_updates: int = 0


@dataclass
class Position:
    """How far the run has come. Equal on all ranks but for the times, and part of the checkpoint."""

    epochs: int = 0  # finished
    steps: int = 0
    updates: int = 0
    pending: int = 0  # steps since the last update
    learning_rate: float | None = None  # of the last update
    seconds: float = 0.0  # on the clock, over all attempts
    epoch: EpochMeters = field(default_factory=EpochMeters)  # of the one under way
    history: list[dict[str, Any]] = field(default_factory=list)  # the lines of metrics.jsonl

    @classmethod
    def from_saved(cls, saved: dict[str, Any]) -> "Position":
        return from_fields(cls, {**saved, "epoch": from_fields(EpochMeters, saved["epoch"])})

    def stop_reason(self, setup: Setup) -> StopReason | None:
        """Return why a run that has come this far is over, or None if it goes on."""
        settings = setup.settings
        if self.history and setup.target.met_by(self.history[-1]["eval_metric"]):
            return StopReason.TARGET
        if self.epochs >= settings.max_epochs:
            return StopReason.MAX_EPOCHS
        validated = bool(self.history) and (self.history[-1]["steps"] == self.steps or not self.epoch.batches)
        return StopReason.MAX_STEPS if validated and self.steps >= (settings.max_steps or math.inf) else None

    def recount(self, before: Batching, setup: Setup) -> None:
        """Count the steps anew, for a run that goes on with the same global batch in steps of another size."""
        assert setup.data.train is not None
        sampler, count, now = setup.benchmark.sampler, setup.data.train.count, setup.benchmark.batching
        drawn, pending = self.epoch.batches * before.per_step, self.pending * before.per_step
        if drawn % now.per_step or pending % now.per_step:  # between two of the new steps, so begin the update again
            drawn, pending = max(drawn - pending, 0), 0
        if self.epoch.batches == sampler.steps(count, before):  # only the validation is left
            self.epoch.batches = sampler.steps(count, now)
        else:
            self.epoch.batches = drawn // now.per_step
        self.pending = pending // now.per_step
        self.steps = self.epochs * sampler.steps(count, now) + self.epoch.batches
