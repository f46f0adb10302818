"""One rank of an assessment: `python -m mlhpc.diagnose.assess.probe BENCH SITE CONFIG KEY=VALUE...`.

It sets up as `mlhpc train` does, and then makes every experiment in that one start.
"""

import contextlib
import dataclasses
import functools
import sys
from pathlib import Path

import torch

from mlhpc.cluster.node import processor_name
from mlhpc.core.config.registry import Description
from mlhpc.core.config.settings import Settings
from mlhpc.core.data.loading.pipeline import Pipeline
from mlhpc.core.distributed.world import World
from mlhpc.core.training.measure import stage_part
from mlhpc.core.training.setup import build, find_data, settle
from mlhpc.diagnose import supervised
from mlhpc.diagnose.assess import measurements, network, operations
from mlhpc.diagnose.assess.affinity import Affinity
from mlhpc.diagnose.assess.computing import Trials
from mlhpc.diagnose.assess.measurements import Measurements, Rank
from mlhpc.diagnose.assess.training import Training
from mlhpc.formats.run_folder import RunFolder

_STAGED_STEPS = 64  # of a larger set, only the samples for this many steps are staged


def _measure(site: str, description: Description, asked: Settings, world: World, folder: RunFolder) -> None:
    settings, batching = settle(description, asked, world)
    world.from_root(lambda: settings.review(batching))
    data = world.from_root(lambda: find_data(description, settings, batching, folder.generated_data, world))
    setup, affinity, hardware = build(description, settings, batching, data, world), Affinity(world), world.hardware
    with contextlib.ExitStack() as cleanup:
        staging = stage_part(setup, _STAGED_STEPS, cleanup) if settings.data.stage_dir is not None else None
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
            updates = training.run(same_batch, folder)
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
            max_epochs=asked.max_epochs,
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
    return supervised.run_rank(name, Path(file), pairs, functools.partial(_measure, site))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
