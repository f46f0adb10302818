"""One training run from its settings to its result: what comes before and after the timed loop."""

import contextlib
import copy
import functools
import os
import time
from dataclasses import dataclass
from typing import Any

import torch

from mlhpc.cluster import gpus, rank_env
from mlhpc.core.config import initial_checkpoint
from mlhpc.core.config.registry import Description
from mlhpc.core.config.settings import Settings
from mlhpc.core.data.loading.pipeline import Pipeline
from mlhpc.core.data.source import Data
from mlhpc.core.data.staging import Staging
from mlhpc.core.distributed import barrier
from mlhpc.core.distributed.world import RUNS, World, join
from mlhpc.core.metrics.curves import require_tensorboard
from mlhpc.core.metrics.step_timer import StepTimer, Untimed
from mlhpc.core.step import recipe
from mlhpc.core.step.train_step import TrainStep
from mlhpc.core.step.warmup import warmed_up_step
from mlhpc.core.training import checkpoint, eligibility, measure, resume
from mlhpc.core.training.loop import Loop
from mlhpc.core.training.monitor import RunMonitor
from mlhpc.core.training.position import Position
from mlhpc.core.training.recorder import Announce, Recorder
from mlhpc.core.training.setup import Setup, build, find_data, settle
from mlhpc.errors import InputError, MlhpcError
from mlhpc.formats import reasons, run_progress
from mlhpc.formats.reasons import Deviation, Reason, StopReason
from mlhpc.formats.run_folder import RunFolder, fresh_name
from mlhpc.formats.run_result import RunResult
from mlhpc.rules import OFFICIAL
from mlhpc.utils.signals import StopRequest
from mlhpc.utils.text import counted


def train(
    description: Description, settings: Settings, announce: Announce = lambda result: None, times_steps: bool = False
) -> RunResult:
    """Run one rank of a training run. Rank 0 calls `announce` with the result, even that of a failure.

    With `times_steps`, as in a rehearsal, the run leaves the figures of `mlhpc bench` in its folder.
    """
    began_ms = time.time_ns() // 10**6
    supervision = barrier.Supervision(rank_env.discover().rank == 0)
    with contextlib.ExitStack() as outlasting, join(settings) as world:
        supervision.progress, supervision.device = lambda: world.watchdog.total_progress, world.hardware.device.type
        supervision.enter(barrier.PREPARING)
        stop = outlasting.enter_context(StopRequest().listening())
        folder = RunFolder(settings.out or world.from_root(lambda: RUNS.absolute() / fresh_name(description.name)))
        outlasting.callback(folder.release)
        world.watchdog.on_failure = lambda error: folder.release()
        world.from_root(lambda: folder.claim(settings.resume))
        monitor = outlasting.enter_context(contextlib.closing(RunMonitor(description.name, folder, world.is_root)))
        setup = _prepare(description, settings, world, folder)
        if settings.data.stage_dir is not None:
            setup.staging = staging = Staging(description.name, setup.settings, setup.data, world)
            outlasting.callback(staging.close)
            setup.data, setup.benchmark.sampler = staging.data, staging.confine(setup.benchmark.sampler)

        position = Position()
        if settings.resume:
            position = world.from_root(lambda: resume.saved_position(setup, folder))
            if finished := world.from_root(lambda: resume.finished_result(setup, folder, position)):
                if world.is_root:
                    announce(finished)
                return finished
        recorder = Recorder(setup, folder, position, announce)
        timer = measure.timer_of_run(setup) if times_steps else Untimed()
        result = _Attempt(setup, folder, position, recorder, monitor, supervision, stop, timer).run(began_ms)
        if result.signal is not None:  # launchers kill all ranks once one exits with a status, so tidy up before
            world.group.barrier()
            outlasting.close()
        return result


def _with_held_batch(description: Description, asked: Settings, world: World) -> Settings:
    """Return a resumed run's settings for these ranks. Only rank 0 reads the run's files."""
    settings = copy.deepcopy(asked)
    held = world.from_root(lambda: resume.hold_batch(description, asked, world.size))
    settings.batch_size, settings.hparams.gradient_accumulation_frequency, settings.max_steps = held
    return settings


def _refuse_idle_gpus(description: Description, asked: Settings, data: Data, world: World) -> None:
    """Refuse to fall back to CPUs on a full data set, which would use up the job. A small one can be tried so."""
    if asked.device != "auto" or world.hardware.on_gpu or not gpus.visible_gpus(os.environ):
        return
    if description.rules.train_samples and not eligibility.data_deviations(description, data):
        raise InputError(
            f"this run was given GPUs, but torch {torch.__version__} finds none that it can use; load a build of torch "
            "for them, or set device=cpu to train on the CPUs"
        )


def _prepare(description: Description, asked: Settings, world: World, folder: RunFolder) -> Setup:
    """Open the data and build the model. Bad input is refused here, before the run has a log."""
    if asked.tensorboard:
        world.from_root(require_tensorboard)
    if asked.resume:
        asked = _with_held_batch(description, asked, world)
    settings, batching = settle(description, asked, world)
    world.from_root(lambda: settings.review(batching))  # for its refusals; its warnings follow the run's first line
    world.from_root(lambda: settings.profile.check_ranks(world.size))
    checksum = world.from_root(lambda: initial_checkpoint.checksum(description, settings))
    settings.out = folder.path
    data = world.from_root(lambda: find_data(description, settings, batching, folder.generated_data, world))
    world.from_root(lambda: _refuse_idle_gpus(description, asked, data, world))
    setup = build(description, settings, batching, data, world)
    setup.checksum = checksum
    return setup


@dataclass
class _Attempt:
    """A run from `init_start` to its result. A resumed run has several attempts."""

    setup: Setup
    folder: RunFolder
    position: Position
    recorder: Recorder
    monitor: RunMonitor
    supervision: barrier.Supervision
    stop: StopRequest
    timer: Untimed

    def __post_init__(self) -> None:
        self._world, self._log = self.setup.world, self.recorder.log
        self._progress = self.monitor.progress
        self._loop: Loop | None = None
        self._world.watchdog.on_failure = self._record_failure

    def run(self, began_ms: int) -> RunResult:
        setup, world, log = self.setup, self._world, self._log
        self.recorder.log_header(began_ms)
        self._introduce()
        with contextlib.closing(Pipeline(setup.data, setup.benchmark, world)) as pipeline:
            train_step = self._initialise(pipeline)
            self.monitor.prepare(setup, self.position)
            # The checker limits initialisation to 30 minutes, so what may take long comes after it.
            world.group.barrier()
            log.end("init_stop")
            self.monitor.enter(run_progress.WAITING)

            stages_early = setup.staging is not None and not setup.staging.timed
            is_staged, untimed_since = False, began_ms / 1000
            if stages_early:
                staging_began = time.time()
                is_staged = self._stage(early=True)
                untimed_since += time.time() - staging_began
            else:
                self._wait_for_instances(barrier.STAGED, untimed_since)
            self._flush_caches(pipeline)
            plug_in_rules = None if setup.description.name in OFFICIAL else setup.description.rules
            log.eligibility(self.recorder.deviations, plug_in_rules, setup.description.base)
            self._wait_for_instances(barrier.READY, untimed_since)
            # A run stays in a time to solution once its clock has started, so a stopped run must not start it.
            if self.supervision.in_launch and (signal := self._stop_signal()):
                return self.recorder.write_result(StopReason.SIGNAL, signal=signal)

            self.supervision.enter(barrier.TRAINING)
            self._loop = Loop(
                setup, train_step, pipeline, self.position, self.folder, log, self.monitor, self.stop, timer=self.timer
            )
            stop_reason = self._loop.run(lambda: is_staged if stages_early else self._stage())
        return self._finish(self._loop, stop_reason)

    def _warnings(self) -> list[str]:
        description, settings = self.setup.description, self.setup.settings
        warnings = settings.review(self.setup.benchmark.batching)
        if settings.weights is not None and not settings.resume:
            warnings += checkpoint.review_settings(settings.weights, description, settings, strict=False)
        return warnings

    def _introduce(self) -> None:
        setup, settings, say = self.setup, self.setup.settings, self._progress.say
        hardware, batching = setup.world.hardware, setup.benchmark.batching
        say(
            f"{setup.description.name}, preset {settings.preset}: {counted(batching.ranks, 'rank')} on "
            f"{hardware.device.type} in {hardware.precision}, global batch {batching.effective}, seed {settings.seed}, "
            f"target {setup.target}"
        )
        for warning in self._world.from_root(self._warnings):
            say(f"warning: {warning}")
        asked = settings.data.generate.train
        if not settings.data.given and (count := setup.benchmark.sampler.fitting(asked, batching)) != asked:
            say(f"generated {count} training samples, not {asked}, to fill whole batches")
        say(f"writing to {self.folder.path}")
        if self.position.steps:
            say(f"resuming after step {self.position.steps}")
        if self.recorder.deviations:
            say(f"unofficial: {'; '.join(reasons.texts(self.recorder.deviations))}")

    def _initialise(self, pipeline: Pipeline) -> TrainStep:
        """Warm up on synthetic batches, make the optimiser, and restore a resumed run's state."""
        setup, settings, world = self.setup, self.setup.settings, self._world
        self.monitor.enter(run_progress.WARMING_UP)
        with world.watchdog.computing():
            train_step = warmed_up_step(setup.benchmark, setup.model, *pipeline.batch_sizes())
        world.before_close.callback(train_step.close)
        self._log.events(recipe.optimizer_records(setup.benchmark, train_step.optimizer))
        if settings.resume and world.from_root(self.folder.checkpoint.exists):
            saved = dict(resume.read_checkpoint(setup, self.folder))
            if not self.position.pending:  # on other ranks, an unfinished update may begin again
                saved["pending_count"] = 0
            train_step.restore(saved)
        elif settings.weights is not None and isinstance(train_step.optimizer, torch.optim.Adam | torch.optim.AdamW):
            train_step.start_optimizer(setup.benchmark.reference_adam_state(settings.weights, setup.model))
        return train_step

    def _stage(self, early: bool = False) -> bool:
        """Copy the data to the nodes' own disks. Return False if a signal stopped that."""
        staging, log = self.setup.staging, self._log
        log.start("staging_start")  # as in the reference, even with nothing to stage
        if staging is None:
            log.end("staging_stop")
            return True
        if early:
            self.supervision.enter(barrier.STAGING)
        self.monitor.enter(run_progress.STAGING)
        outcome = staging.copy(lambda: self.stop.raised, functools.partial(self._progress.count, "staging"))
        self.monitor.enter(run_progress.WAITING)
        facts: dict[str, Any] = dict(vars(outcome)) if outcome else {}
        if early and outcome and self.supervision.in_launch:  # a launch has staged once its instances have
            copied = time.monotonic()
            self._wait_for_instances(barrier.STAGED, None)
            facts["waited_seconds"] = round(time.monotonic() - copied, 3)
        log.end("staging_stop", **facts)
        self._progress.say(str(outcome or "staging was stopped"))
        return outcome is not None

    def _wait_for_instances(self, phase: str, untimed_since: float | None) -> None:
        """Wait at a start barrier for the other instances of a launch."""

        def go_on() -> bool:
            self._world.watchdog.progress()
            return not self.stop.raised

        self.supervision.wait(phase, go_on, untimed_since)

    def _flush_caches(self, pipeline: Pipeline) -> None:
        """Drop the data from every node's caches, and log whether that worked."""
        self.supervision.enter(barrier.FLUSHING)
        if obstacle := pipeline.flush_caches(lambda: self.stop.raised):
            self._progress.say(f"warning: caches were not flushed: {obstacle}")
            self.recorder.deviations.append(Reason(Deviation.CACHE_NOT_FLUSHED, "caches were not flushed"))
        self._log.event("cache_clear", obstacle is None)

    def _stop_signal(self) -> int | None:
        """Return the number of a stop signal that any rank has had. Collective: all ranks must call it."""
        numbers = torch.tensor([self.stop.number], device=self._world.hardware.device)
        (number,) = self._world.group.read(self._world.group.all_reduce(numbers, "max"))
        self.stop.number = self.stop.number or number
        return number or None

    def _finish(self, loop: Loop, stop_reason: StopReason) -> RunResult:
        settings, last_step = self.setup.settings, self.position.steps
        self._progress.close()
        if missed := [span.start for span in settings.profile.spans if span.start > last_step]:
            self._progress.say(f"warning: profile.steps has {min(missed)}, but the run ended with step {last_step}")
        signal = self._stop_signal() if stop_reason is StopReason.SIGNAL else None
        if isinstance(self.timer, StepTimer) and stop_reason.is_finished:
            self._world.from_root(functools.partial(self.timer.timing().write, self.folder.path))
        try:
            assert loop.meters.reading is not None
            self.recorder.log_usage(loop.meters.reading)
            if stop_reason is StopReason.SIGNAL or not settings.checkpoint.never:
                loop.save()
            elif settings.checkpoint.best:
                self._world.from_root(loop.best.write)
        finally:  # the result stands even if there is no room for the checkpoint
            result = self.recorder.write_result(stop_reason, signal=signal)
        return result

    def _record_failure(self, error: MlhpcError) -> None:
        self._progress.close()
        with contextlib.suppress(OSError):  # a full disk must not hide the first error
            if self.recorder.result is None and self._loop is not None:
                self._loop.stop_clock("aborted")
                if self._world.size == 1 and self._loop.meters.reading:  # other ranks cannot be asked now
                    self.recorder.log_usage(self._loop.meters.reading)
        with contextlib.suppress(OSError):
            if self.recorder.result is None:
                self.recorder.write_result(StopReason.ERROR, error)
        with contextlib.suppress(OSError, MlhpcError):
            if self._loop is not None:
                self._loop.best.write()
            self.monitor.close()
        self.folder.release()
