"""OpenCatalyst's plug: loss, metric, optimiser and schedule."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mlhpc.benchmarks.oc20 import activation, graph, synthetic
from mlhpc.benchmarks.oc20.data import to_sample
from mlhpc.benchmarks.oc20.model import DimeNetPlusPlus
from mlhpc.benchmarks.oc20.settings import CUTOFF, Hyperparameters, Settings
from mlhpc.core.benchmark.base import Batch, Benchmark, Loss, Totals
from mlhpc.core.benchmark.weights import unwrapped_state
from mlhpc.core.data.source import Sample
from mlhpc.errors import InputError

_EDGES_PER_THREAD = 1500  # in a piece of a batch, on a CPU


def learning_rate(hparams: Hyperparameters, update: int) -> float:
    """The rate of an update, counted from 0."""
    if hparams.warmup_steps and update <= hparams.warmup_steps:
        return hparams.lr_initial * (
            hparams.warmup_factor + (1 - hparams.warmup_factor) * update / hparams.warmup_steps
        )
    return hparams.lr_initial * hparams.lr_gamma ** sum(milestone <= update for milestone in hparams.lr_milestones)


class OpenCatalyst(Benchmark[Settings]):
    def model(self) -> nn.Module:
        return DimeNetPlusPlus(self.settings.hparams)

    def optimizer(self, parameters: list[nn.Parameter], model: nn.Module) -> torch.optim.Optimizer:
        return torch.optim.AdamW(parameters, weight_decay=self.settings.hparams.weight_decay, fused=True)

    def learning_rate(self, update: int, epoch: int) -> float:
        return learning_rate(self.settings.hparams, update)

    def hyperparameters(self) -> dict[str, Any]:
        hparams = self.settings.hparams
        return {
            "opt_name": "AdamW",
            "opt_base_learning_rate": hparams.lr_initial,
            "opt_learning_rate_warmup_steps": hparams.warmup_steps,
            "opt_learning_rate_warmup_factor": hparams.warmup_factor,
            "opt_learning_rate_decay_boundary_steps": hparams.lr_milestones,
            "opt_learning_rate_decay_factor": hparams.lr_gamma,
            "opt_weight_decay": hparams.weight_decay,
        }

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
        room = math.inf if self.hardware.on_gpu else _EDGES_PER_THREAD * self.hardware.threads
        return {
            f"{number}/{name}": torch.from_numpy(array)
            for number, frames in enumerate(graph.groups(samples, room))
            for name, array in graph.join_frames(frames, self.hardware.graphs).items()
        }

    def pieces(self, batch: Batch) -> Sequence[Batch]:
        pieces: dict[str, Batch] = {}
        for key, tensor in batch.items():
            number, _, name = key.partition("/")
            pieces.setdefault(number, {})[name] = tensor
        return list(pieces.values())

    def _errors(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
        """The summed absolute error on the free atoms, in the model's units, and their number."""
        _, forces = model(batch)
        free = ~batch["fixed"]
        return ((forces - batch["force"] / model.get_buffer("force_std")).abs().sum(1) * free).sum(), free.sum()

    def loss(self, model: nn.Module, batch: Batch) -> Loss:
        error, atoms = self._errors(model, batch)
        return Loss(self.settings.hparams.force_coefficient * error, atoms)

    def score(self, model: nn.Module, batch: Batch) -> Totals:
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
        activation.fuse()
