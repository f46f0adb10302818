"""One training run from its settings to its result: what comes before and after the timed loop."""

import contextlib
import functools
import itertools
import sys
import time
from collections.abc import Callable
from typing import Any, TextIO

from mlhpc.cluster import rank_env
from mlhpc.core.config import loader as config_loader
from mlhpc.core.config.registry import Description
from mlhpc.core.config.settings import Settings
from mlhpc.core.data import page_cache
from mlhpc.core.data.loader import Loader
from mlhpc.core.data.staging import Staging
from mlhpc.core.distributed import barrier
from mlhpc.core.distributed.world import RUNS, World, join
from mlhpc.core.metrics import meters
from mlhpc.core.training import eligibility, provenance, resume
from mlhpc.core.training.loop import Loop, Position
from mlhpc.core.training.setup import Setup, build, find_data, settle
from mlhpc.core.training.step import Learner, warm_up
from mlhpc.errors import MlhpcError
from mlhpc.formats import mllog, reasons, versions
from mlhpc.formats.reasons import Deviation, Reason, StopReason
from mlhpc.formats.run_folder import RunFolder, fresh_name
from mlhpc.formats.usage import Usage
from mlhpc.rules import OFFICIAL
from mlhpc.utils import files
from mlhpc.utils.progress import Progress
from mlhpc.utils.signals import StopRequest

Result = dict[str, Any]


def _header(setup: Setup) -> dict[str, Any]:
    settings, world, batching = setup.settings, setup.world, setup.benchmark.batching
    assert setup.data.train is not None
    return {
        "submission_benchmark": setup.description.name,
        **{f"submission_{key}": value for key, value in vars(settings.submission).items()},
        "seed": settings.seed,
        "number_of_ranks": world.size,
        "number_of_nodes": len(world.nodes),
        "accelerators_per_node": max(map(len, world.nodes)) if world.hardware.on_gpu else 0,
        "train_samples": setup.data.train.count,
        "eval_samples": setup.data.validation.count,
        mllog.EFFECTIVE_BATCH_RECORD: batching.effective,
        "global_batch_size": batching.effective,
        "gradient_accumulation_steps": batching.accumulation,
        **setup.benchmark.hyperparameters(),
    }


def _flush_caches(setup: Setup, progress: Progress) -> bool:
    """Once per node. True if the data is now in no node's memory."""
    world, obstacle = setup.world, None
    world.group.barrier()
    if world.local_rank == 0:
        paths = itertools.chain.from_iterable(source.files() for source in setup.data.sources)
        obstacle = page_cache.flush(setup.settings.cache, paths, world.watchdog.progress)
    unflushed = world.group.count(obstacle is not None)
    if unflushed:
        progress.say(f"warning: caches were not flushed on {unflushed} node(s){f': {obstacle}' if obstacle else ''}")
    return not unflushed


class _Run:
    def __init__(
        self, setup: Setup, folder: RunFolder, announce: Callable[[Result], None], supervision: barrier.Supervision
    ) -> None:
        self._setup, self._folder, self._announce, self._supervision = setup, folder, announce, supervision
        self._progress = Progress(setup.world.is_root)
        self._position = Position()
        self._reasons = eligibility.data_deviations(setup.description, setup.data)
        self._reasons += eligibility.settings_deviations(setup.description, setup.settings)
        self._versions = provenance.versions() if setup.world.is_root else {}
        self._loop: Loop | None = None
        self._result: Result | None = None
        self._stream: TextIO | None = None
        self._usage = Usage()
        self._earlier_usage: list[Usage] = []

    def execute(self, began_ms: int, stop: StopRequest) -> Result:
        setup, folder, progress = self._setup, self._folder, self._progress
        settings, world = setup.settings, setup.world
        saved = resume.saved_state(setup, folder)
        if saved is not None:
            self._position = Position.from_saved(saved["position"])
        if settings.resume:
            reached = self._position if saved else None
            finished = world.from_root(lambda: resume.finished_result(setup, folder, reached))
            if finished is not None:
                progress.say("nothing is left to do; to train on, raise max_epochs or max_steps, or tighten the target")
                if world.is_root:
                    self._announce(finished)
                return finished

        world.from_root(self._claim)
        world.watchdog.on_failure = self._record_failure
        log = mllog.RunLog(self._stream)
        if settings.resume:
            log.event(mllog.RESUMED_RECORD, {"epoch": self._position.epochs, "step": self._position.steps})
        log.start("init_start", time_ms=began_ms)
        log.events({key: value for key, value in _header(setup).items() if value is not None})
        self._introduce()

        with contextlib.closing(Loader(setup.data.sources, setup.benchmark.collate, world.hardware)) as loader:
            steps = settings.warmup_batches
            steps = (3 if world.hardware.on_gpu else 1) if steps is None else steps
            assert settings.eval_batch_size is not None
            shard = -(-setup.data.validation.count // world.size)
            with world.watchdog.computing():
                warm_up(setup.benchmark, setup.model, steps, min(settings.eval_batch_size, shard))
            learner = Learner(setup.benchmark, setup.model)
            if saved is not None:
                learner.restore(dict(saved))
                del saved
            # The checker limits initialisation to 30 minutes, so what may take long comes after it.
            world.group.barrier()
            log.end("init_stop")
            staged_early = setup.staging is not None and not setup.staging.timed
            proceed, untimed_since = True, began_ms / 1000
            if staged_early:
                staging_began = time.time()
                proceed = self._stage(log, stop, early=True)
                untimed_since += time.time() - staging_began
            else:
                self._wait(barrier.STAGED, stop, untimed_since)
            self._supervision.enter(barrier.FLUSHING)
            flushed = _flush_caches(setup, progress)
            if not flushed:
                self._reasons.append(Reason(Deviation.CACHE_NOT_FLUSHED, "caches were not flushed"))
            log.event("cache_clear", flushed)
            log.standing(self._reasons, None if setup.description.name in OFFICIAL else setup.description.rules)
            self._wait(barrier.READY, stop, untimed_since)
            # A run that starts its clock stays in a time to solution for good, so one that must stop does not.
            if self._supervision.in_launch and world.group.count(stop.raised):
                return self._record(StopReason.SIGNAL)
            self._supervision.enter(barrier.TRAINING)
            self._loop = Loop(setup, learner, loader, self._position, folder, log, progress, stop)
            ending = self._loop.run(lambda: proceed if staged_early else self._stage(log, stop))

        progress.close()
        self._warn_of_missed_traces()
        try:
            assert self._loop.meters.reading is not None
            self._account(meters.gathered(self._loop.meters.reading, world.group))
            log.usage(self._usage)
            if ending is StopReason.SIGNAL or not settings.checkpoint.never:
                self._loop.save()
        finally:  # the result stands even if there is no room for the checkpoint
            result = self._record(ending)
        return result

    def _wait(self, phase: str, stop: StopRequest, untimed_since: float | None) -> None:
        """For the other instances of a launch."""

        def go_on() -> bool:
            self._setup.world.watchdog.progress()
            return not stop.raised

        self._supervision.wait(phase, go_on, untimed_since)

    def _stage(self, log: mllog.RunLog, stop: StopRequest, early: bool = False) -> bool:
        """False if a signal stopped it. As in the reference, the events are logged even with nothing to stage."""
        staging = self._setup.staging
        log.start("staging_start")
        if staging is None:
            log.end("staging_stop")
            return True
        if early:
            self._supervision.enter(barrier.STAGING)
        outcome = staging.copy(lambda: stop.raised, functools.partial(self._progress.count, "staging"))
        facts: dict[str, Any] = dict(vars(outcome)) if outcome else {}
        if early and outcome and self._supervision.in_launch:  # a launch has staged once its instances have
            copied = time.monotonic()
            self._wait(barrier.STAGED, stop, None)
            facts["waited_seconds"] = round(time.monotonic() - copied, 3)
        log.end("staging_stop", **facts)
        self._progress.say(str(outcome or "staging was stopped"))
        return outcome is not None

    def _claim(self) -> None:
        settings, folder = self._setup.settings, self._folder
        self._stream = folder.open_log(settings.resume)
        if settings.resume:
            self._earlier_usage = resume.earlier_usage(folder, self._position)
            folder.reopen(self._stream)
        files.write_text(folder.config, config_loader.dump(self._setup.description.name, settings))
        folder.write_metrics(self._position.history)

    def _introduce(self) -> None:
        setup, say = self._setup, self._progress.say
        hardware, batching = setup.world.hardware, setup.benchmark.batching
        say(
            f"{setup.description.name}: {batching.ranks} rank(s) on {hardware.device.type} in {hardware.precision}, "
            f"global batch {batching.effective}, seed {setup.settings.seed}, target {setup.target}"
        )
        say(f"writing to {self._folder.path}")
        if self._position.steps:
            say(f"resuming after step {self._position.steps}")
        if self._reasons:
            say(f"unofficial: {'; '.join(reasons.texts(self._reasons))}")

    def _warn_of_missed_traces(self) -> None:
        last = self._position.steps
        if missed := [span.start for span in self._setup.settings.profile.spans if span.start > last]:
            self._progress.say(f"warning: profile.steps has {min(missed)}, but the run ended with step {last}")

    def _account(self, ranks: list[meters.Reading]) -> None:
        self._usage = Usage.of_all([*self._earlier_usage, meters.usage_of(ranks, len(self._setup.world.nodes))])

    def _record(self, stop_reason: StopReason, error: MlhpcError | None = None) -> Result:
        setup, position = self._setup, self._position
        last = position.history[-1] if position.history else {}
        self._result = {
            "format": versions.RESULT.version,
            "benchmark": setup.description.name,
            "status": stop_reason.status,
            "stop_reason": stop_reason.value,
            "reason": str(error or stop_reason.text),
            "official": not self._reasons,
            "unofficial_because": reasons.texts(self._reasons),
            "deviations": reasons.documents(self._reasons),
            "eval_metric": last.get("eval_metric"),
            "eval_loss": last.get("eval_loss"),
            "target": setup.target.value,
            "epochs": last.get("epoch", 0),
            "steps": position.steps,
            "seconds": position.seconds,
            **self._usage.document(),
            "seed": setup.settings.seed,
            "ranks": setup.world.size,
            "effective_batch_size": setup.benchmark.batching.effective,
            "rules": setup.settings.rules,
            "resumed": setup.settings.resume,
            "out": str(self._folder.path),
            "command": sys.argv,
            "versions": self._versions,
            "hardware": provenance.hardware(setup.world),
        }
        if self._stream is not None:
            self._folder.write_result(self._result)
            self._announce(self._result)
            self._stream.close()
        return self._result

    def _record_failure(self, error: MlhpcError) -> None:
        self._progress.close()
        if self._result is None:
            with contextlib.suppress(OSError):  # a full disk must not hide the first error
                if self._loop is not None:
                    self._loop.stop_clock("aborted")
                    if self._setup.world.size == 1 and self._loop.meters.reading:  # other ranks cannot be asked now
                        self._account([self._loop.meters.reading])
                        mllog.RunLog(self._stream).usage(self._usage)
            with contextlib.suppress(OSError):
                self._record(StopReason.ERROR, error)


def _prepare(description: Description, asked: Settings, world: World) -> tuple[Setup, RunFolder]:
    """Refuse bad input before the folder is claimed, so that the same `out` serves the corrected command."""
    settings, batching = settle(description, asked, world)
    for warning in world.from_root(lambda: settings.review(batching)):
        Progress(world.is_root).say(f"warning: {warning}")
    world.from_root(lambda: settings.profile.check_ranks(world.size))
    settings.out = settings.out or world.from_root(lambda: RUNS.absolute() / fresh_name(description.name))
    folder = RunFolder(settings.out)
    if not settings.resume:
        world.from_root(folder.check_free)
    data = world.from_root(lambda: find_data(description, settings, batching, folder.generated_data, world))
    return build(description, settings, batching, data, world), folder


def train(description: Description, settings: Settings, announce: Callable[[Result], None] = lambda _: None) -> Result:
    """Be one rank of a run. Rank 0 calls `announce` with the result, even that of a failure."""
    began_ms = time.time_ns() // 10**6
    supervision = barrier.Supervision(rank_env.discover().rank == 0)
    with contextlib.ExitStack() as outlasting, join(settings) as world:
        supervision.progress, supervision.device = lambda: world.watchdog.total_progress, world.hardware.device.type
        supervision.enter(barrier.PREPARING)
        stop = outlasting.enter_context(StopRequest().listening())
        setup, folder = _prepare(description, settings, world)
        if settings.data.stage_dir is not None:
            setup.staging = staging = Staging(description.name, setup.settings, setup.data, world)
            outlasting.callback(staging.close)
            setup.data, setup.benchmark.order = staging.data, staging.confine(setup.benchmark.order)
        return _Run(setup, folder, announce, supervision).execute(began_ms, stop)
