"""OpenCatalyst's loss, metric, optimiser and schedule."""

import functools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mlhpc.benchmarks.oc20 import buckets, graph, synthetic
from mlhpc.benchmarks.oc20.data import to_sample
from mlhpc.benchmarks.oc20.layers import activation
from mlhpc.benchmarks.oc20.model import DimeNetPlusPlus
from mlhpc.benchmarks.oc20.settings import CUTOFF, Oc20Hparams, Oc20Settings
from mlhpc.core.benchmark.base import Batch, Benchmark, Loss, Totals
from mlhpc.core.benchmark.weights import unwrapped_state
from mlhpc.core.data.source import Sample
from mlhpc.core.kernels.products import limit_kernel_caches
from mlhpc.core.kernels.tracing import Compiled
from mlhpc.errors import InputError

_EDGES_PER_THREAD = 1500  # in a piece of a batch, on a CPU


def learning_rate(hparams: Oc20Hparams, update: int) -> float:
    """Return the rate of an update, counted from 0."""
    if hparams.warmup_steps and update <= hparams.warmup_steps:
        return hparams.lr_initial * (
            hparams.warmup_factor + (1 - hparams.warmup_factor) * update / hparams.warmup_steps
        )
    return hparams.lr_initial * hparams.lr_gamma ** sum(milestone <= update for milestone in hparams.lr_milestones)


def _numbered(pieces: Sequence[Sample]) -> Batch:
    return {
        f"{number}/{name}": torch.from_numpy(array)
        for number, piece in enumerate(pieces)
        for name, array in piece.items()
    }


class OpenCatalyst(Benchmark[Oc20Settings]):
    _compiled_gradients: Compiled | None = None
    _compiled_score: Compiled | None = None

    def model(self) -> nn.Module:
        limit_kernel_caches()
        return DimeNetPlusPlus(self.settings.hparams)

    def optimizer(self, parameters: list[nn.Parameter], model: nn.Module) -> torch.optim.Optimizer:
        return torch.optim.AdamW(parameters, weight_decay=self.settings.hparams.weight_decay, fused=True)

    def learning_rate(self, update: int, epoch: int) -> float:
        return learning_rate(self.settings.hparams, update)

    def hyperparameters(self) -> dict[str, Any]:
        hparams = self.settings.hparams
        return {
            "opt_base_learning_rate": hparams.lr_initial,
            "opt_learning_rate_warmup_steps": hparams.warmup_steps,
            "opt_learning_rate_warmup_factor": hparams.warmup_factor,
            "opt_learning_rate_decay_boundary_steps": hparams.lr_milestones,
            "opt_learning_rate_decay_factor": hparams.lr_gamma,
        }

    def initial_loss_scale(self) -> float:
        return 2.0  # the loss is a sum over atoms, and the bases' slopes reach thousands at short distances

    def optimizer_records(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        return {**super().optimizer_records(optimizer), "opt_weight_decay": optimizer.defaults.get("weight_decay")}

    def made_up(self, random: np.random.RandomState) -> Sample:
        return to_sample(synthetic.frame(random, min(max(self.facts["atoms"], 3), 64)))

    def collate(self, samples: Sequence[Sample]) -> Batch:
        cutoff = self.settings.hparams.cutoff
        if cutoff != CUTOFF:
            found = [graph.find_edges(sample["pos"], sample["cell"], cutoff) for sample in samples]
            samples = [
                {**sample, "edge_index": edges, "cell_offsets": offsets}
                for sample, (edges, offsets) in zip(samples, found, strict=True)
            ]
        if self.hardware.graphs and len(samples) <= self.batching.size:  # a larger batch is for validation
            return _numbered(buckets.padded_pieces(samples, self._buckets))
        room = math.inf if self.hardware.on_gpu else _EDGES_PER_THREAD * self.hardware.threads
        return _numbered([graph.join_frames(frames) for frames in graph.groups(samples, room)])

    @functools.cached_property
    def _buckets(self) -> list[buckets.Bucket]:
        return buckets.ladder(self.batching.size)

    def warmup_batch(self, samples: Sequence[Sample]) -> Batch:
        if self.hardware.graphs and len(samples) <= self.batching.size:
            return _numbered([buckets.padded([], bucket) for bucket in reversed(self._buckets)])
        return self.collate(samples)

    def pieces(self, batch: Batch) -> Sequence[Batch]:
        pieces: dict[str, Batch] = {}
        for key, tensor in batch.items():
            number, _, name = key.partition("/")
            pieces.setdefault(number, {})[name] = tensor
        return list(pieces.values())

    def _errors(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the summed absolute error on the free atoms, in the model's units, and their number."""
        _, forces = model(batch)
        free = ~batch["fixed"]
        return ((forces - batch["force"] / model.get_buffer("force_std")).abs().sum(1) * free).sum(), free.sum()

    def loss(self, model: nn.Module, batch: Batch) -> Loss:
        error, atoms = self._errors(model, batch)
        return Loss(self.settings.hparams.force_coefficient * error, atoms)

    def loss_and_gradients(
        self, model: nn.Module, batch: Batch, parameters: Sequence[nn.Parameter], factor: Tensor
    ) -> tuple[Loss, Sequence[Tensor | None]]:
        if self._compiled_gradients is None:
            return super().loss_and_gradients(model, batch, parameters, factor)
        total, atoms, *gradients = self._compiled_gradients({**batch, "factor": factor})
        return Loss(total, atoms), gradients

    def traceable_gradients(self, model: nn.Module, inputs: Batch) -> list[Any]:
        """Return the loss, its weight and the gradients, for a batch that also holds the loss's `factor`."""
        parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        with self.hardware.autocast():
            total, atoms, _ = self.loss(model, inputs)
        gradients = torch.autograd.grad(total, parameters, inputs["factor"], allow_unused=True)
        return [
            total.detach(),
            atoms,
            *(gradient if gradient is None else gradient.contiguous() for gradient in gradients),
        ]

    def score(self, model: nn.Module, batch: Batch) -> Totals:
        if self._compiled_score is None:
            return self._score(model, batch)
        return Totals(*self._compiled_score(batch))

    def _score(self, model: nn.Module, batch: Batch) -> Totals:
        error, atoms = self._errors(model, batch)
        return Totals(self.settings.hparams.force_coefficient * error, model.get_buffer("force_std") * error / 3, atoms)

    def reference_weights(self, path: Path, model: nn.Module) -> dict[str, Tensor]:
        state, content = unwrapped_state(path, "state_dict")
        unit: Any = content
        for key in ("normalizers", "grad_target", "std"):
            unit = unit.get(key) if isinstance(unit, Mapping) else None
        if unit is None:
            return {"force_std": model.get_buffer("force_std"), **state}
        try:
            if not 0 < float(unit) < float("inf"):
                raise ValueError
        except (TypeError, ValueError, RuntimeError):
            raise InputError(f"{path}: normalizers.grad_target.std is {unit}, not a positive number") from None
        return {**state, "force_std": torch.tensor(float(unit))}

    def compile(self, model: nn.Module) -> None:
        if type(self) is not OpenCatalyst:  # a trace would freeze whatever a derived benchmark keeps in Python
            activation.fuse()
            return
        gradients = functools.partial(self.traceable_gradients, model)
        self._compiled_gradients = Compiled(gradients, model, {**graph.DYNAMIC_AXES, "factor": 0})
        self._compiled_score = Compiled(functools.partial(self._score, model), model, graph.DYNAMIC_AXES)
