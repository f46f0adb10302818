"""The interface between a benchmark and the training loop."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import default_collate

from mlhpc.core.benchmark.weights import unwrapped_state
from mlhpc.core.config import schema
from mlhpc.core.config.settings import Batching, Settings
from mlhpc.core.data.loading.ring import Batch
from mlhpc.core.data.sampler import Sampler
from mlhpc.core.data.source import Sample
from mlhpc.core.distributed.collectives import Group
from mlhpc.core.distributed.device import Hardware
from mlhpc.errors import InputError

SettingsT = TypeVar("SettingsT", bound=Settings)


class Loss(NamedTuple):
    """An update descends the sum of all `total`s over the sum of all `weight`s, across its ranks and steps."""

    total: Tensor
    weight: Tensor | int  # how many samples, or atoms, `total` is over
    records: Callable[[], Sequence[Tensor]] = tuple  # the values of `step_records`, worked out only when logged


class Totals(NamedTuple):
    """Sums over a validation batch. Loss and metric are these, summed over the split, divided by the summed weight."""

    loss: Tensor
    metric: Tensor
    weight: Tensor | int


class DetailedTotals(Totals):
    """Totals with a sum and a weight for each of a benchmark's `further_metrics`. They unpack as `Totals` do."""

    further: Sequence[tuple[Tensor, Tensor | int]]

    @classmethod
    def of(cls, totals: Totals, further: Iterable[tuple[Tensor, Tensor | int]]) -> "DetailedTotals":
        detailed = cls(*totals)
        detailed.further = list(further)
        return detailed


@dataclass
class Benchmark(ABC, Generic[SettingsT]):
    """One rank's view of a benchmark. `model`, `loss` and `score` are needed; the rest suits `plugins.define`."""

    settings: SettingsT
    facts: dict[str, Any]  # what its `DataFormat` learnt of the data
    batching: Batching
    hardware: Hardware
    group: Group  # all ranks of the run

    sampler = Sampler()
    step_records = ()  # type: tuple[str, ...]  # MLLOG keys for the latest training batch, averaged over ranks
    further_metrics = ()  # type: tuple[str, ...]  # their names, where `score` returns `DetailedTotals`
    input_facts = ()  # type: tuple[str, ...]  # the `facts` that scale the input, which a checkpoint brings along

    @abstractmethod
    def model(self) -> nn.Module:
        """Return the network, freshly initialised from torch's global generator, on the CPU."""

    @abstractmethod
    def loss(self, model: nn.Module, batch: Batch) -> Loss: ...

    @abstractmethod
    def score(self, model: nn.Module, batch: Batch) -> Totals: ...

    def further_loss(self, model: nn.Module, further: Mapping[str, float]) -> float:
        """Return the part of the validation loss that is no mean over `Totals.weight`, from the `further_metrics`."""
        return 0.0

    def predict(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        """Return the model's named outputs for a batch that may lack its labels. `mlhpc.load` needs this."""
        raise InputError(f"{type(self).__name__} cannot predict until it defines predict(model, batch)")

    def optimizer(self, parameters: list[nn.Parameter], model: nn.Module) -> torch.optim.Optimizer:
        """Return the optimiser. `learning_rate` is set before each update; parameter groups keep their ratios."""
        return torch.optim.Adam(parameters)

    def learning_rate(self, update: int, epoch: int) -> float:
        """Return the rate of an update. Both arguments count from 0."""
        return vars(self.settings.hparams)["learning_rate"]

    def clip_norm(self) -> float | None:
        """Return the norm to which an update's gradient is clipped, once it is the mean over all ranks and steps."""
        return None

    def average_decay(self) -> float | None:
        """Return the decay of a moving average of the weights, to validate and keep that average in their place."""
        return None

    def hyperparameters(self) -> dict[str, Any]:
        """Return MLLOG records of the settings as applied. They may replace the core's `global_batch_size`."""
        values = schema.flat(self.settings.hparams)
        del values["gradient_accumulation_frequency"]  # the core logs it
        return {f"opt_{name}": value for name, value in values.items()}

    def initial_loss_scale(self) -> float:
        """Return float16's first factor for the mean loss of a rank's batch. Each update that overflows halves it."""
        return 2.0**16

    def optimizer_records(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        """Return MLLOG records of the optimiser that really trains. Those of `hyperparameters` take precedence."""
        return {"opt_name": type(optimizer).__name__}

    def made_up(self, random: np.random.RandomState) -> Sample:
        """Return a synthetic sample of the data's shape, for warming up without touching the data."""
        return {name: np.zeros(shape, self.facts["dtypes"][name]) for name, shape in self.facts["shapes"].items()}

    def reference_weights(self, path: Path, model: nn.Module) -> dict[str, Tensor]:
        """Return the model's state from a checkpoint that is not ours."""
        return unwrapped_state(path, "model")[0]

    def reference_adam_state(self, path: Path, model: nn.Module) -> dict[nn.Parameter, dict[str, Tensor]]:
        """Return the state that Adam goes on from, by parameter, if the benchmark's own kind of checkpoint has one."""
        return {}

    def epoch_warnings(self) -> list[str]:
        """Return what the user should know of the steps since the last call. Collective: all ranks must call it."""
        return []

    def collate(self, samples: Sequence[Sample]) -> Batch:
        """Join samples into a batch. This runs in the loader's workers."""
        return default_collate([{name: torch.from_numpy(array) for name, array in each.items()} for each in samples])

    @property
    def stacks_samples(self) -> bool:
        """Tell whether `collate` is the default, so that the loader may read each sample straight into its batch."""
        return getattr(self.collate, "__func__", None) is Benchmark.collate

    def warmup_batch(self, samples: Sequence[Sample]) -> Batch:
        """Return a batch whose pieces have every shape that is to be tuned or captured for this many samples."""
        return self.collate(samples)

    def training_batches(self, batches: Iterator[Batch], pending: int) -> Iterator[Batch]:
        """Yield an epoch's batches as `loss` gets them. The first update has had `pending` steps. Collective."""
        return batches

    def pieces(self, batch: Batch) -> Sequence[Batch]:
        """Return the parts in which a batch goes through `loss` or `score`. Small ones stay in a processor's cache."""
        return [batch]

    def autocast_layers(self, model: nn.Module) -> Sequence[nn.Module]:
        """Return layers that use their `weight` only in autocast's type. They train with a copy of that type."""
        return []

    def loss_and_gradients(
        self, model: nn.Module, batch: Batch, parameters: Sequence[nn.Parameter], factor: Tensor
    ) -> tuple[Loss, Sequence[Tensor | None]]:
        """Return the loss, and the gradient of `factor` times its total for each parameter (None if it is unused)."""
        with self.hardware.autocast():
            loss = self.loss(model, batch)
        loss.total.backward(factor, inputs=parameters)  # unlike `autograd.grad`, this gives each parameter's layout
        gradients = [parameter.grad for parameter in parameters]
        for parameter in parameters:
            parameter.grad = None
        return loss._replace(total=loss.total.detach()), gradients

    def compile(self, model: nn.Module) -> None:
        """Have the model compiled when it is next run."""
        model.compile()
