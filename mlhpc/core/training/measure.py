"""The training loop as a measurement: a window of steps with no log, checkpoint or target, on little data."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from mlhpc.core.config.settings import Batching, CheckpointSettings
from mlhpc.core.data.loading.pipeline import Pipeline
from mlhpc.core.data.loading.ring import Batch
from mlhpc.core.data.sampler import Sampler, Shard
from mlhpc.core.data.staging import Staging
from mlhpc.core.metrics import meters
from mlhpc.core.metrics.step_timer import StepTimer, Window
from mlhpc.core.step.train_step import TrainStep
from mlhpc.core.training.loop import Loop
from mlhpc.core.training.monitor import RunMonitor
from mlhpc.core.training.position import EpochMeters, Position
from mlhpc.core.training.setup import Setup
from mlhpc.core.training.validation import validate
from mlhpc.errors import InputError
from mlhpc.formats.mllog import RunLog
from mlhpc.formats.run_folder import RunFolder
from mlhpc.formats.usage import Usage
from mlhpc.utils.signals import StopRequest


@dataclass(frozen=True, eq=False)
class Cycling(Sampler):
    """Goes round a few samples for an epoch of `length` draws, so that they fill the batches of any number of ranks."""

    length: int = 0

    def epoch_length(self, count: int) -> int:
        return self.length

    def shard(self, count: int, batching: Batching, rank: int, epoch: int, seed: int) -> Shard:
        held = np.arange(count) if self.placement is None else self.placement[rank :: batching.ranks]
        if not len(held):
            raise InputError(f"data.on_device needs a sample for each rank; set data.generate.train={batching.ranks}")
        sizes = None if self.sizes is None else np.resize(self.sizes, self.length)
        shard = Sampler(sizes=sizes).shard(self.length, batching, rank, epoch, seed)
        shard.draws[:, 0] = held[shard.indices % len(held)]
        return shard


def stage_part(setup: Setup, steps: int, cleanup: contextlib.ExitStack) -> float | None:
    """Stage the samples for this many steps, and return the seconds per training sample if the rules time that."""
    train, validation, batching = setup.data.train, setup.data.validation, setup.benchmark.batching
    assert train is not None
    whole = train.count
    train.count = min(whole, setup.benchmark.sampler.fitting(steps * batching.per_step, batching))
    validation.count = max(1, validation.count * train.count // whole)
    staging = Staging(setup.description.name, setup.settings, setup.data, setup.world)
    staging.private |= train.count < whole  # a part is of no use to a later run
    cleanup.callback(staging.close)
    began = time.perf_counter()
    staging.copy(lambda: False, lambda done, total: None)
    setup.data, setup.benchmark.sampler = staging.data, staging.confine(setup.benchmark.sampler)
    return (time.perf_counter() - began) / train.count if staging.timed else None


def timer_of_run(setup: Setup) -> StepTimer:
    """Return a timer for all steps of an ordinary run but those of its first update, if it has more."""
    assert setup.data.train is not None
    settings, sampler, batching = setup.settings, setup.benchmark.sampler, setup.benchmark.batching
    steps = settings.max_epochs * sampler.steps(setup.data.train.count, batching)
    steps = min(steps, settings.max_steps or steps)
    warmup = batching.accumulation if steps > batching.accumulation else 0
    return StepTimer(
        setup.world, batching, sampler.epoch_length(setup.data.train.count), Window(warmup, steps - warmup)
    )


class TimedTraining:
    """Make it before the warm-up, which must know the steps to come. All ranks call each method together."""

    def __init__(self, setup: Setup, pipeline: Pipeline, window: Window) -> None:
        """This changes the settings' limits, so that the loop ends with the window."""
        assert setup.data.train is not None
        self._setup, self._pipeline, self._world = setup, pipeline, setup.world
        settings, sampler, count = setup.settings, setup.benchmark.sampler, setup.data.train.count
        self._steps_per_epoch = sampler.steps(count, setup.benchmark.batching)
        settings.max_steps = self._last_step = window.warmup + window.most
        settings.max_epochs = max(settings.max_epochs, -(-self._last_step // self._steps_per_epoch))
        settings.checkpoint = CheckpointSettings("never")
        self.timer = StepTimer(setup.world, setup.benchmark.batching, sampler.epoch_length(count), window)
        self._reading: meters.Reading | None = None

    def validate(self) -> tuple[float, float]:
        """Return the seconds of the pipeline's validation, from its first batch on, and the loss.

        Every rank must have a batch to validate.
        """
        setup, began = self._setup, time.perf_counter()

        def batches() -> Iterator[Batch]:
            nonlocal began
            for number, batch in enumerate(self._pipeline.validation()):
                if number == 0:  # in a run, every rank would have read it ahead
                    self._world.group.barrier()  # which also waits for the device
                    began = time.perf_counter()
                yield batch

        quality = validate(setup.benchmark, setup.model, batches(), self._world)
        assert quality is not None
        return time.perf_counter() - began, quality.loss

    def train(self, train_step: TrainStep, folder: RunFolder, between_epochs: Callable[[], object]) -> None:
        """Train through the window. Nothing is validated, and the time between two epochs does not count."""
        setup, position, log = self._setup, Position(), RunLog(None)
        silent = RunMonitor(setup.description.name, folder, False)
        loop = Loop(setup, train_step, self._pipeline, position, folder, log, silent, StopRequest(), timer=self.timer)
        self.timer.on_warm = loop.meters.start
        self._world.group.barrier()
        for finished in itertools.count(1):
            if not loop.train_epoch() or position.steps == self._last_step:
                break
            position.epochs, position.epoch = finished, EpochMeters()
            between_epochs()
        loop.meters.stop()
        self._reading = loop.meters.reading

    def usage(self) -> Usage:
        """Return the energy of the timed steps, and the peaks of memory."""
        assert self._reading is not None
        return meters.reduce_usage(self._reading, self._world.group, self._world.node_count)
