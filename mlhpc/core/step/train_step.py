"""One rank's model and optimiser: accumulating gradients, summing them over the ranks, and updating."""

import contextlib
import copy
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mlhpc.core.benchmark.base import Batch, Benchmark, Loss
from mlhpc.core.distributed.device import Hardware
from mlhpc.core.kernels import float16
from mlhpc.core.step import recipe
from mlhpc.core.step.averaging import WeightAverage
from mlhpc.core.step.gradients import FlatGradients, Gradients
from mlhpc.core.step.half_weights import HalfWeights
from mlhpc.core.step.optimizer import OptimizerDriver
from mlhpc.core.step.scaler import DynamicLossScaler, LossScaler


class Report(NamedTuple):
    """What all ranks learn alike from one all-reduce, and so may decide on."""

    loss: float  # over the steps since the previous all-reduce
    steps: int
    stop: bool
    save: bool
    skipped: bool  # float16 overflowed, so the weights stayed as they were


# The step's scalars are appended to the gradients, so that they need no collective of their own. The two counts are of
# samples: those in the summed loss, and those in the gradients, which can outlast an epoch.
_TOTAL, _COUNT, _PENDING_COUNT, _STOP, _SAVE, _SKIP = range(6)
_SCALARS = 6


def report_lag(hardware: Hardware) -> int:
    """Return how many updates later a report is read. Reading it this late never drains a GPU's queue."""
    return 2 if hardware.on_gpu else 0


class TrainStep:
    """On a GPU, `accumulate` and `update` only queue work: what the host must know reaches it later, in `reports`."""

    def __init__(self, benchmark: Benchmark[Any], model: nn.Module) -> None:
        self.model, self._benchmark = model, benchmark
        self._hardware, self._group = hardware, group = benchmark.hardware, benchmark.group
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        model.zero_grad()

        self._can_overflow = hardware.precision == "fp16"
        self.scaler = LossScaler(benchmark.batching, hardware)
        if self._can_overflow:
            self.scaler = DynamicLossScaler(benchmark.batching, hardware, benchmark.initial_loss_scale())
        self.optimizer = recipe.optimizer(benchmark, self.parameters, model)
        is_sparse = any(isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.sparse for layer in model.modules())
        on_device = (self._can_overflow or hardware.graphs) and not is_sparse
        self._driver = OptimizerDriver(self.optimizer, on_device, recipe.named_rates(benchmark))
        self._clip_norm = recipe.clip_norm(benchmark)
        self._average: WeightAverage | None = None
        if decay := recipe.average_decay(benchmark):
            trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
            self._average = WeightAverage({**trained, **self._statistics()}, decay)

        layers = [] if benchmark.settings.compile else benchmark.autocast_layers(model)
        self._half_weights = HalfWeights(layers, hardware)
        self._leaves = self._half_weights.substituted(self.parameters)
        needs_buffer = group.size > 1 or hardware.graphs or self._half_weights
        self.gradients = (FlatGradients if needs_buffer else Gradients)(self.parameters, _SCALARS, group)
        self._scalars = self.gradients.scalars.unbind()
        self._counts = self.gradients.scalars[_COUNT : _PENDING_COUNT + 1]

        self._latest: Loss | None = None
        self._steps = 0
        self._reports: deque[tuple[Tensor, int, Any]] = deque()

    def seed(self, seed: int) -> None:
        """Seed this rank's generators. `torch.manual_seed` gives the same streams, but is far slower."""
        torch.default_generator.manual_seed(seed)
        if self._hardware.on_gpu:
            self._hardware.module.manual_seed(seed)

    def accumulate(self, batch: Batch) -> None:
        """Add a batch's gradients. An empty batch adds nothing, but its rank still takes part in the all-reduce."""
        self._steps += 1
        self._latest = None
        for piece in self._benchmark.pieces(batch) if batch else ():
            self._latest, gradients = self._differentiate(piece)
            self.gradients.add(gradients)
            self._scalars[_TOTAL].add_(self._latest.total)
            self._counts.add_(self._latest.weight)

    def _differentiate(self, piece: Batch) -> tuple[Loss, Sequence[Tensor | None]]:
        with self._half_weights.in_use(), float16.fast_products(self._hardware, self._benchmark.settings.compile):
            return self._benchmark.loss_and_gradients(self.model, piece, self._leaves, self.scaler.factor)

    def update(self, learning_rate: float, stop: bool = False, save: bool = False) -> None:
        """Apply the gradients of all ranks and pending steps. The flags reach every rank in a `Report`."""
        if stop:
            self._scalars[_STOP].fill_(1)
        if save:
            self._scalars[_SAVE].fill_(1)
        self.gradients.all_reduce()
        self._optimize(learning_rate)
        self._send_report()
        self.gradients.clear()

    def _optimize(self, learning_rate: float | Tensor) -> None:
        """Change the weights by the summed gradients. A graph may hold this, so it must read no value back."""
        skip = self._scalars[_SKIP]
        self.scaler.unscale(self.gradients.tensors(), self._scalars[_PENDING_COUNT], skip)
        if self._clip_norm is not None:
            self.gradients.clip(self._clip_norm)
        for parameter, gradient in zip(self.parameters, self.gradients.sums, strict=True):
            parameter.grad = gradient
        self._driver.set_rate(learning_rate)
        self._driver.step(skip if self._can_overflow or self._hardware.graphs else None)
        for parameter in self.parameters:
            parameter.grad = None
        if self._average is not None:
            self._average.update(skip)

    def park(self) -> None:
        """Move the pending gradients of all ranks to rank 0, whose checkpoint then holds them."""
        if self._steps:
            self.gradients.all_reduce()
            self._send_report()
            self.gradients.scalars[_TOTAL : _COUNT + 1] = 0
            if self._group.rank > 0:
                self.gradients.clear()

    def _send_report(self) -> None:
        scalars = self.gradients.scalars.to("cpu", non_blocking=True, copy=True)
        self._reports.append((scalars, self._steps, self._hardware.record_event()))
        self._steps = 0

    def reports(self, all_of_them: bool = False) -> list[Report]:
        """Return the reports not yet collected. On a GPU the newest are left for later, unless all are asked for."""
        ready = []
        while len(self._reports) > (0 if all_of_them else report_lag(self._hardware)):
            scalars, steps, arrived = self._reports.popleft()
            if arrived is not None:
                with self._group.waiting():
                    arrived.synchronize()
            total, count, _, stop, save, skip = scalars.tolist()
            ready.append(Report(total / max(count, 1), steps, stop > 0, save > 0, skip > 0))
        return ready

    def step_records(self) -> dict[str, float]:
        """Return the benchmark's records of the latest batch, averaged over the ranks that had one. Collective."""
        keys = self._benchmark.step_records
        if not keys:
            return {}
        sums = torch.zeros(len(keys) + 1, device=self._hardware.device)
        if self._latest is not None:
            sums[:-1], sums[-1] = torch.stack(list(self._latest.records())), 1
        *values, ranks = self._group.read(self._group.all_reduce(sums))
        return {key: value / max(ranks, 1) for key, value in zip(keys, values, strict=True)}

    def _statistics(self) -> dict[str, Tensor]:
        """Return the running statistics of the normalisation layers."""
        return {
            name: value
            for prefix, layer in self.model.named_modules(remove_duplicate=False)
            if isinstance(layer, nn.modules.batchnorm._NormBase)
            for name, value in layer.named_buffers(prefix, recurse=False)
            if value is layer.running_mean or value is layer.running_var
        }

    def mean_statistics(self) -> dict[str, Tensor]:
        """Return the running statistics of the normalisation layers, averaged over the ranks. Collective."""
        own = self._statistics()
        if self._group.size == 1 or not own:
            return {}
        means = self._group.all_reduce(torch.cat(list(own.values()))) / self._group.size
        parts = means.split([len(value) for value in own.values()])
        return {name: part.clone() for name, part in zip(own, parts, strict=True)}

    @contextlib.contextmanager
    def validated_weights(self) -> Iterator[None]:
        """Give the model the weights to validate, which are the averaged ones if there are any. Collective."""
        self.model.load_state_dict(self.mean_statistics(), strict=False)
        if self._average is None:
            yield
            return
        with self._average.in_use():
            self.model.load_state_dict(self.mean_statistics(), strict=False)
            yield

    def weights(self) -> dict[str, Any]:
        """Return the weights to validate as `model`, and any others that training goes on from. Collective."""
        latest = {**self.model.state_dict(), **self.mean_statistics()}
        if self._average is None:
            return {"model": latest}
        with self._average.in_use():
            averaged = copy.deepcopy({**self.model.state_dict(), **self.mean_statistics()})
        return {"model": averaged, "unaveraged_model": latest, "averaged_updates": self._average.updates.item()}

    def state(self) -> dict[str, Any]:
        """Return all that the next step depends on. Every rank calls it, after `park`, and rank 0's is kept."""
        pending = self._scalars[_PENDING_COUNT].item()
        return {
            **self.weights(),
            "optimizer": self.optimizer.state_dict(),
            "scaler": self.scaler.state(),
            "pending_count": pending,
            "pending_gradients": self.gradients.sums if pending else [],
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state.get("unaveraged_model", state["model"]))
        if self._average is not None:
            self._average.restore(state["model"], state.get("averaged_updates", 0))
        self._restore_optimizer(state["optimizer"])
        self.scaler.restore(state["scaler"])
        if self._group.rank == 0 and state["pending_count"]:
            self._scalars[_PENDING_COUNT].fill_(state["pending_count"])
            pairs = zip(self.parameters, state["pending_gradients"], strict=True)
            self.gradients.add([None if saved is None else torch.empty_like(own).copy_(saved) for own, saved in pairs])

    def start_optimizer(self, by_parameter: dict[nn.Parameter, dict[str, Tensor]]) -> None:
        """Take over the state that another program's optimiser had reached, but none of its options."""
        if not by_parameter:
            return
        groups = self.optimizer.param_groups
        ordered = [parameter for group in groups for parameter in group["params"]]
        state = {number: by_parameter[each] for number, each in enumerate(ordered) if each in by_parameter}
        self._restore_optimizer({"state": state, "param_groups": [{} for _ in groups]})

    def _restore_optimizer(self, state: dict[str, Any]) -> None:
        self._driver.restore(state)

    def close(self) -> None:
        """Release whatever must go before the process group does."""
