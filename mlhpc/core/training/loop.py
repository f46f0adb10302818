"""The one training loop: the timed region from `run_start` to `run_stop`."""

import dataclasses
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch

from mlhpc.core.data.loading import balance
from mlhpc.core.data.loading.pipeline import Pipeline
from mlhpc.core.data.sampler import Remainder
from mlhpc.core.metrics.meters import Meters
from mlhpc.core.metrics.profiler import Tracer
from mlhpc.core.metrics.step_timer import Untimed
from mlhpc.core.step import recipe
from mlhpc.core.step.train_step import Report, TrainStep
from mlhpc.core.training import checkpoint, eligibility
from mlhpc.core.training.best import BestWeights
from mlhpc.core.training.monitor import RunMonitor
from mlhpc.core.training.position import EpochMeters, Position
from mlhpc.core.training.setup import Setup
from mlhpc.core.training.validation import Quality, validate
from mlhpc.errors import RunError
from mlhpc.formats.mllog import RunLog
from mlhpc.formats.reasons import StopReason
from mlhpc.formats.run_folder import RunFolder
from mlhpc.utils.signals import StopRequest

_MOST_SKIPPED = 50  # updates in a row; each halves the loss scale


@dataclass
class Loop:
    setup: Setup
    train_step: TrainStep
    pipeline: Pipeline
    position: Position
    folder: RunFolder
    log: RunLog
    monitor: RunMonitor
    stop: StopRequest
    timer: Untimed = field(default_factory=Untimed, kw_only=True)

    def __post_init__(self) -> None:
        setup = self.setup
        assert setup.data.train is not None
        self._settings, self._world, self._benchmark = setup.settings, setup.world, setup.benchmark
        self._train, self._batching = setup.data.train, setup.benchmark.batching
        self._steps_per_epoch = self._benchmark.sampler.steps(self._train.count, self._batching)
        self._carries = self._benchmark.sampler.remainder is Remainder.CARRY
        self._updates_in_run = self._benchmark.sampler.updates(
            self._train.count, self._batching, self._settings.max_epochs
        )
        self._band = eligibility.band(setup.description, setup.data, self._batching.effective)
        self._counts_samples = setup.description.rules.counts_samples
        self._epoch_unit = self._benchmark.sampler.epoch_length(self._train.count) if self._counts_samples else 1
        self._zero_ms: int | None = None  # when the clock would have started, had there been no break
        self._save_asked = time.monotonic()
        self._skipped_in_a_row = 0
        self._tracer = Tracer(self._settings.profile, self._world, self.folder.traces, self.monitor.progress.say)
        self.best = BestWeights(setup, self.folder)
        self.meters = Meters(self._world.hardware.device, reads_node=self._world.local_rank == 0)

    def run(self, stage: Callable[[], bool]) -> StopReason:
        """Train and validate on the clock. `stage` does the timed staging, and returns False if a signal stopped it."""
        position = self.position
        self._world.group.barrier()
        self._start_clock()
        is_ready = stage() and self.pipeline.start(lambda: self.stop.raised)
        stop_reason = position.stop_reason(self.setup) if is_ready else StopReason.SIGNAL
        while stop_reason is None:
            quality = self._run_epoch()
            if quality is None:
                stop_reason = StopReason.SIGNAL
            else:
                self._close_epoch(quality)
                stop_reason = position.stop_reason(self.setup)
            every = self._settings.checkpoint.epochs
            if stop_reason is None and every and position.epochs % every == 0:
                self.save()

        self.stop_clock("success" if stop_reason is StopReason.TARGET else "aborted")
        return stop_reason

    def _run_epoch(self) -> Quality | None:
        """Train and validate once. Return None if a signal stopped either."""
        self.log.start("epoch_start", **self._where())
        self.monitor.begin_epoch(self.position)
        is_trained = self.train_epoch()
        for warning in self._benchmark.epoch_warnings():
            self.monitor.progress.say(f"warning: {warning}")
        if self._counts_samples:
            self.log.end("epoch_stop", **self._where())
        quality = self._validate() if is_trained else None
        if not self._counts_samples:
            self.log.end("epoch_stop", **self._where())
        return quality

    def _where(self) -> dict[str, int]:
        return {"epoch_num": (self.position.epochs + 1) * self._epoch_unit, "step_num": self.position.steps}

    def _start_clock(self) -> None:
        self.meters.start()
        now = time.time_ns() // 10**6
        self.log.start("run_start", time_ms=now)
        self._zero_ms = now - round(1000 * self.position.seconds)

    def stop_clock(self, status: str) -> None:
        if self._zero_ms is not None:
            now = time.time_ns() // 10**6
            self.position.seconds, self._zero_ms = (now - self._zero_ms) / 1000, None
            self.log.end("run_stop", time_ms=now, status=status)
            self.meters.stop()

    def train_epoch(self) -> bool:
        """Train to the epoch's end or to `max_steps`. Return False if a signal stopped it."""
        position, settings, train_step, meters = self.position, self._settings, self.train_step, self.position.epoch
        assert settings.seed is not None
        rank = self._world.rank
        batches, count = self.pipeline.training(position.epochs, meters.batches)
        batches = self._benchmark.training_batches(batches, position.pending)
        train_step.model.train()
        loads: list[int] = []
        began, stopped = time.perf_counter() - meters.seconds, False
        steps = range(position.steps + 1, position.steps + 1 + count)
        for batch in self._tracer.watching(self.timer.fetching(batches), steps):
            # Dropout is seeded by position, so a checkpoint needs no generator's state.
            train_step.seed(int(np.random.SeedSequence([settings.seed, rank, position.steps]).generate_state(1)[0]))
            loads.append(sum(map(torch.numel, batch.values())))
            train_step.accumulate(batch)
            position.steps += 1
            position.pending += 1
            meters.batches += 1
            epoch_ends = meters.batches == self._steps_per_epoch
            if position.pending == self._batching.accumulation or (epoch_ends and not self._carries):
                position.learning_rate = self._next_rate()
                stop = self.stop.raised or self.timer.has_enough()
                with self.timer.updating():
                    train_step.update(position.learning_rate, stop=stop, save=self._time_to_save())
                position.updates, position.pending = position.updates + 1, 0
            if position.steps == steps[-1] or (settings.log_every and position.steps % settings.log_every == 0):
                records = train_step.step_records()
                self.log.events({"learning_rate": self._rate(), **records}, **self._where())
                self.monitor.records(records, position)

            reports = self._add_losses(train_step.reports())
            self._world.watchdog.progress()
            self.monitor.step(position, time.perf_counter() - began)
            self.timer.end_step(meters.batches, loads[-1])
            if any(report.save for report in reports):
                reports += self._add_losses(train_step.reports(all_of_them=True))
                meters.seconds = time.perf_counter() - began
                self.save()
                began = time.perf_counter() - meters.seconds
            if stopped := any(report.stop for report in reports):
                break
        train_step.park()
        late = self._add_losses(train_step.reports(all_of_them=True))  # on a GPU, those of the last updates
        meters.seconds = time.perf_counter() - began
        meters.wait_seconds += self.pipeline.loader.wait_seconds
        meters.load_balance = balance.load_balance(loads, self._batching.accumulation, self._world.group)
        stopped = stopped or any(report.stop for report in late)
        if not stopped and any(report.save for report in late):
            self.save()
        return not stopped

    def _next_rate(self) -> float:
        position = self.position
        return recipe.learning_rate(self._benchmark, position.updates, position.epochs, self._updates_in_run)

    def _rate(self) -> float:
        rate = self.position.learning_rate
        return self._next_rate() if rate is None else rate

    def _add_losses(self, reports: list[Report]) -> list[Report]:
        for report in reports:
            self.timer.add_loss(report.loss, report.skipped)
            self._count_skipped(report)
            if report.skipped and not math.isfinite(report.loss):
                self.monitor.progress.say(
                    f"warning: the loss was {report.loss} near step {self.position.steps}; update skipped"
                )
                continue
            self._require_finite("training loss", report.loss)
            # Where an epoch is whole updates they count equally, so accumulating does not change the mean.
            weight = report.steps if self._carries else 1
            self.position.epoch.loss_sum += weight * report.loss
            self.position.epoch.loss_weight += weight
            self.monitor.loss(report.loss, self.position)
        return reports

    def _count_skipped(self, report: Report) -> None:
        self.position.epoch.skipped_updates += report.skipped
        self._skipped_in_a_row = self._skipped_in_a_row + 1 if report.skipped else 0
        if self._skipped_in_a_row == _MOST_SKIPPED:
            self._require_finite("training loss", report.loss)
            self._require_finite("gradient, at every loss scale,", math.nan)

    def _require_finite(self, name: str, value: float) -> None:
        if not math.isfinite(value):
            where = f"epoch {self.position.epochs + 1}, step {self.position.steps}"
            advice = "lower the learning rate, set precision=fp32, or look for such values in the data"
            raise self._world.agreed(RunError(f"the {name} is not finite ({value}) at {where}; {advice}"))

    def _validate(self) -> Quality | None:
        setup, log, where = self.setup, self.log, self._where()
        with self.monitor.validating(), self.train_step.validated_weights():
            log.start("eval_start", **where)
            batches = self.pipeline.validation()
            quality = validate(self._benchmark, setup.model, batches, self._world, lambda: self.stop.raised)
        if quality is not None:
            self._require_finite("validation loss", quality.loss)
            log.events({setup.target.key: quality.metric, "eval_loss": quality.loss}, **where)
            if setup.target.met_by(quality.metric):
                log.event("target_accuracy_reached", setup.target.value, **where)
        log.end("eval_stop", **where)
        return quality

    def _close_epoch(self, quality: Quality) -> None:
        position, meters = self.position, self.position.epoch
        length = self._benchmark.sampler.epoch_length(self._train.count)
        if not meters.loss_weight:  # every loss overflowed
            self._require_finite("training loss", math.nan)
        line = {
            "epoch": position.epochs + 1,
            "steps": position.steps,
            "updates": position.updates,
            "lr": self._rate(),
            "train_loss": meters.loss_sum / meters.loss_weight,
            "eval_loss": quality.loss,
            "eval_metric": quality.metric,
            "further_metrics": quality.further,
            "samples_per_second": min(meters.batches * self._batching.per_step, length) / meters.seconds,
            "data_wait_seconds": meters.wait_seconds,
            "load_balance": meters.load_balance,
            "skipped_updates": meters.skipped_updates,
        }
        position.history[position.epochs :] = [line]  # replaces that of an epoch which max_steps had cut short
        pace = None
        if meters.batches == self._steps_per_epoch:
            position.epochs, position.epoch = position.epochs + 1, EpochMeters()
            if self._band:
                curve = [(past["epoch"] * self._epoch_unit, past["eval_metric"]) for past in position.history]
                pace = self._band.judge(curve)
        if self._world.is_root:
            self.folder.write_metrics(position.history)
        self.monitor.end_epoch(line, self.setup.target.metric, meters.seconds, pace)
        self.best.consider(self.train_step, line)

    def _time_to_save(self) -> bool:
        interval = self._settings.checkpoint.seconds
        if not (self._world.is_root and interval and time.monotonic() - self._save_asked >= interval):
            return False
        self._save_asked = math.inf  # until all ranks have seen the request and saved
        return True

    def save(self) -> None:
        """Write the checkpoint. Collective: all ranks must call it, after an update or after `park`."""
        on_the_clock = self._zero_ms is not None
        if self._zero_ms is not None:
            self.position.seconds = time.time() - self._zero_ms / 1000
            self.log.start("save_start", **self._where())
        content = {**self.train_step.state(), "position": dataclasses.asdict(self.position), "ranks": self._world.size}
        content["batching"] = dataclasses.asdict(self._batching)
        path, name = self.folder.checkpoint, self.setup.description.name
        with self.monitor.saving():
            self._world.from_root(lambda: checkpoint.save(path, name, {**content, **self.setup.checkpoint_header}))
            self._world.from_root(self.best.write)
        self._save_asked = time.monotonic()
        if on_the_clock:
            self.log.end("save_stop", **self._where())
