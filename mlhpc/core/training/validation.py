"""One pass over the validation split."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import nn

from mlhpc.core.benchmark.base import Benchmark
from mlhpc.core.data.loading.ring import Batch
from mlhpc.core.distributed.world import World
from mlhpc.core.step.scoring import score_batch
from mlhpc.errors import InputError


class Quality(NamedTuple):
    loss: float
    metric: float


def validate(
    benchmark: Benchmark[Any],
    model: nn.Module,
    batches: Iterable[Batch],
    world: World,
    stopping: Callable[[], bool] = lambda: False,
) -> Quality | None:
    """Return the mean loss and metric, or None if a rank was asked to stop first. All ranks must call it."""
    sums = torch.zeros(4, dtype=torch.float64, device=world.hardware.device)
    model.eval()
    for batch in batches:
        if stopping():
            sums[-1] = 1
            break
        for totals in score_batch(benchmark, model, batch):
            for index, value in enumerate(totals):
                sums[index] += value
        world.watchdog.progress()
    # Shards differ in length, so reduce sums and counts, once; a mean of means would be biased.
    loss, metric, count, stopped = world.group.read(world.group.all_reduce(sums))
    if stopped:
        return None
    if count == 0:
        raise world.agreed(InputError("the validation samples hold nothing to score; use more of them"))
    return Quality(loss / count, metric / count)
