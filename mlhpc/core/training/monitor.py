"""Showing a run as it goes: on standard error, to `mlhpc status`, and in TensorBoard. Only rank 0 shows anything."""

import contextlib
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any

from mlhpc.core.metrics.curves import CurveWriter
from mlhpc.core.training.position import Position
from mlhpc.core.training.setup import Setup
from mlhpc.formats import run_progress
from mlhpc.formats.run_folder import RunFolder
from mlhpc.formats.run_progress import RunProgress
from mlhpc.utils.progress import Progress

_NOTE_SECONDS = 5.0


class RunMonitor:
    """A thread writes the note and the batch job's lines, so they keep coming during a long step or compilation."""

    def __init__(self, benchmark: str, folder: RunFolder, is_root: bool) -> None:
        self.progress = Progress(is_root)
        self._folder, self._is_root = folder, is_root
        self._now = RunProgress(benchmark)
        self._curves: CurveWriter | None = None
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._keep_showing, name="progress", daemon=True)
        self._samples_per_step = self._last_step = 0
        self._validation_seconds = 0.0
        if is_root:
            self._thread.start()

    def _keep_showing(self) -> None:
        self._now.write(self._folder.progress)
        while not self._closing.wait(_NOTE_SECONDS):
            self._now.write(self._folder.progress)
            with contextlib.suppress(OSError, ValueError):  # a closed stream must not end the notes
                self.progress.remind(str(self._now))

    def enter(self, phase: str) -> None:
        self._now.phase = phase

    def prepare(self, setup: Setup, position: Position) -> None:
        """Learn the run's length, and open its curves. This imports TensorBoard, so call it before the clock starts."""
        settings, batching, now = setup.settings, setup.benchmark.batching, self._now
        assert setup.data.train is not None
        now.max_epochs = settings.max_epochs
        now.steps_per_epoch = setup.benchmark.sampler.steps(setup.data.train.count, batching)
        self._samples_per_step, self._last_step = batching.per_step, settings.max_epochs * now.steps_per_epoch
        self._last_step = min(self._last_step, settings.max_steps or self._last_step)
        if settings.tensorboard and self._is_root:
            self._curves = CurveWriter(self._folder.tensorboard, position.history, position.updates)

    def begin_epoch(self, position: Position) -> None:
        now = self._now
        now.phase, now.epoch, now.step = run_progress.TRAINING, position.epochs + 1, position.epoch.batches

    def step(self, position: Position, seconds: float) -> None:
        """Take note of a step, which ended after this many seconds of its epoch's training."""
        if not self._is_root:
            return
        now = self._now
        now.step, now.lr = position.epoch.batches, position.learning_rate
        step_seconds, steps_left = seconds / now.step, self._last_step - position.steps
        validations_left = -(-(steps_left + now.step) // now.steps_per_epoch)
        now.samples_per_second = self._samples_per_step / step_seconds
        now.seconds_left = steps_left * step_seconds + validations_left * self._validation_seconds
        now.epoch_seconds_left = min(steps_left, now.steps_per_epoch - now.step) * step_seconds
        note = "" if now.train_loss is None else f"loss {now.train_loss:.4g}"
        self.progress.bar(f"epoch {now.epoch}", now.step, now.steps_per_epoch, note)

    def loss(self, value: float, position: Position) -> None:
        self._now.train_loss = value
        if self._curves is not None:
            others = {"lr": position.learning_rate, "samples_per_second": self._now.samples_per_second}
            self._curves.add_loss(value, position.updates, others)

    def records(self, records: Mapping[str, float], position: Position) -> None:
        """Take the benchmark's own figures of the latest batch."""
        if self._curves is not None:
            self._curves.add_records(records, position.updates)

    @contextlib.contextmanager
    def validating(self) -> Iterator[None]:
        began = time.perf_counter()
        self.enter(run_progress.VALIDATING)
        yield
        self._validation_seconds = time.perf_counter() - began

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        before = self._now.phase
        self.enter(run_progress.SAVING)
        yield
        self.enter(before)

    def end_epoch(self, line: Mapping[str, Any], metric: str, training_seconds: float, pace: str | None) -> None:
        """Show a line of `metrics.jsonl`."""
        waiting = line["data_wait_seconds"] / training_seconds
        text = (
            f"epoch {line['epoch']}  train loss {line['train_loss']:.4g}  eval loss {line['eval_loss']:.4g}  "
            f"{metric} {line['eval_metric']:.4g}  {line['samples_per_second']:.4g} samples/s  "
            f"{waiting:.0%} waiting for data"
        )
        if line["load_balance"] < 0.995:
            text += f"  load balance {line['load_balance']:.0%}"
        self.progress.say(f"{text}  {pace}" if pace else text)
        if self._curves is not None:
            self._curves.add_epoch(line)

    def close(self) -> None:
        self._closing.set()
        if self._is_root:
            self._thread.join(_NOTE_SECONDS)
        self.progress.close()
        curves, self._curves = self._curves, None
        if curves is not None:
            curves.close()
