"""Experiments with the data: training as the settings say, timed as `mlhpc bench` times it, and reading alone."""

import dataclasses
import time

from mlhpc.core.data.loading.assembly import assemble
from mlhpc.core.data.loading.pipeline import Pipeline
from mlhpc.core.metrics.step_timer import Window
from mlhpc.core.step.warmup import warmed_up_step
from mlhpc.core.training.measure import TimedTraining
from mlhpc.core.training.setup import Setup
from mlhpc.formats.run_folder import RunFolder
from mlhpc.formats.timing import Updates

_SECONDS, _FEWEST, _MOST = 4.0, 4, 400  # of training, and its updates
_UPDATE_SECONDS = 0.5  # of a longer accumulation, only this much is done, and its time is scaled up
_READ_SECONDS = 0.5


def _scaled(updates: Updates, factor: int) -> Updates:
    """Return the updates with this many times the steps in each. The optimiser and the all-reduce come only once."""
    names = ("wait", "passes", "samples", "load")
    return dataclasses.replace(
        updates, **{name: [factor * value for value in getattr(updates, name)] for name in names}
    )


class Training:
    def __init__(self, setup: Setup, pipeline: Pipeline) -> None:
        assert setup.data.train is not None
        self._setup, self._pipeline = setup, pipeline
        self._world, self._source = setup.world, setup.data.train
        pipeline.start()
        self.cached_because: str | None = None

    def _flush(self) -> None:
        self.cached_because = self._pipeline.flush_caches()

    def _between_epochs(self) -> None:
        if self._setup.settings.data.given:  # so that a small data set can stand in for a large one
            self._flush()

    def run(self, step_seconds: float, folder: RunFolder) -> Updates:
        world, benchmark, whole = self._world, self._setup.benchmark, self._setup.benchmark.batching.accumulation
        slowest, workers = map(
            max, zip(*world.group.all_gather_object([step_seconds, world.hardware.workers]), strict=True)
        )
        fitting = range(1, min(whole, max(1, int(_UPDATE_SECONDS / slowest))) + 1)
        steps = max(count for count in fitting if whole % count == 0)
        benchmark.batching = dataclasses.replace(benchmark.batching, accumulation=steps)
        # Workers deliver in bursts, and the first has nothing to hide behind; so whole bursts count, but for that one.
        burst = steps * max(1, -(-workers // steps))
        window = Window(burst, _MOST * steps, max(_FEWEST * steps, 2 * burst), _SECONDS, stride=burst)
        timed = TimedTraining(self._setup, self._pipeline, window)
        with world.watchdog.computing():
            train_step = warmed_up_step(benchmark, self._setup.model, self._pipeline.batch_sizes()[0], [])
        world.before_close.callback(train_step.close)
        self._flush()
        timed.train(train_step, folder, self._between_epochs)
        return _scaled(timed.timer.updates(), whole // steps)

    def reading(self) -> tuple[float, float]:
        """Return the time to load a sample in this process, and how much of that is spent on a processor."""
        planned = [draws for draws in self._pipeline.shard(0) if len(draws)]
        self._flush()
        began, used, count = time.perf_counter(), time.process_time(), 0
        for draws in planned:
            assemble(self._source, draws, self._setup.benchmark)
            count += len(draws)
            self._world.watchdog.progress()
            if time.perf_counter() - began > _READ_SECONDS:
                break
        return (time.perf_counter() - began) / max(count, 1), (time.process_time() - used) / max(count, 1)
