"""DeepCAM's settings, and which of them deviate from the reference."""

from dataclasses import dataclass, field
from typing import ClassVar

from mlhpc.core.config import schema, settings
from mlhpc.core.config.schema import setting
from mlhpc.errors import InputError

OFFICIAL_SHAPE = (768, 1152, 16)
OUTPUT_STRIDE = 16
_SCHEDULE_NEEDS = {"multistep": ("milestones", "decay_rate"), "cosine_annealing": ("t_max",)}
# Samples that shared batch statistics when a convergence point was made. Only this one names its ranks.
_KNOWN_SPANS = {128: 4}


@dataclass
class DeepCamRecipe(settings.Generate):
    OFFICIAL_SIZE: ClassVar[dict[str, int]] = {"height": OFFICIAL_SHAPE[0], "width": OFFICIAL_SHAPE[1]}

    height: int = setting(32, "rows of a generated sample; the official ones have 768", at_least=16, at_most=4096)
    width: int = setting(48, "columns of a generated sample; the official ones have 1152", at_least=16, at_most=4096)

    def __post_init__(self) -> None:
        for name, size in (("height", self.height), ("width", self.width)):
            if size % OUTPUT_STRIDE:
                raise InputError(f"data.generate.{name} must be a multiple of {OUTPUT_STRIDE}, not {size}")

    @property
    def sample_bytes(self) -> int:
        return 72 * self.height * self.width


@dataclass
class DeepCamData(settings.DataSettings):
    generate: DeepCamRecipe = field(default_factory=DeepCamRecipe)


@dataclass
class DeepCamSchedule:
    type: str | None = setting(None, "the kind of schedule", choices=tuple(_SCHEDULE_NEEDS))
    milestones: list[int] | None = setting(None, "multistep: updates after warm-up at which to decay", at_least=0)
    decay_rate: float | None = setting(None, "multistep: the factor at each milestone", at_least=0)
    t_max: int | None = setting(None, "cosine_annealing: updates from the peak to eta_min", at_least=1)
    eta_min: float = setting(0.0, "cosine_annealing: the lowest rate", at_least=0)

    def __post_init__(self) -> None:
        if self.type is None:
            raise InputError(f"hparams.lr_schedule needs a type: {' or '.join(_SCHEDULE_NEEDS)}")
        for kind, names in _SCHEDULE_NEEDS.items():
            for name in names:
                if (getattr(self, name) is None) == (kind == self.type):
                    fault = f"needs {name}" if kind == self.type else f"has no {name}; for that, give type {kind}"
                    raise InputError(f"hparams.lr_schedule of type {self.type} {fault}")


@dataclass
class DeepCamHparams(settings.Hyperparameters):
    optimizer: str = setting("Adam", "the optimiser", choices=("Adam", "AdamW", "LAMB"))
    start_lr: float = setting(0.001, "the learning rate, before the warm-up factor", at_least=0)
    optimizer_betas: list[float] = setting([0.9, 0.999], "the optimiser's two betas", at_least=0, below=1)
    weight_decay: float = setting(1e-6, "weight decay on every parameter", at_least=0)
    lr_schedule: DeepCamSchedule | None = None
    lr_warmup_steps: int = setting(0, "updates of warm-up; needs a schedule", at_least=0)
    lr_warmup_factor: float = setting(1.0, "warm up from start_lr to this multiple of it; if 1, from 0 to start_lr")
    batchnorm_group_size: int = setting(1, "consecutive ranks that pool their batch statistics", at_least=1)
    channels: list[int] = setting(list(range(16)), "the input channels to use", at_least=0, shapes_model=True)

    def __post_init__(self) -> None:
        if len(self.optimizer_betas) != 2:
            raise InputError(f"hparams.optimizer_betas takes two numbers, not {self.optimizer_betas}")
        if self.lr_warmup_factor < 1 and self.lr_warmup_steps and self.lr_schedule is not None:
            raise InputError(f"hparams.lr_warmup_factor must be at least 1, not {self.lr_warmup_factor}")
        if not self.channels:
            raise InputError("hparams.channels is empty; name at least one")


@dataclass
class DeepCamSettings(settings.Settings):
    GPU_DEFAULTS: ClassVar[settings.GpuDefaults] = settings.GpuDefaults("fp16", batch_size=8, eval_batch_size=8)

    data: DeepCamData = field(default_factory=DeepCamData)
    hparams: DeepCamHparams = field(default_factory=DeepCamHparams)

    def model_deviations(self) -> list[str]:
        return ["hparams.channels is not the reference's 0 to 15" for _ in schema.changed(self.hparams, "channels")]

    def closed_deviations(self) -> list[str]:
        schedule, demands = self.hparams.lr_schedule, []
        if schedule is None:
            demands.append("needs hparams.lr_schedule")
        elif (schedule.decay_rate or 0) > 1:
            demands.append("wants hparams.lr_schedule.decay_rate at 1 or below")
        if self.hparams.start_lr == 0:
            demands.append("wants hparams.start_lr above 0")
        if self.hparams.lr_warmup_factor < 1:
            demands.append("wants hparams.lr_warmup_factor at 1 or above")
        if self.seed == 0:
            demands.append("wants a seed above 0")
        return demands

    def review(self, batching: settings.Batching) -> list[str]:
        hparams, group, warnings = self.hparams, self.hparams.batchnorm_group_size, []
        if batching.ranks % group:
            fitting = [str(size) for size in range(1, batching.ranks + 1) if batching.ranks % size == 0]
            raise InputError(
                f"hparams.batchnorm_group_size {group} does not divide {batching.ranks} rank(s); "
                f"choose from {', '.join(fitting)}"
            )
        if hparams.lr_warmup_steps and hparams.lr_schedule is None:
            warnings.append("as in the reference, hparams.lr_warmup_steps does nothing without hparams.lr_schedule")
        span, known = group * batching.size, _KNOWN_SPANS.get(batching.effective)
        spans = f"batch norm spans {span} sample(s) (batch_size x hparams.batchnorm_group_size)"
        if self.preset.startswith("rcp") and known not in (None, span):
            warnings.append(f"{spans}, but {known} at this convergence point; the epochs to target may differ")
        elif self.preset.startswith("rcp") and (span == 1 or batching.accumulation > 1) and known is None:
            warnings.append(
                f"{spans}; this convergence point was made without accumulation, on a number of ranks that is not "
                "published, and published runs span 2 or more; the epochs to target may differ"
            )
        return warnings
