"""OpenCatalyst's settings, and which of them deviate from the reference."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from mlhpc.core.config import schema, settings
from mlhpc.core.config.schema import setting

CUTOFF = 6.0  # Angstrom


@dataclass
class Oc20Recipe(settings.Generate):
    OFFICIAL_SIZE: ClassVar[dict[str, int]] = {"atoms": 72}

    atoms: int = setting(6, "atoms in a generated frame; official frames have up to 225", at_least=3, at_most=5000)

    @property
    def sample_bytes(self) -> int:
        return 4096 + 1500 * self.atoms


@dataclass
class Oc20Data(settings.DataSettings):
    generate: Oc20Recipe = field(default_factory=Oc20Recipe)
    train_dir: Path | None = setting(None, "folder of the training LMDBs, where it is not under data.dir")
    val_dir: Path | None = setting(None, "folder of the validation LMDBs, where it is not under data.dir")

    @property
    def given(self) -> bool:
        return any((self.dir, self.train_dir, self.val_dir))


@dataclass
class Oc20Hparams(settings.Hyperparameters):
    lr_initial: float = setting(0.0004, "the learning rate after warm-up", at_least=0)
    warmup_steps: int = setting(31252, "updates of linear warm-up", at_least=0)
    warmup_factor: float = setting(0.2, "the first update's share of lr_initial", at_least=0)
    lr_milestones: list[int] = setting([125008, 187512, 250016], "updates at which the rate decays", at_least=0)
    lr_gamma: float = setting(0.1, "the factor at each milestone", at_least=0)
    weight_decay: float = setting(0.01, "AdamW's weight decay", at_least=0)
    force_coefficient: float = setting(50.0, "the weight of the force error in the loss", above=0)
    energy_coefficient: float = setting(0.0, "the weight of the energy error in the loss", at_least=0)
    target_mean: float = setting(-0.7554450631141663, "the energy in eV at which DimeNet++ gives 0")
    grad_target_std: float = setting(
        2.887317180633545, "the model's unit of force in eV/Angstrom; a checkpoint brings its own", above=0
    )
    hidden_channels: int = setting(192, "width of the edge features", at_least=1, shapes_model=True)
    out_emb_channels: int = setting(192, "width of the output blocks", at_least=1, shapes_model=True)
    num_blocks: int = setting(3, "interaction blocks", at_least=1, shapes_model=True)
    cutoff: float = setting(
        CUTOFF, "longest edge in Angstrom; any other value recomputes the edges", above=0, shapes_model=True
    )
    num_radial: int = setting(6, "radial basis functions", at_least=1, at_most=64, shapes_model=True)
    num_spherical: int = setting(7, "angular basis functions", at_least=1, at_most=10, shapes_model=True)
    num_before_skip: int = setting(1, "residual layers before a block's skip connection", at_least=0, shapes_model=True)
    num_after_skip: int = setting(2, "residual layers after the skip connection", at_least=0, shapes_model=True)
    num_output_layers: int = setting(3, "hidden layers of an output block", at_least=0, shapes_model=True)


@dataclass
class Oc20Settings(settings.Settings):
    GPU_DEFAULTS: ClassVar[settings.GpuDefaults] = settings.GpuDefaults("fp16", batch_size=16, eval_batch_size=128)
    WITH_WEIGHTS: ClassVar[tuple[str, ...]] = ("target_mean", "grad_target_std")

    data: Oc20Data = field(default_factory=Oc20Data)
    hparams: Oc20Hparams = field(default_factory=Oc20Hparams)

    def model_deviations(self) -> list[str]:
        changed = schema.changed_model(self.hparams)
        return [f"hparams.{name} is not the reference's {usual}" for name, usual in changed]

    def closed_deviations(self) -> list[str]:
        hparams = self.hparams
        changed = schema.changed(hparams, "weight_decay", "force_coefficient", "energy_coefficient", "grad_target_std")
        demands = [f"fixes hparams.{name} at {usual}" for name, usual in changed]
        if hparams.lr_initial == 0:
            demands.append("wants hparams.lr_initial above 0")
        for name in ("warmup_factor", "lr_gamma"):
            if getattr(hparams, name) > 1:
                demands.append(f"wants hparams.{name} at 1 or below")
        if 0 in hparams.lr_milestones:
            demands.append("wants each of hparams.lr_milestones above 0")
        return demands
