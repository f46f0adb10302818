"""Doing before the clock, on synthetic samples, all that a first step would do: compiling, autotuning and capturing."""

import contextlib
import math
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from mlhpc.core.benchmark.base import Batch, Benchmark
from mlhpc.core.step.cuda_graphs import GraphedStep
from mlhpc.core.step.scoring import score_batch
from mlhpc.core.step.train_step import TrainStep
from mlhpc.errors import RunError


def warmed_up_step(
    benchmark: Benchmark[Any], model: nn.Module, train_sizes: Collection[int], validation_sizes: Collection[int]
) -> TrainStep:
    """Warm up on batches of each size that this rank will see, and return a step that has not yet trained.

    The model is left as it was. Collective: all ranks must call it.
    """
    hardware, updates = benchmark.hardware, benchmark.settings.warmup_batches
    if updates is None:
        updates = 3 if hardware.on_gpu else 1
    if hardware.graphs or benchmark.settings.compile:
        updates = max(updates, 1)
    train_sizes = sorted(train_sizes, reverse=True)  # compilers tune for the first size that they see
    if updates:
        with _restoring(model):
            _train(benchmark, model, train_sizes, updates)

    if hardware.graphs:
        step: TrainStep = GraphedStep(benchmark, model, [_synthetic_batch(benchmark, size) for size in train_sizes])
    else:
        step = TrainStep(benchmark, model)
    if hardware.precision == "fp16":
        _check_that_an_overflow_is_skipped(step, benchmark)
    if updates:  # last, since the graphs keep their memory and validation must fit beside them
        with _restoring(model):
            for size in sorted(validation_sizes, reverse=True):
                score_batch(benchmark, model.eval(), _synthetic_batch(benchmark, size))
    return step


@contextlib.contextmanager
def _restoring(model: nn.Module) -> Iterator[None]:
    before = {name: value.clone() for name, value in model.state_dict().items()}
    yield
    model.load_state_dict(before)


def _synthetic_batch(benchmark: Benchmark[Any], size: int) -> Batch:
    random = np.random.RandomState(0)
    batch = benchmark.warmup_batch([benchmark.made_up(random) for _ in range(size)])
    return {name: tensor.to(benchmark.hardware.device) for name, tensor in batch.items()}


def _train(benchmark: Benchmark[Any], model: nn.Module, sizes: list[int], updates: int) -> None:
    step = TrainStep(benchmark, model.train())
    for update in range(updates):
        for size in sizes if update == 0 else sizes[:1]:
            step.accumulate(_synthetic_batch(benchmark, size))
        step.update(0.0)
    step.step_records()


def _check_that_an_overflow_is_skipped(step: TrainStep, benchmark: Benchmark[Any]) -> None:
    """Plant an overflow on the last rank. Every rank must keep its weights and lower its loss scale."""
    group, scaler_state = benchmark.group, step.scaler.state()
    weights = [parameter.detach().clone() for parameter in step.parameters]
    gradients = [torch.ones_like(weight) for weight in weights]
    if group.rank == group.size - 1:
        gradients[-1].fill_(math.inf)
    step.gradients.add(gradients)
    step.update(1.0)
    (report,) = step.reports(all_of_them=True)
    is_unchanged = all(map(torch.equal, step.parameters, weights))
    is_sound = report.skipped and is_unchanged and step.scaler.state()["scale"] < scaler_state["scale"]
    if failed := group.count(not is_sound):
        raise RunError(
            f"the loss scaler did not skip a planted overflow on {failed} of {group.size} ranks, so float16 is not "
            "safe here; set precision=bf16 or precision=fp32"
        )
    step.scaler.restore(scaler_state)
