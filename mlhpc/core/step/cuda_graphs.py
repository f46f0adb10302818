"""Replaying a step from two CUDA graphs, its passes and its update. Off by default: it has not run on a GPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mlhpc.core.benchmark.base import Batch, Loss

_MOST_GRAPHS = 64  # batches of further shapes run without one


class Graphed:
    """One graph per shape of batch, all in one pool of memory. `step` may touch only tensors that stay in place."""

    def __init__(self, step: Callable[[Batch], Loss]) -> None:
        self._step, self._pool = step, torch.cuda.graph_pool_handle()
        self._graphs: dict[tuple[Any, ...], tuple[torch.cuda.CUDAGraph, Batch, Loss]] = {}

    def capture(self, batch: Batch) -> tuple[Any, ...]:
        """Record the step for batches of this shape, without running it."""
        shapes = tuple(tensor.shape for tensor in batch.values())
        if shapes not in self._graphs and len(self._graphs) < _MOST_GRAPHS:
            graph, inputs = torch.cuda.CUDAGraph(), {name: tensor.clone() for name, tensor in batch.items()}
            # The loader's thread goes on pinning memory meanwhile.
            with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
                loss = self._step(dict(inputs))
            self._graphs[shapes] = graph, inputs, loss
        return shapes

    def __call__(self, batch: Batch) -> Loss:
        recorded = self._graphs.get(self.capture(batch))
        if recorded is None:
            return self._step(batch)
        graph, inputs, loss = recorded
        for name, tensor in batch.items():
            inputs[name].copy_(tensor)
        graph.replay()
        return loss


class GraphedUpdate:
    """The first update runs as it is, since it makes the optimiser's state. The rate reaches the graph as a tensor."""

    def __init__(self, apply: Callable[[Tensor], None], optimizer: torch.optim.Optimizer, device: torch.device) -> None:
        self._apply, self._rate = apply, torch.zeros((), device=device)
        self._graph: torch.cuda.CUDAGraph | None = None
        self._has_run = False
        for group in optimizer.param_groups:
            if "capturable" in group:
                group["capturable"] = True

    def __call__(self, rate: float) -> None:
        self._rate.fill_(rate)
        if not self._has_run:
            self._apply(self._rate)
            self._has_run = True
            return
        if self._graph is None:
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph, capture_error_mode="thread_local"):
                self._apply(self._rate)
        self._graph.replay()
