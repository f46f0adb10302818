"""DeepCAM's input, loss, metric and data order."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mlhpc.benchmarks.deepcam import optimizer
from mlhpc.benchmarks.deepcam.batch_norm import pool_statistics
from mlhpc.benchmarks.deepcam.data import CLASSES, STATISTICS
from mlhpc.benchmarks.deepcam.model import Convolution, DeepLab, Doubling
from mlhpc.benchmarks.deepcam.optimizer import Lamb
from mlhpc.benchmarks.deepcam.settings import OUTPUT_STRIDE, DeepCamSettings
from mlhpc.core.benchmark.base import Batch, Benchmark, DetailedTotals, Loss, Totals
from mlhpc.core.benchmark.weights import unwrapped_state
from mlhpc.core.data.sampler import Remainder, Sampler
from mlhpc.core.data.source import Sample
from mlhpc.core.distributed.device import autocast_type
from mlhpc.errors import InputError

_ROWS_PER_THREAD = 8  # of the input, which then stay in the cache between shifting and scaling
_CLASS_FREQUENCIES = (0.986267818390377, 0.0004578708870701058, 0.01327431072255291)


def reference_permutation(count: int, epoch: int, seed: int) -> np.ndarray:
    """Return the reference's order, in which the run's seed plays no part."""
    shuffled = np.random.RandomState(12345).permutation(count)
    return shuffled[torch.randperm(count, generator=torch.Generator().manual_seed(epoch)).numpy()]


def iou_per_class(predictions: Tensor, labels: Tensor) -> Tensor:
    """Return the IoU as [class, sample]. A class that is in neither map scores 1."""
    scores = []
    for kind in range(CLASSES):
        predicted, labelled = predictions == kind, labels == kind
        union = (predicted | labelled).sum((1, 2))
        scores.append(torch.where(union > 0, (predicted & labelled).sum((1, 2)) / union, 1.0))
    return torch.stack(scores)


def iou(predictions: Tensor, labels: Tensor) -> Tensor:
    """Return each sample's mean IoU over the classes."""
    return iou_per_class(predictions, labels).mean(0)


class DeepCam(Benchmark[DeepCamSettings]):
    sampler = Sampler(Remainder.CARRY, reference_permutation)
    step_records = ("train_accuracy", "train_loss")
    further_metrics = ("iou_background", "iou_tropical_cyclone", "iou_atmospheric_river")
    input_facts = ("minval", "maxval")

    def _check_fit(self) -> None:
        height, width, stored = self.facts["shape"]
        if height % OUTPUT_STRIDE or width % OUTPUT_STRIDE:
            raise InputError(f"samples are {height} x {width}, but the network needs multiples of {OUTPUT_STRIDE}")
        for channel in self.settings.hparams.channels:
            if channel >= stored:
                raise InputError(f"hparams.channels names channel {channel}, but the samples have 0 to {stored - 1}")
            if not self.facts["minval"][channel] < self.facts["maxval"][channel]:
                raise InputError(
                    f"by {STATISTICS}, channel {channel} is constant, so it cannot be scaled; "
                    "fix that file, or leave the channel out of hparams.channels"
                )

    def model(self) -> nn.Module:
        self._check_fit()
        hparams, channels_last = self.settings.hparams, self.settings.channels_last
        model = DeepLab(len(hparams.channels), True if channels_last is None else channels_last)
        if (
            min(hparams.batchnorm_group_size, self.group.size) > 1
            and self.group.size % hparams.batchnorm_group_size == 0
        ):
            pool_statistics(model, self.group.split(hparams.batchnorm_group_size))
        return model

    def optimizer(self, parameters: list[nn.Parameter], model: nn.Module) -> torch.optim.Optimizer:
        height, width, _ = self.facts["shape"]
        if self.batching.size * self.settings.hparams.batchnorm_group_size * height * width == OUTPUT_STRIDE**2:
            raise InputError(f"one sample of {height} x {width} leaves batch norm a single value; raise batch_size")
        return optimizer.make_optimizer(parameters, self.settings.hparams)

    def learning_rate(self, update: int, epoch: int) -> float:
        return optimizer.learning_rate(self.settings.hparams, update + 1)

    def hyperparameters(self) -> dict[str, Any]:
        hparams, schedule = self.settings.hparams, self.settings.hparams.lr_schedule
        records = {
            "global_batch_size": self.batching.per_step,  # the rules define it without accumulation here
            "gradient_accumulation_steps": None,
            "gradient_accumulation_frequency": self.batching.accumulation,
            "batchnorm_group_size": hparams.batchnorm_group_size,
            "opt_lr": hparams.start_lr,
        }
        if schedule is not None:
            names = ("milestones", "decay_rate") if schedule.type == "multistep" else ("t_max", "eta_min")
            records |= {f"scheduler_{name}": getattr(schedule, name) for name in ("type", *names)}
            records |= {f"scheduler_{name}": getattr(hparams, name) for name in ("lr_warmup_steps", "lr_warmup_factor")}
        return records

    def initial_loss_scale(self) -> float:
        height, width, _ = self.facts["shape"]
        return 2.0 ** min(16, (height * width).bit_length())  # the fewer the pixels, the larger the gradient of each

    def optimizer_records(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        records = super().optimizer_records(optimizer)
        records |= {f"opt_{name}": optimizer.defaults.get(name) for name in ("betas", "eps", "weight_decay")}
        if isinstance(optimizer, Lamb):
            records.update(opt_name="LAMB", opt_bias_correction=True, opt_grad_averaging=True, opt_max_grad_norm=1.0)
        return records

    @property
    def _convolves_in_autocast_type(self) -> bool:
        """Tell whether all convolutions use autocast's type. On a CPU, or in a derived model, some may not."""
        return self.hardware.on_gpu and type(self) is DeepCam

    def autocast_layers(self, model: nn.Module) -> Sequence[nn.Module]:
        if not self._convolves_in_autocast_type:
            return []
        last = model.get_submodule("upsample.last_deconv.0")
        return [layer for layer in model.modules() if isinstance(layer, Convolution | Doubling) and layer is not last]

    def made_up(self, random: np.random.RandomState) -> Sample:
        shape = self.facts["shape"]
        fields = random.uniform(self.facts["minval"], self.facts["maxval"], shape).astype(np.float32)
        return {"data": fields, "labels": random.randint(0, CLASSES, shape[:2], np.uint8)}

    @functools.cached_property
    def _constants(self) -> tuple[Tensor | None, Tensor, Tensor, Tensor]:
        """Return the channels to pick (None for all), their shift and scale, and the class weights, on the device."""
        channels, device = self.settings.hparams.channels, self.hardware.device
        low, high = (torch.tensor(self.facts[name], device=device)[channels] for name in ("minval", "maxval"))
        picked = None if channels == list(range(self.facts["shape"][2])) else torch.tensor(channels, device=device)
        return (
            picked,
            low,
            1 / (high - low),
            torch.tensor([share**-0.125 for share in _CLASS_FREQUENCIES], device=device),
        )

    def normalised(self, batch: Batch) -> Tensor:
        """Normalise the fields in place, and return them as [batch, channel, row, column], channel last in memory."""
        picked, low, scale, _ = self._constants
        fields = batch.pop("data")
        fields = fields if picked is None else fields.index_select(3, picked)
        # A whole row at a time keeps the vector units busy; 16 channels would not.
        rows = fields.view(-1, fields.shape[2] * fields.shape[3])
        low, scale = low.repeat(fields.shape[2]), scale.repeat(fields.shape[2])
        if self._convolves_in_autocast_type and (lower := autocast_type(rows.device)):  # saves autocast's own pass
            scaled = torch.mul(rows.sub_(low), scale, out=torch.empty_like(rows, dtype=lower))
            return scaled.view_as(fields).permute(0, 3, 1, 2)
        for band in rows.split(_ROWS_PER_THREAD * self.hardware.threads) if rows.is_cpu else [rows]:
            band.sub_(low).mul_(scale)
        return fields.permute(0, 3, 1, 2)

    def _losses(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return each sample's loss, and the logits. The divisor is the count of pixels, not their summed weights."""
        logits = model(self.normalised(batch)).float()
        losses = nn.functional.cross_entropy(logits, batch["labels"].long(), self._constants[3], reduction="none")
        return losses.mean((1, 2)), logits.detach()

    def loss(self, model: nn.Module, batch: Batch) -> Loss:
        losses, logits = self._losses(model, batch)
        shown, labels = losses.detach().mean() / self.batching.accumulation, batch["labels"]
        return Loss(losses.sum(), len(losses), lambda: [iou(logits.max(1).indices, labels).mean(), shown])

    def score(self, model: nn.Module, batch: Batch) -> Totals:
        losses, logits = self._losses(model, batch)
        scores = iou_per_class(logits.max(1).indices, batch["labels"])
        totals = Totals(losses.sum(), scores.mean(0).sum(), len(losses))
        return DetailedTotals.of(totals, ((score, len(losses)) for score in scores.sum(1)))

    def predict(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        logits = model(self.normalised(batch)).float()
        return {"mask": logits.max(1).indices.byte(), "probabilities": logits.softmax(1)}

    def compile(self, model: nn.Module) -> None:
        model.compile(dynamic=False)  # the warm-up meets every batch size

    def reference_weights(self, path: Path, model: nn.Module) -> dict[str, Tensor]:
        return unwrapped_state(path, "model")[0]
