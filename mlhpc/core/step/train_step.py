"""One rank's model and optimiser: accumulating gradients, summing them over ranks, and updating."""

import gc
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from mlhpc.core.benchmark.base import Batch, Benchmark, Loss
from mlhpc.core.step.cuda_graphs import Graphed, GraphedUpdate


class Report(NamedTuple):
    """What all ranks learn alike from one all-reduce, and so may decide on."""

    loss: float  # over the steps since the previous all-reduce
    steps: int
    stop: bool
    save: bool


# The step's scalars are appended to the gradients, so that they need no collective of their own.
_TOTAL, _COUNT, _PENDING_COUNT, _STOP, _SAVE = range(5)
_SCALARS = 5
_GPU_LAG = 2  # updates; reading a report this late never drains the GPU's queue


class TrainStep:
    def __init__(self, benchmark: Benchmark[Any], model: nn.Module, warmed_up: bool = True) -> None:
        self.model, self._benchmark = model, benchmark
        self._hardware, self._group = benchmark.hardware, benchmark.group
        device = self._hardware.device
        self._parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._optimizer = benchmark.optimizer(self._parameters, model)
        self._scaler = torch.amp.GradScaler(device.type, enabled=self._hardware.precision == "fp16")
        # Dividing by the usual count at once keeps float16 in range; `update` corrects for the true one.
        self._usual_count = benchmark.batching.effective
        self._latest: Loss | None = None
        self._steps = 0
        self._reports: deque[tuple[Tensor, int, Any]] = deque()

        # A lone rank needs no buffer, and saves a pass over the gradients; but a graph needs them to stay in place.
        self._flat = self._group.size > 1 or self._hardware.graphs
        shared = self._parameters if self._flat else []
        self._buffer = torch.zeros(sum(parameter.numel() for parameter in shared) + _SCALARS, device=device)
        *views, self._scalars = self._buffer.split([*(parameter.numel() for parameter in shared), _SCALARS])
        model.zero_grad()
        for parameter, view in zip(shared, views, strict=True):
            parameter.grad = view.as_strided(parameter.shape, parameter.stride())
        self._passes: Callable[[Batch], Loss] = self._forward_and_backward
        self._update: Callable[[float], None] = self._apply
        if self._hardware.graphs and warmed_up:
            self._update = GraphedUpdate(self._apply, self._optimizer, device)
            self._passes = Graphed(self._forward_and_backward)
            model.train()
            for piece in benchmark.pieces(_synthetic(benchmark, benchmark.batching.size)):
                self._passes.capture(piece)

    def accumulate(self, batch: Batch) -> None:
        """One step. An empty batch adds nothing, but its rank still takes part in the all-reduce."""
        self._steps += 1
        self._latest = None
        for piece in self._benchmark.pieces(batch) if batch else ():
            self._latest = self._passes(piece)

    def _forward_and_backward(self, batch: Batch) -> Loss:
        with self._hardware.autocast():
            loss = self._benchmark.loss(self.model, batch)
        self._scaler.scale(loss.total / self._usual_count).backward(inputs=self._parameters)
        self._scalars[_TOTAL] += loss.total.detach()
        self._scalars[_COUNT : _PENDING_COUNT + 1] += loss.weight
        return loss._replace(total=loss.total.detach())

    def update(self, learning_rate: float, stop: bool = False, save: bool = False) -> None:
        """Apply the gradients of all ranks and pending steps. The flags reach every rank in a `Report`."""
        self._scalars[_STOP].fill_(stop)
        self._scalars[_SAVE].fill_(save)
        self._all_reduce()
        self._update(learning_rate)

    def _apply(self, learning_rate: float | Tensor) -> None:
        gradients = [parameter.grad for parameter in self._parameters if parameter.grad is not None]
        correction = self._usual_count / self._scalars[_PENDING_COUNT].clamp(min=1)
        if self._hardware.graphs or not correction.is_cpu or correction != 1:
            torch._foreach_mul_(gradients, correction)
        for group in self._optimizer.param_groups:
            group["lr"] = learning_rate
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._buffer.zero_()
        if not self._flat:
            self.model.zero_grad()

    def park(self) -> None:
        """Move the pending gradients of all ranks to rank 0, whose checkpoint then holds them."""
        if self._steps:
            self._all_reduce()
            self._scalars[_TOTAL : _COUNT + 1] = 0
            if self._group.rank > 0:
                self._buffer.zero_()

    def _all_reduce(self) -> None:
        self._group.all_reduce(self._buffer)
        copy = self._scalars.to("cpu", non_blocking=True, copy=True)
        self._reports.append((copy, self._steps, self._hardware.record_event()))
        self._steps = 0

    def reports(self, all_of_them: bool = False) -> list[Report]:
        """The reports not yet collected; on a GPU, but for the newest, unless all are asked for."""
        ready = []
        while len(self._reports) > (_GPU_LAG if self._hardware.on_gpu and not all_of_them else 0):
            copy, steps, arrived = self._reports.popleft()
            if arrived is not None:
                with self._group.waiting():
                    arrived.synchronize()
            scalars = copy.tolist()
            ready.append(
                Report(scalars[_TOTAL] / max(scalars[_COUNT], 1), steps, scalars[_STOP] > 0, scalars[_SAVE] > 0)
            )
        return ready

    def step_records(self) -> dict[str, float]:
        """The benchmark's records of the latest batch, averaged over the ranks that had one."""
        keys = self._benchmark.step_records
        if not keys:
            return {}
        sums = torch.zeros(len(keys) + 1, device=self._hardware.device)
        if self._latest is not None:
            sums[:-1], sums[-1] = torch.stack(list(self._latest.records())), 1
        *values, ranks = self._group.read(self._group.all_reduce(sums))
        return {key: value / max(ranks, 1) for key, value in zip(keys, values, strict=True)}

    def mean_statistics(self) -> dict[str, Tensor]:
        """Batch norms' running statistics, which each rank keeps for itself, averaged over all ranks."""
        own = {name: value for name, value in self.model.named_buffers() if name.endswith(("_mean", "_var"))}
        if self._group.size == 1 or not own:
            return {}
        means = self._group.all_reduce(torch.cat([value.flatten() for value in own.values()])) / self._group.size
        parts = means.split([value.numel() for value in own.values()])
        return {name: part.view_as(value).clone() for (name, value), part in zip(own.items(), parts, strict=True)}

    def state(self) -> dict[str, Any]:
        """All that the next step depends on. Every rank calls it, after `park`; rank 0's is the one to keep."""
        pending = self._scalars[_PENDING_COUNT].item()
        return {
            "model": {**self.model.state_dict(), **self.mean_statistics()},
            "optimizer": self._optimizer.state_dict(),
            "scaler": self._scaler.state_dict(),
            "pending_count": pending,
            "pending_gradients": [parameter.grad for parameter in self._parameters] if pending else [],
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        # How the optimiser is implemented belongs to this device, not to the one that saved.
        groups = self._optimizer.state_dict()["param_groups"]
        self._optimizer.load_state_dict({"state": state["optimizer"]["state"], "param_groups": groups})
        for parameter, moments in self._optimizer.state.items():
            for name, value in moments.items():
                # Fused kernels walk memory in order, so moments need their parameter's layout.
                if isinstance(value, Tensor) and value.shape == parameter.shape and value.dim():
                    moments[name] = torch.empty_like(parameter).copy_(value)
        if state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])
        if self._group.rank == 0 and state["pending_count"]:
            self._scalars[_PENDING_COUNT] = state["pending_count"]
            for parameter, gradient in zip(self._parameters, state["pending_gradients"], strict=True):
                if gradient is not None:
                    own = torch.empty_like(parameter) if parameter.grad is None else parameter.grad
                    parameter.grad = own.copy_(gradient)


def _synthetic(benchmark: Benchmark[Any], size: int) -> Batch:
    random = np.random.RandomState(0)
    batch = benchmark.collate([benchmark.made_up(random) for _ in range(size)])
    return {name: tensor.to(benchmark.hardware.device) for name, tensor in batch.items()}


def warm_up(benchmark: Benchmark[Any], model: nn.Module, steps: int, eval_batch_size: int) -> None:
    """Run kernels, compilers and the fabric once on synthetic data, and leave the model as it was."""
    steps = max(steps, benchmark.hardware.graphs)  # libraries cannot start up while a graph is being recorded
    if steps == 0:
        return
    before = {name: value.clone() for name, value in model.state_dict().items()}
    train_step = TrainStep(benchmark, model.train(), warmed_up=False)
    for _ in range(steps):
        train_step.accumulate(_synthetic(benchmark, benchmark.batching.size))
        train_step.update(0.0)
    del train_step
    gc.collect()  # it refers to itself, and holds the moments of a whole optimiser
    with torch.no_grad(), benchmark.hardware.autocast():
        for piece in benchmark.pieces(_synthetic(benchmark, eval_batch_size)):
            benchmark.score(model.eval(), piece)
    model.zero_grad()
    model.load_state_dict(before)
