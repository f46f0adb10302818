"""Experiments with the data: training as the settings say, with a stopwatch on each part, and reading alone."""

import itertools
import time
from collections.abc import Iterator, Sequence

import torch

from mlhpc.core.benchmark.base import Batch
from mlhpc.core.data.loading.assembly import assemble
from mlhpc.core.data.loading.loader import Pass
from mlhpc.core.data.loading.pipeline import Pipeline
from mlhpc.core.data.source import Sample
from mlhpc.core.training.setup import Setup
from mlhpc.diagnose.assess.computing import ready_step
from mlhpc.diagnose.assess.measurements import Updates
from mlhpc.diagnose.assess.network import now

_SECONDS, _FEWEST, _MOST = 4.0, 4, 400  # of training, and its updates
_UPDATE_SECONDS = 0.5  # of a longer accumulation, only so much is done, and its time is scaled up
_READ_SECONDS = 0.5


class Training:
    def __init__(self, setup: Setup, pipeline: Pipeline) -> None:
        assert setup.data.train is not None
        self._setup, self._pipeline = setup, pipeline
        self._world, self._source, self._batching = setup.world, setup.data.train, setup.benchmark.batching
        pipeline.start()
        self.cached_because: str | None = None

    def _flush(self) -> None:
        self.cached_because = self._pipeline.flush_caches()

    def _batches(self) -> Iterator[tuple[Batch, int, float]]:
        """Yield each batch with its size and the wait for it. Flushes let a small data set stand in for a large one."""
        device = self._world.hardware.device
        for epoch in itertools.count():
            shard = self._pipeline.shard(epoch)
            if epoch == 0 or self._setup.settings.data.given:
                self._flush()
            asked = time.perf_counter()
            for batch, indices in zip(self._pipeline.batches(Pass(self._source, shard)), shard, strict=True):
                yield batch, len(indices), now(device) - asked
                asked = time.perf_counter()

    def run(self, samples: Sequence[Sample], step_seconds: float) -> Updates:
        world, benchmark, stopwatch = self._world, self._setup.benchmark, self._world.group.stopwatch
        with world.watchdog.computing():
            train_step = ready_step(benchmark, self._setup.model, samples)
        slowest, workers = map(
            max, zip(*world.group.all_gather_object([step_seconds, world.hardware.workers]), strict=True)
        )
        steps = min(self._batching.accumulation, max(1, int(_UPDATE_SECONDS / slowest)))
        scale = self._batching.accumulation / steps
        # Workers deliver in bursts, and the first has nothing to hide behind; so whole bursts count, but for that one.
        burst = -(-workers // steps)
        rows, batches, device = list[list[float]](), self._batches(), world.hardware.device
        spent = 0.0
        while True:
            wait = passes = exchange = count = load = 0.0
            for batch, size, waited in itertools.islice(batches, steps):
                wait, count, load = wait + waited, count + size, load + sum(map(torch.numel, batch.values()))
                began, stopwatch.seconds, stopwatch.running = now(device), 0.0, True
                train_step.accumulate(batch)
                passes += now(device) - began - stopwatch.seconds
                exchange, stopwatch.running = exchange + stopwatch.seconds, False
                world.watchdog.progress()
            counted = len(rows) + 1 - burst
            whole = counted >= max(_FEWEST, 2 * burst) and counted % max(burst, 1) == 0
            began, stopwatch.seconds, stopwatch.running = now(device), 0.0, True
            train_step.update(
                benchmark.learning_rate(len(rows), 0), stop=whole and (spent > _SECONDS or counted >= _MOST)
            )
            update, stopwatch.running = now(device) - began, False
            spent += wait + passes + exchange + update
            own, exchange = update - stopwatch.seconds, scale * exchange + stopwatch.seconds
            rows.append([round(value, 6) for value in (scale * wait, scale * passes, own, exchange)])
            rows[-1] += [scale * count, scale * load]
            if any(report.stop for report in train_step.reports(all_of_them=True)):
                return Updates(*map(list, zip(*rows[burst:], strict=True)))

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
