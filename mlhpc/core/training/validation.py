"""One pass over the validation split."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import nn

from mlhpc.core.benchmark.base import Benchmark, DetailedTotals
from mlhpc.core.data.loading.ring import Batch
from mlhpc.core.distributed.world import World
from mlhpc.core.step.scoring import score_batch
from mlhpc.errors import InputError


class Quality(NamedTuple):
    loss: float
    metric: float
    further: dict[str, float]  # the benchmark's `further_metrics`


def validate(
    benchmark: Benchmark[Any],
    model: nn.Module,
    batches: Iterable[Batch],
    world: World,
    stopping: Callable[[], bool] = lambda: False,
) -> Quality | None:
    """Return the mean loss and metric, or None if a rank was asked to stop first. All ranks must call it."""
    names = benchmark.further_metrics
    sums = torch.zeros(4 + 2 * len(names), dtype=torch.float64, device=world.hardware.device)
    model.eval()
    for batch in batches:
        if stopping():
            sums[3] = 1
            break
        for totals in score_batch(benchmark, model, batch):
            for index, value in enumerate(totals):
                sums[index] += value
            if names and isinstance(totals, DetailedTotals):  # a derived benchmark's `score` may give plain ones
                for index, value in enumerate(itertools.chain(*totals.further), 4):
                    sums[index] += value
        world.watchdog.progress()
    # Shards differ in length, so reduce sums and counts, once; a mean of means would be biased.
    loss, metric, count, stopped, *rest = world.group.read(world.group.all_reduce(sums))
    if stopped:
        return None
    if count == 0:
        raise world.agreed(InputError("the validation samples hold nothing to score; use more of them"))
    means = zip(names, rest[::2], rest[1::2], strict=True)
    further = {name: total / weight for name, total, weight in means if weight}
    return Quality(loss / count + benchmark.further_loss(model, further), metric / count, further)
