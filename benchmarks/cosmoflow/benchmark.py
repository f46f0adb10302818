"""CosmoFlow's loss, metric, optimiser and schedule."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mlhpc.benchmarks.cosmoflow import keras_weights
from mlhpc.benchmarks.cosmoflow.data import TARGETS
from mlhpc.benchmarks.cosmoflow.model import CosmoFlowNet, normalised
from mlhpc.benchmarks.cosmoflow.optimizer import KerasSGD
from mlhpc.benchmarks.cosmoflow.settings import CosmoFlowSettings
from mlhpc.core.benchmark.base import Batch, Benchmark, DetailedTotals, Loss, Totals
from mlhpc.core.data.sampler import Remainder, Sampler
from mlhpc.core.data.source import Sample
from mlhpc.errors import InputError

PARAMETERS = ("omega_m", "sigma_8", "n_s", "h_0")
_PENALISED = ("hidden.0.weight", "hidden.1.weight")


class CosmoFlow(Benchmark[CosmoFlowSettings]):
    sampler = Sampler(Remainder.REFUSE)
    step_records = ("train_mae",)
    further_metrics = tuple(f"mae_{name}" for name in PARAMETERS)

    def model(self) -> nn.Module:
        return CosmoFlowNet(self.facts["shape"], self.settings.hparams, self.settings.channels_last is not False)

    def _penalised(self, model: nn.Module) -> list[nn.Parameter]:
        """Return the weights that `hparams.l2` acts on. A changed model needs them only if that is above 0."""
        kernels = [parameter for name, parameter in model.named_parameters() if name in _PENALISED]
        if self.settings.hparams.l2 and len(kernels) < len(_PENALISED):
            raise InputError(
                f"hparams.l2 acts on the dense layers hidden[0] and hidden[1], which {type(model).__name__} lacks; "
                "set hparams.l2=0, or replace the benchmark's optimizer and penalty"
            )
        return kernels

    def optimizer(self, parameters: list[nn.Parameter], model: nn.Module) -> torch.optim.Optimizer:
        hparams = self.settings.hparams
        others = [parameter for name, parameter in model.named_parameters() if name not in _PENALISED]
        penalised = {"params": self._penalised(model), "weight_decay": 2 * hparams.l2}
        return KerasSGD([penalised, {"params": others}], hparams.momentum)

    def learning_rate(self, update: int, epoch: int) -> float:
        return self.settings.hparams.lr_schedule.rate(self.batching.effective, epoch)

    def hyperparameters(self) -> dict[str, Any]:
        hparams, schedule = self.settings.hparams, self.settings.hparams.lr_schedule
        scale, decays = schedule.scale(self.batching.effective), sorted(schedule.decay_schedule.items())
        return {
            "opt_weight_decay": hparams.l2,
            "dropout": hparams.dropout,
            "opt_base_learning_rate": schedule.base_lr * scale,
            "opt_learning_rate_warmup_epochs": schedule.n_warmup_epochs,
            "opt_learning_rate_warmup_factor": scale,
            "opt_learning_rate_decay_boundary_epochs": [boundary for boundary, _ in decays],
            "opt_learning_rate_decay_factor": [factor for _, factor in decays] or 1,
        }

    def initial_loss_scale(self) -> float:
        return 2.0**15

    def optimizer_records(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        if not isinstance(optimizer, KerasSGD):
            return super().optimizer_records(optimizer)
        return {"opt_name": "SGD", "sgd_opt_momentum": optimizer.defaults["momentum"]}

    def made_up(self, random: np.random.RandomState) -> Sample:
        counts = random.randint(0, 8, self.facts["shape"], np.int16)
        return {"x": counts, "y": random.uniform(-1, 1, TARGETS).astype(np.float32)}

    def penalty(self, model: nn.Module) -> Tensor | float:
        """Return the L2 penalty. Its gradient comes from `KerasSGD`'s weight decay, unless `optim.name` is set."""
        if not (l2 := self.settings.hparams.l2):
            return 0.0
        kernels = self._penalised(model)
        if self.settings.optim.name is None:
            return l2 * sum(kernel.detach().square().sum() for kernel in kernels)
        return l2 * sum(kernel.square().sum() for kernel in kernels)

    def _errors(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
        errors = model(normalised(batch["x"], self.settings.hparams.apply_log)) - batch["y"]
        return (errors.square().mean(1) + self.penalty(model)).sum(), errors.detach()

    def loss(self, model: nn.Module, batch: Batch) -> Loss:
        total, errors = self._errors(model, batch)
        return Loss(total, len(errors), lambda: [errors.abs().mean()])

    def score(self, model: nn.Module, batch: Batch) -> Totals:
        total, errors = self._errors(model, batch)
        totals = Totals(total, errors.abs().mean(1).sum(), len(errors))
        return DetailedTotals.of(totals, ((error, len(errors)) for error in errors.abs().sum(0)))

    def predict(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        return {"parameters": model(normalised(batch["x"], self.settings.hparams.apply_log))}

    def compile(self, model: nn.Module) -> None:
        model.compile(dynamic=False)  # the warm-up meets every batch size

    def reference_weights(self, path: Path, model: nn.Module) -> dict[str, Tensor]:
        weights, names = keras_weights.read(path), list(model.state_dict())
        if len(weights) != len(names):
            raise InputError(
                f"{path} has {len(weights)} weights, and this model {len(names)}; check hparams.n_conv_layers"
            )
        return dict(zip(names, weights, strict=True))
