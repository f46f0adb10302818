"""OpenCatalyst's settings, and which of them depart from the reference."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from mlhpc.core.config import schema, settings
from mlhpc.core.config.schema import setting

CUTOFF = 6.0  # Angstrom


@dataclass
class Generate(settings.Generate):
    OFFICIAL_SIZE: ClassVar[dict[str, int]] = {"atoms": 72}

    atoms: int = setting(6, "atoms in a generated frame; official frames have up to 225", at_least=3, at_most=5000)

    @property
    def sample_bytes(self) -> int:
        return 4096 + 1500 * self.atoms


@dataclass
class DataSettings(settings.DataSettings):
    generate: Generate = field(default_factory=Generate)
    train_dir: Path | None = setting(None, "folder of the training LMDBs, where it is not under data.dir")
    val_dir: Path | None = setting(None, "folder of the validation LMDBs, where it is not under data.dir")

    @property
    def given(self) -> bool:
        return any((self.dir, self.train_dir, self.val_dir))


@dataclass
class Hyperparameters(settings.Hyperparameters):
    lr_initial: float = setting(0.0004, "the learning rate after warm-up", at_least=0)
    warmup_steps: int = setting(31252, "updates of linear warm-up", at_least=0)
    warmup_factor: float = setting(0.2, "the first update's share of lr_initial", at_least=0)
    lr_milestones: list[int] = setting([125008, 187512, 250016], "updates at which the rate decays", at_least=0)
    lr_gamma: float = setting(0.1, "the decay at each milestone", at_least=0)
    weight_decay: float = setting(0.01, "AdamW's decay", at_least=0)
    force_coefficient: float = setting(50.0, "the weight of the force error in the loss", above=0)
    grad_target_std: float = setting(
        2.887317180633545, "the model's unit of force in eV/Angstrom; a checkpoint brings its own", above=0
    )
    hidden_channels: int = setting(192, "width of the edge features", at_least=1)
    out_emb_channels: int = setting(192, "width of the output blocks", at_least=1)
    num_blocks: int = setting(3, "interaction blocks", at_least=1)
    cutoff: float = setting(CUTOFF, "reach of an edge in Angstrom; with another, edges are found anew", above=0)
    num_radial: int = setting(6, "radial basis functions", at_least=1, at_most=64)
    num_spherical: int = setting(7, "angular basis functions", at_least=1, at_most=10)
    num_before_skip: int = setting(1, "residual layers before a block's skip connection", at_least=0)
    num_after_skip: int = setting(2, "residual layers after it", at_least=0)
    num_output_layers: int = setting(3, "hidden layers of an output block", at_least=0)


_MODEL = ("hidden_channels", "out_emb_channels", "num_blocks", "cutoff", "num_radial", "num_spherical")
_MODEL_DEPTH = ("num_before_skip", "num_after_skip", "num_output_layers")


@dataclass
class Settings(settings.Settings):
    data: DataSettings = field(default_factory=DataSettings)
    hparams: Hyperparameters = field(default_factory=Hyperparameters)

    def model_deviations(self) -> list[str]:
        changed = schema.changed(self.hparams, *_MODEL, *_MODEL_DEPTH)
        return [f"hparams.{name} is not the reference's {usual}" for name, usual in changed]

    def closed_deviations(self) -> list[str]:
        changed = schema.changed(self.hparams, "weight_decay", "force_coefficient", "grad_target_std")
        return [f"fixes hparams.{name} at {usual}" for name, usual in changed]
