"""A train step that is replayed from graphs: one for the passes of each shape of batch, and one for the update.

The all-reduce of the gradients runs between them. Nothing is captured once training has begun, since a capture empties
torch's caches of device and pinned memory.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mlhpc.core.benchmark.base import Batch, Benchmark, Loss
from mlhpc.core.step.gradients import FlatGradients
from mlhpc.core.step.train_step import TrainStep
from mlhpc.errors import RunError


class _Passes(NamedTuple):
    graph: Any
    inputs: Batch
    outputs: tuple[Loss, Sequence[Tensor | None]]


def _shapes(piece: Batch) -> frozenset[tuple[str, torch.Size, torch.dtype]]:
    return frozenset((name, tensor.shape, tensor.dtype) for name, tensor in piece.items())


class GraphedStep(TrainStep):
    """Captures the shapes of `examples`, which must have been warmed up. Any other shape runs without a graph."""

    def __init__(self, benchmark: Benchmark[Any], model: nn.Module, examples: Sequence[Batch]) -> None:
        super().__init__(benchmark, model)
        self._passes: dict[Any, _Passes] = {}
        self._update: Any = None
        self._rate = torch.zeros((), device=self._hardware.device)
        # The graphs share their memory, so the outputs of one are used before another runs. Small ones then fit into
        # the blocks of the largest.
        pool = self._hardware.module.graph_pool_handle()
        pieces = {_shapes(piece): piece for batch in examples for piece in benchmark.pieces(batch)}
        model.train()
        for shapes, inputs in sorted(pieces.items(), key=lambda item: -sum(map(torch.numel, item[1].values()))):
            with self._capturing(pool) as graph:
                outputs = super()._differentiate(dict(inputs))
            self._passes[shapes] = _Passes(graph, inputs, outputs)
        self._capture_update()

    @contextlib.contextmanager
    def _capturing(self, pool: Any = None) -> Iterator[Any]:
        graph = self._hardware.new_graph()
        try:
            with self._hardware.capturing(graph, pool):
                yield graph
        except RuntimeError as error:
            cause = str(error).strip().partition("\n")[0]
            raise RunError(f"the step cannot be captured in a graph ({cause}); set gpu.graphs=false") from error

    def _capture_update(self) -> None:
        """Capture the update of all parameters, if the optimiser can do it without the host."""
        if not self._driver.skips_on_device:
            return
        assert isinstance(self.gradients, FlatGradients)
        pending, self.gradients.sums = self.gradients.sums, list(self.gradients.views)
        self._create_optimizer_state(self.gradients.views)
        groups = [group for group in self.optimizer.param_groups if "capturable" in group]
        for group in groups:
            group["capturable"] = True  # fused Adam asks for this in a capture, and warns of it outside one
        if self._update is not None:  # here, since destroying a graph during a capture breaks that capture
            self._update.reset()
            self._update = None
        with self._capturing() as graph:
            super()._optimize(self._rate)
        self._update = graph
        for group in groups:
            group["capturable"] = False
        self.gradients.sums = pending

    def _create_optimizer_state(self, like: Sequence[Tensor]) -> None:
        """Take a skipped step. State that a graph created would be created anew by every replay."""
        for parameter, gradient in zip(self.parameters, like, strict=True):
            parameter.grad = torch.zeros_like(gradient)
        self._driver.step(skip=torch.ones_like(self._rate))
        self.model.zero_grad()

    def _differentiate(self, piece: Batch) -> tuple[Loss, Sequence[Tensor | None]]:
        passes = self._passes.get(_shapes(piece))
        if passes is None:
            return super()._differentiate(piece)
        for name, tensor in piece.items():
            passes.inputs[name].copy_(tensor)
        passes.graph.replay()
        return passes.outputs

    def _optimize(self, learning_rate: float | Tensor) -> None:
        if self._update is None or any(gradient is None for gradient in self.gradients.sums):
            super()._optimize(learning_rate)
        else:
            self._rate.fill_(learning_rate)
            self._update.replay()

    def _restore_optimizer(self, state: dict[str, Any]) -> None:
        super()._restore_optimizer(state)
        self._capture_update()  # the optimiser's state is in new tensors

    def close(self) -> None:
        """Release the graphs. NCCL never finishes destroying a communicator that a live graph has captured."""
        for graph in [self._update, *(passes.graph for passes in self._passes.values())]:
            if graph is not None:
                graph.reset()
        self._passes, self._update = {}, None
