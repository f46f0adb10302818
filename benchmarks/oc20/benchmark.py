"""OpenCatalyst's loss, metric, optimiser and schedule."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mlhpc.benchmarks.oc20 import buckets, graph, pyg, synthetic
from mlhpc.benchmarks.oc20.data import to_sample
from mlhpc.benchmarks.oc20.layers import activation
from mlhpc.benchmarks.oc20.model import DimeNetPlusPlus
from mlhpc.benchmarks.oc20.settings import CUTOFF, Oc20Hparams, Oc20Settings
from mlhpc.core.benchmark.base import Batch, Benchmark, DetailedTotals, Loss, Totals
from mlhpc.core.benchmark.weights import unwrapped_state
from mlhpc.core.data.source import Sample
from mlhpc.core.kernels.products import limit_kernel_caches
from mlhpc.core.kernels.tracing import Compiled
from mlhpc.errors import InputError

_EDGES_PER_THREAD = 1500  # in a piece of a batch, on a CPU
_PYG_FIELDS = ("pos", "cell", "edge_index", "cell_offsets", "edge_vectors", "batch", "natoms", "dict")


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


def stored_normalizer(checkpoint: Any, target: str, statistic: str) -> Any:
    """Return the mean or the deviation that a checkpoint of the reference has for a label, or None."""
    for key in ("normalizers", target, statistic):
        checkpoint = checkpoint.get(key) if isinstance(checkpoint, Mapping) else None
    return checkpoint


class OpenCatalyst(Benchmark[Oc20Settings]):
    pyg_batches = False  # a subclass sets it if its model takes PyG's `Batch`, and works in eV and Angstrom
    further_metrics = ("energy_mae",)
    _compiled_gradients: Compiled | None = None
    _compiled_score: Compiled | None = None

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        limit_kernel_caches()  # here, since a changed model meets the same ever-new shapes

    @property
    def _trains_energy(self) -> bool:
        return self.settings.hparams.energy_coefficient > 0

    def model(self) -> nn.Module:
        return DimeNetPlusPlus(self.settings.hparams)

    def optimizer(self, parameters: list[nn.Parameter], model: nn.Module) -> torch.optim.Optimizer:
        return torch.optim.AdamW(parameters, weight_decay=self.settings.hparams.weight_decay, fused=True)

    def learning_rate(self, update: int, epoch: int) -> float:
        return learning_rate(self.settings.hparams, update)

    def hyperparameters(self) -> dict[str, Any]:
        hparams = self.settings.hparams
        return {
            **({"energy_coefficient": hparams.energy_coefficient} if self._trains_energy else {}),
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
        with_energies = self._trains_energy
        if with_energies and not all(math.isfinite(graph.energy_of(sample)) for sample in samples):
            raise InputError(
                "hparams.energy_coefficient is above 0, but a frame has no energy; "
                "if an older release packed the data, pack it again with `mlhpc data convert`"
            )
        if self.pyg_batches:
            if self.hardware.graphs:
                raise InputError("gpu.graphs needs batches of fixed shapes, and PyG's vary; set gpu.graphs=false")
            return _numbered([pyg.join_frames(samples, with_energies)])
        if self.hardware.graphs and len(samples) <= self.batching.size:  # a larger batch is for validation
            return _numbered(buckets.padded_pieces(samples, self._buckets, with_energies))
        room = math.inf if self.hardware.on_gpu else _EDGES_PER_THREAD * self.hardware.threads
        groups = graph.groups(samples, room)
        return _numbered([graph.join_frames(frames, with_energies=with_energies) for frames in groups])

    @functools.cached_property
    def _buckets(self) -> list[buckets.Bucket]:
        return buckets.ladder(self.batching.size)

    def warmup_batch(self, samples: Sequence[Sample]) -> Batch:
        if self.hardware.graphs and len(samples) <= self.batching.size and not self.pyg_batches:
            return _numbered([buckets.padded([], bucket, self._trains_energy) for bucket in reversed(self._buckets)])
        return self.collate(samples)

    def pieces(self, batch: Batch) -> Sequence[Batch]:
        pieces: dict[str, Batch] = {}
        for key, tensor in batch.items():
            number, _, name = key.partition("/")
            pieces.setdefault(number, {})[name] = tensor
        return list(pieces.values())

    def training_batches(self, batches: Iterator[Batch], pending: int) -> Iterator[Batch]:
        return self._with_frame_weights(batches, pending) if self._trains_energy else batches

    def _with_frame_weights(self, batches: Iterator[Batch], pending: int) -> Iterator[Batch]:
        """Set each piece's `frame_weight` to the free atoms per frame of its whole update, over all ranks and steps.

        The update's loss is divided by its free atoms, so that turns the sum of the energy errors into their mean.
        """
        while update := list(itertools.islice(batches, self.batching.accumulation - pending)):
            counts, pending = torch.zeros(2, device=self.hardware.device), 0
            for batch in filter(None, update):
                for piece in self.pieces(batch):
                    counts += torch.stack([(~piece["fixed"]).sum(), piece["leads_frame"].sum()])
            atoms, frames = self.group.all_reduce(counts).clamp(min=1)
            weight = atoms / frames
            for batch in update:
                yield batch | {key: weight for key in batch if key.endswith("frame_weight")}

    def _unit(self, model: nn.Module) -> Tensor | float:
        """Return the loss's unit of force in eV/Angstrom, which is also its unit of energy in eV."""
        return self.settings.hparams.grad_target_std if self.pyg_batches else model.get_buffer("force_std")

    def _outputs(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the energies as the model gives them, and the forces in the loss's unit."""
        if self.pyg_batches:
            energies, forces = pyg.energies_and_forces(model, batch)
            return energies, forces / self._unit(model)
        try:
            energies, forces = pyg.called(model, batch)
        except (KeyError, AttributeError) as error:
            if not any(f"'{name}'" in str(error) for name in _PYG_FIELDS):
                raise
            raise InputError(
                f"{type(model).__name__} seems to want PyG's Batch ({type(error).__name__}: {error}); "
                f"set `pyg_batches = True` in the class {type(self).__name__}"
            ) from None
        return energies, forces

    def _frame_energies(self, energies: Tensor, batch: Batch, unit: Tensor | float) -> Tensor:
        """Return, for each atom, the energy of its frame in eV."""
        if self.pyg_batches:
            return energies.repeat_interleave(batch["sizes"][0], output_size=len(batch["pos"]))
        sums = torch.zeros_like(energies).index_add(0, batch["first_atom"], energies)
        return unit * sums.index_select(0, batch["first_atom"]) + self.settings.hparams.target_mean

    def _errors(self, model: nn.Module, batch: Batch) -> tuple[Loss, Tensor, Tensor | None]:
        """Return the forces' loss, the free atoms' summed error in its unit, and the frames' summed error in eV."""
        hparams, (energies, forces) = self.settings.hparams, self._outputs(model, batch)
        free, unit = ~batch["fixed"], self._unit(model)
        force_error = ((forces - batch["force"] / unit).abs().sum(1) * free).sum()
        energy_error = None
        if self._trains_energy:
            energy_errors = (self._frame_energies(energies, batch, unit) - batch["energy"]).abs()
            energy_error = (energy_errors * batch["leads_frame"]).sum()
        return Loss(hparams.force_coefficient * force_error, free.sum()), force_error, energy_error

    def loss(self, model: nn.Module, batch: Batch) -> Loss:
        loss, _, energy_error = self._errors(model, batch)
        if energy_error is None:
            return loss
        factor = self.settings.hparams.energy_coefficient * batch["frame_weight"] / self._unit(model)
        return Loss(loss.total + factor * energy_error, loss.weight)

    def further_loss(self, model: nn.Module, further: Mapping[str, float]) -> float:
        if "energy_mae" not in further:
            return 0.0
        return self.settings.hparams.energy_coefficient * further["energy_mae"] / float(self._unit(model))

    def predict(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        """Return the energy in eV and the forces in eV/Angstrom, for a batch of one frame."""
        (energies, forces), unit = self._outputs(model, batch), self._unit(model)
        if energies is None:  # a changed model need give only forces
            energies = forces.new_zeros(1)
        energy = energies.double().sum()[None]
        if not self.pyg_batches:
            energy = unit * energy + self.settings.hparams.target_mean
        return {"energy": energy, "forces": unit * forces}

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
        sums = self._score(model, batch) if self._compiled_score is None else self._compiled_score(batch)
        return DetailedTotals.of(Totals(*sums[:3]), [(sums[3], sums[4])] if self._trains_energy else [])

    def _score(self, model: nn.Module, batch: Batch) -> list[Any]:
        """Return the sums of `Totals`. If the energy is trained, its summed error and the number of frames follow."""
        loss, force_error, energy_error = self._errors(model, batch)
        sums = [loss.total, self._unit(model) * force_error / 3, loss.weight]
        if energy_error is not None:
            sums += [energy_error, batch["leads_frame"].sum()]
        return sums

    def reference_weights(self, path: Path, model: nn.Module) -> dict[str, Tensor]:
        state, content = unwrapped_state(path, "state_dict")
        if self.pyg_batches:
            return state
        mean, own_mean = stored_normalizer(content, "target", "mean"), self.settings.hparams.target_mean
        if self._trains_energy and mean is not None and not math.isclose(float(mean), own_mean, abs_tol=1e-5):
            raise InputError(
                f"{path} counts energies from {float(mean):.8g} eV, not {own_mean:.8g}; "
                f"set hparams.target_mean={float(mean):.8g}"
            )
        unit = stored_normalizer(content, "grad_target", "std")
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
        axes = {**graph.DYNAMIC_AXES, **(graph.ENERGY_AXES if self._trains_energy else {})}
        gradients = functools.partial(self.traceable_gradients, model)
        self._compiled_gradients = Compiled(gradients, model, {**axes, "factor": 0})
        self._compiled_score = Compiled(functools.partial(self._score, model), model, axes)
