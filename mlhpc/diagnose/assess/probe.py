"""One rank of an assessment: `python -m mlhpc.diagnose.assess.probe BENCH SITE CONFIG KEY=VALUE...`.

It sets up as `mlhpc train` does, and then makes every experiment in that one start.
"""

import contextlib
import dataclasses
import os
import sys
import time
from pathlib import Path

import torch

from mlhpc.cluster import rank_env
from mlhpc.cluster.node import processor_name
from mlhpc.core.config import loader as config_loader
from mlhpc.core.config import registry
from mlhpc.core.config.registry import Description
from mlhpc.core.config.settings import Settings
from mlhpc.core.data.loading.pipeline import Pipeline
from mlhpc.core.data.staging import Staging
from mlhpc.core.distributed import barrier
from mlhpc.core.distributed.world import World, join
from mlhpc.core.training.setup import Setup, build, find_data, settle
from mlhpc.diagnose.assess import measurements, network, operations
from mlhpc.diagnose.assess.affinity import Affinity
from mlhpc.diagnose.assess.computing import Trials
from mlhpc.diagnose.assess.measurements import Measurements, Rank
from mlhpc.diagnose.assess.training import Training
from mlhpc.errors import MlhpcError
from mlhpc.formats.run_folder import RunFolder

_STAGED_STEPS = 64  # of a larger set, only the samples for so many steps are staged


def _stage(setup: Setup, cleanup: contextlib.ExitStack) -> float | None:
    """Stage the data, and return the seconds per training sample if the rules time that."""
    train, validation, batching = setup.data.train, setup.data.validation, setup.benchmark.batching
    assert train is not None
    whole = train.count
    train.count = min(whole, setup.benchmark.sampler.fitting(_STAGED_STEPS * batching.per_step, batching))
    validation.count = max(1, validation.count * train.count // whole)
    staging = Staging(setup.description.name, setup.settings, setup.data, setup.world)
    staging.private |= train.count < whole  # a part is of no use to a later run
    cleanup.callback(staging.close)
    began = time.perf_counter()
    staging.copy(lambda: False, lambda done, total: None)
    setup.data, setup.benchmark.sampler = staging.data, staging.confine(setup.benchmark.sampler)
    return (time.perf_counter() - began) / train.count if staging.timed else None


def _measure(description: Description, asked: Settings, world: World, site: str, folder: RunFolder) -> None:
    settings, batching = settle(description, asked, world)
    world.from_root(lambda: settings.review(batching))
    data = world.from_root(lambda: find_data(description, settings, batching, folder.generated_data, world))
    setup, affinity, hardware = build(description, settings, batching, data, world), Affinity(world), world.hardware
    with contextlib.ExitStack() as cleanup:
        staging = _stage(setup, cleanup) if settings.data.stage_dir is not None else None
        source = setup.data.train
        assert source is not None
        with contextlib.closing(Pipeline(setup.data, setup.benchmark, world)) as pipeline:
            samples = [source.read(index * source.count // batching.size) for index in range(batching.size)]
            samples = [{name: array.copy() for name, array in sample.items()} for sample in samples]  # off the files
            with world.watchdog.computing():
                count, counted = world.from_root(lambda: operations.per_sample(setup.benchmark, samples))
                trials = Trials(setup, affinity.seat, samples)
            with affinity.watching():
                same_batch, on_cores, lone = trials.run()
            del trials  # it holds a second model
            training = Training(setup, pipeline)
            updates = training.run(samples, same_batch)
        read, read_cpu = training.reading()
    torch.set_num_threads(1)  # idle threads spin, and would be taken for a slow network
    times = network.measure(world, sum(value.numel() for value in setup.model.parameters() if value.requires_grad))
    own = Rank(affinity.seat, updates, same_batch, on_cores, read, read_cpu)
    ranks = world.group.all_gather_object(dataclasses.asdict(own))
    if world.is_root:
        Measurements(
            benchmark=description.name,
            site=site,
            device=hardware.device.type,
            processor=hardware.gpu_name or processor_name(),
            precision=hardware.precision,
            backend=hardware.backend,
            batch_size=batching.size,
            accumulation=batching.accumulation,
            max_epochs=settings.max_epochs,
            data=str(settings.data.dir or source.path(0).parent) if settings.data.given else None,
            cached_because=training.cached_because,
            staging=staging,
            operations=count,
            counted=counted,
            ranks=list(map(measurements.rank_from, ranks)),
            lone=lone,
            network=times,
        ).write(folder.path / measurements.FILE)


def main(name: str, site: str, file: str, *pairs: str) -> int:
    try:
        description = registry.find(name)
        settings = config_loader.load(description, Path(file), pairs)
        assert settings.out is not None
        supervision = barrier.Supervision(rank_env.discover().rank == 0)
        with join(settings) as world:
            supervision.progress = lambda: world.watchdog.total_progress
            supervision.enter(barrier.TRAINING)
            _measure(description, settings, world, site, RunFolder(settings.out))
    except MlhpcError as error:
        os.write(2, f"mlhpc: error: {error}\n".encode(errors="backslashreplace"))
        return error.exit_status
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
