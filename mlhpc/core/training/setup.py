"""Everything that training and evaluation need before their first batch. None of it is on the clock."""

import copy
import dataclasses
import functools
import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from mlhpc.core.benchmark import selfcheck
from mlhpc.core.benchmark.base import Benchmark
from mlhpc.core.benchmark.network import new_model
from mlhpc.core.config import trained
from mlhpc.core.config.registry import Description
from mlhpc.core.config.settings import Batching, Settings, plan_batches, plan_eval_batch_size
from mlhpc.core.data import generated
from mlhpc.core.data.datasets import open_data
from mlhpc.core.data.source import Data
from mlhpc.core.data.staging import Staging
from mlhpc.core.distributed.world import World
from mlhpc.core.kernels.tracing import require_compiler
from mlhpc.core.training import checkpoint, fingerprint
from mlhpc.formats.run_folder import RunFolder
from mlhpc.rules import Target


@dataclass
class Setup:
    description: Description
    world: World
    settings: Settings  # as `settle` returns them
    data: Data
    benchmark: Benchmark[Any]
    model: nn.Module
    staging: Staging | None = None
    checksum: str | None = None  # of `weights`, where the rules fix a checkpoint to start from

    def __post_init__(self) -> None:
        self._unstaged = self.data

    @functools.cached_property
    def checkpoint_header(self) -> dict[str, Any]:
        """Return what a checkpoint says of its model and its data. This reads some samples."""
        data = fingerprint.take(self._unstaged)
        return {"settings": trained.to_store(self.settings), "facts": self.benchmark.facts, "data": data}

    @property
    def target(self) -> Target:
        assert self.settings.target is not None
        return dataclasses.replace(self.description.rules.target, value=self.settings.target)


def settle(description: Description, asked: Settings, world: World) -> tuple[Settings, Batching]:
    """Return a copy of the settings with the batch, hardware, seed and target filled in, equal on all ranks."""
    settings, hardware = copy.deepcopy(asked), world.hardware
    batching = world.from_root(lambda: plan_batches(asked, world.size, description.batch_size, hardware.on_gpu))
    settings.batch_size, settings.hparams.gradient_accumulation_frequency = batching.size, batching.accumulation
    settings.eval_batch_size = plan_eval_batch_size(asked, batching, hardware.on_gpu)
    settings.device, settings.precision, settings.backend = hardware.device.type, hardware.precision, hardware.backend
    if asked.seed is None:
        settings.seed = world.from_root(lambda: 1 + secrets.randbelow(2**31 - 1))
    if asked.target is None:
        settings.target = description.rules.target.value
    return settings, batching


def find_data(
    description: Description, settings: Settings, batching: Batching | None, scratch: Path, world: World
) -> Data:
    """Open the user's data, or generate some in `scratch`. Without `batching`, only validation is opened."""
    wanted, sampler = settings.data, description.benchmark().sampler

    if not wanted.given:
        count = sampler.fitting(wanted.generate.train, batching) if batching else wanted.generate.train
        recipe = dataclasses.replace(wanted.generate, train=count)
        edited = not (description.official or description.base or settings.resume)  # a plug-in's code may have been
        generated.provide(description, scratch, recipe, not edited, world.watchdog.progress)
        wanted = dataclasses.replace(wanted, dir=scratch)
    data = open_data(description, wanted, with_train=batching is not None)
    if batching and data.train:
        sampler.check(data.train.count, batching)
    return data


def build(description: Description, settings: Settings, batching: Batching, data: Data, world: World) -> Setup:
    """Make the model, with rank 0's weights on every rank."""
    weights, facts = settings.weights, data.facts
    own = RunFolder(settings.out).checkpoint if settings.resume and settings.out else None
    if own and world.from_root(own.exists):  # the train step restores its weights later
        weights, facts = None, world.from_root(lambda: checkpoint.trained_facts(own, description, data.facts))
    elif weights:
        facts = world.from_root(lambda: checkpoint.trained_facts(weights, description, data.facts))
    benchmark = description.benchmark()(settings, facts, batching, world.hardware, world.group)
    torch.manual_seed(settings.seed)
    model = new_model(benchmark)
    if weights is not None:
        world.from_root(lambda: checkpoint.load_weights(weights, description.name, benchmark, model))
    model.to(world.hardware.device)
    if world.size > 1:
        for value in model.state_dict().values():
            value.copy_(world.group.broadcast(value.contiguous()))
    with world.watchdog.computing():
        selfcheck.check(benchmark, model, data)
        if settings.compile:
            require_compiler(world.hardware.device)
            benchmark.compile(model)
    return Setup(description, world, settings, data, benchmark, model)
