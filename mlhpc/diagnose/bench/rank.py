"""One rank of a bench. A launch starts it as `python -m mlhpc.diagnose.bench.rank BENCH TASK CONFIG KEY=VALUE...`."""

import contextlib
import dataclasses
import json
import math
import sys
from pathlib import Path

import numpy as np
from torch import nn

from mlhpc.core.config import schema
from mlhpc.core.config.registry import Description
from mlhpc.core.config.settings import Batching, Settings
from mlhpc.core.data.loading.pipeline import Pipeline
from mlhpc.core.data.sampler import WeightedSampler, validation_share
from mlhpc.core.distributed.world import World
from mlhpc.core.metrics.step_timer import Window
from mlhpc.core.step.train_step import report_lag
from mlhpc.core.step.warmup import warmed_up_step
from mlhpc.core.training.measure import Cycling, TimedTraining, stage_part
from mlhpc.core.training.setup import Setup, build, find_data, settle
from mlhpc.diagnose import supervised
from mlhpc.diagnose.bench import record
from mlhpc.diagnose.bench.task import ANSWER_FILE, COMPARED_UPDATES, Answer, Task, planned_work
from mlhpc.formats.run_folder import RunFolder
from mlhpc.utils import files
from mlhpc.utils.progress import Progress
from mlhpc.utils.text import counted

# By whether the rank is on a GPU.
_WARMUP_STEPS, _MOST_STEPS, _VALIDATION_BATCHES = {False: 2, True: 10}, {False: 200, True: 2000}, {False: 1, True: 16}
_CYCLE_DRAWS, _CYCLE_UPDATES = 2**22, (256, 2560)  # an epoch of repeated samples has about so many, within these
_STAGED_STEPS = 256


def _rounded_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


def _window(task: Task, setup: Setup) -> Window:
    """Return the steps to time. Both they and the warm-up are whole updates, unless whole epochs are asked for."""
    assert setup.data.train is not None
    sampler, batching, hardware = setup.benchmark.sampler, setup.benchmark.batching, setup.world.hardware
    if task.epochs is not None:
        return Window(0, task.epochs * sampler.steps(setup.data.train.count, batching), period=sampler.period)
    # Workers deliver in rounds. The first round has nothing to hide behind, and only whole ones show their rate.
    workers, unit = setup.world.from_root(lambda: max(hardware.workers, 1)), sampler.period * batching.accumulation
    warmup = _rounded_up(max(_WARMUP_STEPS[hardware.on_gpu], workers), unit)
    if task.warmup_steps is not None:
        warmup = _rounded_up(task.warmup_steps, batching.accumulation)
    if task.is_trial:  # its first updates are compared, timed or not
        warmup = max(warmup, (COMPARED_UPDATES - 1) * batching.accumulation)
    if task.steps is not None:
        return Window(warmup, _rounded_up(task.steps, batching.accumulation), period=sampler.period)
    fewest = max(_rounded_up(task.fewest_steps, unit), 2 * unit)
    most = max(fewest, _rounded_up(_MOST_STEPS[hardware.on_gpu], unit))
    overrun = report_lag(hardware) * batching.accumulation
    return Window(warmup, most, fewest, task.seconds, _rounded_up(workers, unit), sampler.period, overrun)


def _cycle_length(settings: Settings, batching: Batching, task: Task) -> int | None:
    """Return the draws in an epoch that goes round the generated samples, or None if each is drawn once."""
    if settings.data.given:
        return None
    if task.epochs is not None:  # with less than an update, some ranks would have no work
        return batching.effective if settings.data.generate.train < batching.effective else None
    # Each epoch begins with nothing read ahead, so the timed steps should fit into one.
    fewest, most = _CYCLE_UPDATES
    return min(max(_CYCLE_DRAWS // batching.effective, fewest), most) * batching.effective


def _staged_steps(task: Task, setup: Setup, window: Window) -> int:
    """Return the steps whose samples are staged. Trials must all draw from the same samples, whatever their batch."""
    if not task.is_trial:
        return window.warmup + (_STAGED_STEPS if window.seconds < math.inf else window.most)
    batching = setup.benchmark.batching
    updates = -(-_STAGED_STEPS * setup.description.batch_size * batching.ranks // batching.effective)
    return max(updates, COMPARED_UPDATES) * batching.accumulation


def _validated(task: Task, setup: Setup) -> list[int] | None:
    """Return the samples on which this rank times validation, or None for its whole share."""
    world, count, batch = setup.world, setup.data.validation.count, setup.settings.eval_batch_size
    assert batch is not None
    length = _VALIDATION_BATCHES[world.hardware.on_gpu] * batch
    if task.is_trial:  # two samples equally often, so that the loss does not depend on the batch
        return [0, 1 % count] * (length if length % 2 else length // 2)
    if task.epochs is not None and count >= world.size:
        return None
    return np.resize(validation_share(count, world.rank, world.size) or [world.rank % count], length).tolist()


def _switch_off_dropout(settings: Settings) -> None:
    """Its masks depend on the layout, the compiler and the batch, so with it no two trials' losses would agree."""
    for name, value in vars(settings.hparams).items():
        if "dropout" in name and isinstance(value, bool | float):
            setattr(settings.hparams, name, type(value)(0))


def _set_up(description: Description, settings: Settings, batching: Batching, task: Task, world: World) -> Setup:
    filled = Batching(1, 1, 1) if _cycle_length(settings, batching, task) else batching
    data = world.from_root(lambda: find_data(description, settings, filled, Path(task.scratch), world))
    if task.is_trial:
        _switch_off_dropout(settings)
    setup = build(description, settings, batching, data, world)
    if task.is_trial:
        for layer in setup.model.modules():
            if isinstance(layer, nn.modules.dropout._DropoutNd):
                layer.p = 0.0
    return setup


def measure(description: Description, asked: Settings, task: Task, world: World, folder: RunFolder) -> Answer:
    """Time the training loop, and then describe what was timed. Collective: all ranks must call it."""
    settings, batching = settle(description, asked, world)
    world.from_root(lambda: settings.review(batching))
    applied = schema.flat(settings) | {"threads": world.hardware.threads, "data.workers": world.hardware.workers}
    applied["bench.warmup_steps"] = task.warmup_steps
    progress, work = Progress(world.is_root), planned_work(settings)
    progress.say(
        f"{description.name}, preset {settings.preset}: {counted(world.size, 'rank')} on {settings.device} in "
        f"{settings.precision}, global batch {batching.effective}"
    )
    setup = _set_up(description, settings, batching, task, world)
    work |= world.from_root(lambda: record.opened_work(setup))
    real_sampler = setup.benchmark.sampler
    if (length := _cycle_length(settings, batching, task)) and not isinstance(real_sampler, WeightedSampler):
        setup.benchmark.sampler = Cycling(length=length)
    window, cached_because = _window(task, setup), None

    with contextlib.ExitStack() as cleanup:
        if settings.data.given and settings.data.stage_dir is not None:
            stage_part(setup, _staged_steps(task, setup, window), cleanup)
        validated = _validated(task, setup)
        pipeline = cleanup.enter_context(contextlib.closing(Pipeline(setup.data, setup.benchmark, world, validated)))
        timed = TimedTraining(setup, pipeline, window)
        with world.watchdog.computing():
            train_step = warmed_up_step(setup.benchmark, setup.model, *pipeline.batch_sizes())
        world.before_close.callback(train_step.close)
        if settings.data.given:
            cached_because = pipeline.flush_caches()
        pipeline.start()
        validation_seconds, validation_loss = timed.validate()

        def between_epochs() -> None:
            if settings.data.given and task.epochs is None:  # so that a small data set can stand in for a large one
                pipeline.flush_caches()

        if window.seconds == math.inf:
            timed.timer.on_step = lambda done: progress.count("timed steps", max(done, 0), window.most)
        timed.train(train_step, folder, between_epochs)
        progress.close()
        timing, usage = timed.timer.timing(), timed.usage()

    per_rank = len(validated) if validated else setup.data.validation.count / world.size
    size = record.size(setup, timing, usage, per_rank * world.size / validation_seconds, task.epochs)
    size |= record.projection(setup, real_sampler, work, size)
    size |= record.surroundings(world, applied)
    return Answer(
        size,
        work,
        cached_because,
        timed.timer.losses[:COMPARED_UPDATES],
        validation_loss if math.isfinite(validation_loss) else None,
        any(isinstance(layer, nn.modules.batchnorm._BatchNorm) for layer in setup.model.modules()),
    )


def main(name: str, task: str, file: str, *pairs: str) -> int:
    def answer(description: Description, settings: Settings, world: World, folder: RunFolder) -> None:
        found = measure(description, settings, Task(**json.loads(task)), world, folder)
        if world.is_root:
            files.write_json(folder.path / ANSWER_FILE, dataclasses.asdict(found))

    return supervised.run_rank(name, Path(file), pairs, answer)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
