"""OpenFold's loss, metric, optimiser and schedule. An iteration of the reference is one update here."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mlhpc.benchmarks.openfold import batching, loss, reference_checkpoint
from mlhpc.benchmarks.openfold.data import synthetic
from mlhpc.benchmarks.openfold.metric import lddt
from mlhpc.benchmarks.openfold.network.frames import atom37_positions
from mlhpc.benchmarks.openfold.network.memory import BatchShape, share_to_recompute
from mlhpc.benchmarks.openfold.network.model import AlphaFold
from mlhpc.benchmarks.openfold.settings import OpenFoldHparams, OpenFoldSettings
from mlhpc.core.benchmark.base import Batch, Benchmark, Loss, Totals
from mlhpc.core.data.sampler import WeightedSampler
from mlhpc.core.data.source import Sample
from mlhpc.core.distributed.device import full_precision
from mlhpc.rules import OFFICIAL
from mlhpc.utils.text import counted

_USABLE_MEMORY = 0.8  # the rest is for the allocator's gaps, the libraries and the loader
_BYTES_PER_PARAMETER = 32  # weights, their casts, two gradients, Adam's moments, and the average with its spare
_EVERY_PASS_COUNT = "every_pass_count"  # marks a warm-up batch that stands for each number of passes
_CPU_WARMUP_LENGTH = 8  # a CPU has no kernels to tune, and a step at the official size takes it many minutes
_LOGGED = (
    *("val_every_iters", "val_max_sequence_length", "train_max_pdb_release_date"),
    *("val_min_cameo_submission_date", "val_max_cameo_submission_date"),
    *("train_sequence_crop_size", "num_recycling_iters", "max_msa_clusters", "max_extra_msa", "max_templates"),
)


def learning_rate(hparams: OpenFoldHparams, update: int) -> float:
    """Return the rate of an update, counted from 0."""
    if update >= hparams.warmup_lr_iters:
        return hparams.base_lr
    share = update / max(hparams.warmup_lr_iters - 1, 1)
    return round(hparams.warmup_lr_init + (hparams.base_lr - hparams.warmup_lr_init) * share, 10)


@dataclass
class OpenFold(Benchmark[OpenFoldSettings]):
    step_records = ("train_loss", *(f"train_{name}" for name in loss.TERMS))

    def __post_init__(self) -> None:
        hparams = self.settings.hparams
        choices = hparams.num_recycling_iters + 1 if hparams.random_recycling else 0
        self.sampler = WeightedSampler(draws=hparams.val_every_iters * self.batching.effective, choices=choices)
        self._broken_terms = torch.zeros((), device=self.hardware.device)
        self._room: float | None = None  # bytes for activations

    def model(self) -> nn.Module:
        return AlphaFold(self.settings.hparams)

    def optimizer(self, parameters: list[nn.Parameter], model: nn.Module) -> torch.optim.Optimizer:
        return torch.optim.Adam(parameters, eps=1e-6, fused=True)

    def learning_rate(self, update: int, epoch: int) -> float:
        return learning_rate(self.settings.hparams, update)

    def clip_norm(self) -> float:
        return 0.1

    def average_decay(self) -> float:
        return 0.9

    def initial_loss_scale(self) -> float:
        return 2.0**6

    def hyperparameters(self) -> dict[str, Any]:
        hparams, target = self.settings.hparams, self.settings.target
        weights = {name: term.weight for name, term in loss.TERMS.items()}
        return {
            "opt_base_learning_rate": hparams.base_lr,
            "opt_learning_rate_warmup_init": hparams.warmup_lr_init,
            "opt_learning_rate_warmup_steps": hparams.warmup_lr_iters,
            "initial_training_dataloader_type": "InitialTrainingDataloaderPT",  # the one that keeps the draws' order
            "precision": self.hardware.precision,
            "target_avg_lddt_ca_value": OFFICIAL["openfold"].target.value if target is None else target,
            **{name: getattr(hparams, name) for name in _LOGGED},
            "templates_enabled": hparams.max_templates > 0,
            "fape_loss_weight": 1.0,
            "fape_loss_backbone_weight": weights.pop("fape_backbone"),
            "fape_loss_sidechain_weight": weights.pop("fape_sidechain"),
            **{f"{name}_loss_weight": weight for name, weight in weights.items()},
        }

    def optimizer_records(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        options = optimizer.defaults
        beta_1, beta_2 = options.get("betas", (None, None))
        return {
            **super().optimizer_records(optimizer),
            "opt_adam_beta_1": beta_1,
            "opt_adam_beta_2": beta_2,
            "opt_adam_epsilon": options.get("eps"),
            "opt_weight_decay": float(options.get("weight_decay", 0)),
            "opt_amsgrad": options.get("amsgrad"),
            "model_parameters_count": sum(each.numel() for group in optimizer.param_groups for each in group["params"]),
        }

    def reference_weights(self, path: Path, model: nn.Module) -> dict[str, Tensor]:
        return reference_checkpoint.weights(path)

    def reference_adam_state(self, path: Path, model: nn.Module) -> dict[nn.Parameter, dict[str, Tensor]]:
        return reference_checkpoint.adam_state(path, model)

    def made_up(self, random: np.random.RandomState) -> Sample:
        return synthetic.made_up(random, self.settings)

    @property
    def _has_fixed_shapes(self) -> bool:
        return self.hardware.graphs or self.settings.compile

    def collate(self, samples: Sequence[Sample]) -> Batch:
        shape = batching.smallest_shape(samples)
        if self._has_fixed_shapes:
            shape = batching.fixed_shape(shape, self.settings.hparams)
        return batching.stack(samples, batching.aligned_shape(shape) if self.hardware.on_gpu else shape)

    def warmup_batch(self, samples: Sequence[Sample]) -> Batch:
        if self.hardware.graphs and self.settings.hparams.random_recycling:
            return {**self.collate(samples), _EVERY_PASS_COUNT: torch.zeros(())}
        if self.hardware.on_gpu or self._has_fixed_shapes:
            return self.collate(samples)
        count, *lengths = batching.smallest_shape(samples)
        return batching.stack(samples, BatchShape(count, *(min(length, _CPU_WARMUP_LENGTH) for length in lengths)))

    def pieces(self, batch: Batch) -> Sequence[Batch]:
        if _EVERY_PASS_COUNT not in batch:
            return [batch]
        whole = {name: value for name, value in batch.items() if name != _EVERY_PASS_COUNT}
        return [batching.first_passes(whole, count + 1) for count in range(whole["msa_feat"].shape[1])]

    def _recompute(self, model: nn.Module, batch: Batch) -> float:
        if self.settings.recompute is not None:
            return self.settings.recompute
        if self._room is None:  # found before the first step has taken any memory
            held = _BYTES_PER_PARAMETER * sum(map(torch.numel, model.parameters()))
            self._room = _USABLE_MEMORY * self.hardware.memory_bytes() - held
        value_bytes = 4 if self.hardware.precision == "fp32" else 2
        return share_to_recompute(self.settings.hparams, batching.shape_of(batch), self._room / value_bytes)

    def loss(self, model: nn.Module, batch: Batch) -> Loss:
        folded = model(batch, self._recompute(model, batch))
        with full_precision(self.hardware.device):
            terms, broken = loss.without_broken_terms(loss.loss_terms(folded, batch))
            total = loss.sample_losses(terms, batch).sum()
        self._broken_terms += broken
        sums, count = torch.cat([total[None], terms.sum(1)]).detach(), terms.shape[1]
        return Loss(total, count, lambda: (sums / count).unbind())

    def loss_and_gradients(
        self, model: nn.Module, batch: Batch, parameters: Sequence[nn.Parameter], factor: Tensor
    ) -> tuple[Loss, Sequence[Tensor | None]]:
        """A parameter that the batch does not use gets a zero gradient, so that Adam's momentum still moves it."""
        result, gradients = super().loss_and_gradients(model, batch, parameters, factor)
        pairs = zip(parameters, gradients, strict=True)
        return result, [torch.zeros_like(parameter) if gradient is None else gradient for parameter, gradient in pairs]

    def epoch_warnings(self) -> list[str]:
        (count,) = self.group.read(self.group.all_reduce(self._broken_terms[None].clone()))
        self._broken_terms.zero_()
        if not count:
            return []
        return [f"a term of the loss was not finite {counted(int(count), 'time')}, and counted as 0 for its batch"]

    def score(self, model: nn.Module, batch: Batch) -> Totals:
        folded = model(batch)
        with full_precision(self.hardware.device):
            losses = loss.sample_losses(loss.loss_terms(folded, batch), batch)
            return Totals(losses.sum(), lddt(folded.atoms, batch).chains.sum(), len(losses))

    def predict(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        """Return atoms in angstroms [B, N, 37, 3], and the confidence from 0 to 100 [B, N]. A GPU pads N."""
        folded = model(batch)
        return {"positions": atom37_positions(folded.atoms, batch["aatype"]), "plddt": folded.plddt}

    def compile(self, model: nn.Module) -> None:
        if isinstance(model, AlphaFold):
            model.compile_blocks()
        else:
            super().compile(model)
