"""CosmoFlow's settings, and which of them deviate from the reference."""

from dataclasses import dataclass, field
from typing import ClassVar

from mlhpc.core.config import schema, settings
from mlhpc.core.config.schema import setting
from mlhpc.errors import InputError

OFFICIAL_SHAPE = (128, 128, 128, 4)


@dataclass
class CosmoFlowRecipe(settings.Generate):
    OFFICIAL_SIZE: ClassVar[dict[str, int]] = {"side": OFFICIAL_SHAPE[0]}

    side: int = setting(32, "side of a generated cube; the official one is 128", at_least=2, at_most=256)

    @property
    def sample_bytes(self) -> int:
        return 2 * self.side**3


@dataclass
class CosmoFlowData(settings.DataSettings):
    generate: CosmoFlowRecipe = field(default_factory=CosmoFlowRecipe)
    sample_shape: list[int] | None = setting(
        None, "shape of a sample; by default a cube with 4 channels", at_least=1, shapes_model=True
    )

    def __post_init__(self) -> None:
        if self.sample_shape is not None and len(self.sample_shape) != 4:
            raise InputError(f"data.sample_shape takes three sides and the channels, not {self.sample_shape}")


@dataclass
class CosmoFlowSchedule:
    base_lr: float = setting(0.001, "the rate at which warm-up starts", at_least=0)
    scaling: str | None = setting(
        "linear", "how the peak rate grows with the global batch", choices=("linear", "sqrt", "none")
    )
    base_batch_size: int | None = setting(64, "the global batch at which the peak is base_lr", at_least=1)
    n_warmup_epochs: int = setting(4, "epochs from base_lr to the peak", at_least=0)
    decay_schedule: dict[int, float] = setting(
        {32: 0.25, 64: 0.125}, "epoch b: the factor on the peak rate from epoch b + 2 on", at_least=0
    )

    def __post_init__(self) -> None:
        if self.scaling in ("linear", "sqrt") and self.base_batch_size is None:
            raise InputError(f"hparams.lr_schedule.scaling={self.scaling} needs hparams.lr_schedule.base_batch_size")
        if min(self.decay_schedule, default=0) < 0:
            raise InputError("the boundaries of hparams.lr_schedule.decay_schedule are epochs, and cannot be negative")

    def scale(self, global_batch: int) -> float:
        """Return the peak rate over `base_lr`."""
        if self.scaling not in ("linear", "sqrt") or self.base_batch_size is None:
            return 1.0
        return (global_batch / self.base_batch_size) ** (1 if self.scaling == "linear" else 0.5)

    def rate(self, global_batch: int, epoch: int) -> float:
        """Return the rate of an epoch, counted from 0."""
        peak = self.base_lr * self.scale(global_batch)
        if epoch < self.n_warmup_epochs:
            return self.base_lr + (peak - self.base_lr) * epoch / self.n_warmup_epochs
        passed = [boundary for boundary in self.decay_schedule if boundary < epoch]
        return peak * self.decay_schedule[max(passed)] if passed else peak


@dataclass
class CosmoFlowHparams(settings.Hyperparameters):
    l2: float = setting(0.0, "L2 penalty on the weights of the two hidden dense layers", at_least=0)
    dropout: float = setting(0.5, "dropout after each hidden dense layer", at_least=0, below=1)
    momentum: float = setting(0.9, "SGD's momentum", at_least=0, below=1)
    lr_schedule: CosmoFlowSchedule = field(default_factory=CosmoFlowSchedule)
    apply_log: bool = setting(True, "feed ln(1 + count); if false, count / the sample's mean", shapes_model=True)
    conv_size: int = setting(
        32, "channels of the first convolution; each next one doubles them", at_least=1, shapes_model=True
    )
    kernel_size: int = setting(3, "side of a convolution's kernel", at_least=1, shapes_model=True)
    n_conv_layers: int = setting(5, "convolutions, each with its pooling", at_least=1, at_most=10, shapes_model=True)
    fc1_size: int = setting(128, "width of the first dense layer", at_least=1, shapes_model=True)
    fc2_size: int = setting(64, "width of the second dense layer", at_least=1, shapes_model=True)


@dataclass
class CosmoFlowSettings(settings.Settings):
    GPU_DEFAULTS: ClassVar[settings.GpuDefaults] = settings.GpuDefaults("fp16", batch_size=8, eval_batch_size=8)

    data: CosmoFlowData = field(default_factory=CosmoFlowData)
    hparams: CosmoFlowHparams = field(default_factory=CosmoFlowHparams)

    def model_deviations(self) -> list[str]:
        return [f"hparams.{name} is not the reference's {usual}" for name, usual in schema.changed_model(self.hparams)]

    def closed_deviations(self) -> list[str]:
        demands = [f"fixes hparams.{name} at {usual}" for name, usual in schema.changed(self.hparams, "momentum")]
        decays = self.hparams.lr_schedule.decay_schedule
        if not all(boundary > 0 and 0 < factor < 1 for boundary, factor in decays.items()):
            demands.append("wants boundaries above 0 and factors between 0 and 1 in hparams.lr_schedule.decay_schedule")
        return demands
