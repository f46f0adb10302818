"""The settings that every benchmark has. A benchmark extends them with its own `hparams` and `data`."""

import re
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import ClassVar

from mlhpc import rules
from mlhpc.core.config.schema import setting
from mlhpc.errors import InputError
from mlhpc.utils import variables

UNSPECIFIED = "unspecified"
GPU_BACKENDS = {"cuda": "nccl", "xpu": "xccl"}  # by type of device. ROCm goes by CUDA's names
_WEEK = 604_800


@dataclass
class Generate:
    OFFICIAL_SIZE: ClassVar[dict[str, int]] = {}  # the settings that give samples as large as the official ones

    train: int = setting(128, "training samples to generate where there is no data.dir", at_least=1)
    validation: int = setting(32, "validation samples to generate", at_least=1)
    seed: int = setting(0, "seed of the generated data; not the run's seed", at_least=0, below=2**32)

    @property
    def sample_bytes(self) -> int:
        """Return roughly how much disk space a sample takes, or 0 if that is unknown."""
        return 0


@dataclass
class DataSettings:
    dir: Path | None = setting(None, "root of the data set; with none, a small one is generated")
    stage_dir: Path | None = setting(
        None, "a folder on each node's disk for its share of the data; $NAME is expanded there", expanded_on_node=True
    )
    stage_workers: int | None = setting(None, "staging processes per rank; by default set by its cores", at_least=1)
    stage_seed: int = setting(
        0, "seed that chooses each node's share; equal seeds can reuse a staged copy", at_least=0, below=2**32
    )
    workers: int | None = setting(None, "loader processes per rank; the default depends on its cores", at_least=0)
    prefetch_bytes: int | None = setting(
        None, "shared memory per rank for the workers' batches; by default up to 2 GiB", at_least=1
    )
    on_device: bool = setting(False, "keep each rank's share in its device's memory, and shuffle only within it")
    balance: bool | None = setting(None, "even out each update's samples over the ranks by size; by default on GPUs")
    train_samples: int | None = setting(None, "use only the first N training samples", at_least=1)
    eval_samples: int | None = setting(None, "use only the first N validation samples", at_least=1)
    generate: Generate = field(default_factory=Generate)

    @property
    def given(self) -> bool:
        return self.dir is not None

    def stage_folder(self) -> Path:
        """Return `stage_dir` with this node's values for its variables."""
        return Path(variables.expand_path(str(self.stage_dir), "data.stage_dir")).absolute()


@dataclass
class Hyperparameters:
    gradient_accumulation_frequency: int | None = setting(
        None, "steps per optimiser update; by default 1, or enough to reach global_batch_size", at_least=1
    )


@dataclass
class OptimSettings:
    """What the open division may put in place of any benchmark's own recipe."""

    name: str | None = setting(
        None, "an optimiser of torch's, in place of the benchmark's own", choices=("Adam", "AdamW", "SGD")
    )
    weight_decay: float | None = setting(None, "optim.name's decay; by default 0, or 0.01 for AdamW", at_least=0)
    momentum: float | None = setting(None, "SGD's momentum; by default 0.9", at_least=0, below=1)
    betas: list[float] | None = setting(None, "betas of Adam and AdamW; by default 0.9,0.999", at_least=0, below=1)
    lr: float | None = setting(None, "the peak learning rate, in place of the benchmark's own schedule", at_least=0)
    schedule: str = setting("constant", "what the rate does after warm-up", choices=("constant", "cosine"))
    warmup_updates: int = setting(0, "updates in which the rate rises linearly to optim.lr", at_least=0)
    final_lr: float = setting(0.0, "the rate at which the cosine ends", at_least=0)
    total_updates: int | None = setting(
        None, "the update at which the cosine ends; by default the last of max_epochs", at_least=1
    )
    clip_norm: float | None = setting(
        None, "the largest norm of an update's gradient; 0: no clipping; by default the benchmark's", at_least=0
    )
    average_decay: float | None = setting(
        None,
        "validate and keep a moving average of the weights; 0: none; by default the benchmark's",
        at_least=0,
        below=1,
    )

    def __post_init__(self) -> None:
        needs = [
            (("weight_decay",), self.name is not None, "optim.name"),
            (("momentum",), self.name == "SGD", "optim.name=SGD"),
            (("betas",), self.name in ("Adam", "AdamW"), "optim.name=Adam or AdamW"),
            (("final_lr", "total_updates"), self.schedule == "cosine", "optim.schedule=cosine"),
            (("schedule", "warmup_updates"), self.lr is not None, "optim.lr, the peak learning rate"),
        ]
        for names, is_met, need in needs:
            for name in self.given:
                if name in names and not is_met:
                    raise InputError(f"optim.{name} needs {need}; without that, the benchmark's hparams decide")
        if self.betas is not None and len(self.betas) != 2:
            raise InputError(f"optim.betas takes two numbers, not {self.betas}")
        if self.total_updates is not None and self.total_updates <= self.warmup_updates:
            raise InputError("optim.total_updates includes optim.warmup_updates, so it must be larger")

    @property
    def given(self) -> list[str]:
        """Return the names of the settings that are not at their defaults."""
        return [own.name for own in fields(self) if getattr(self, own.name) != own.default]


@dataclass
class CheckpointSettings:
    every: str = setting("1", "a number of epochs, minutes such as 30min, or never (a stop signal still saves)")
    best: bool = setting(False, "also keep the weights with the best validation, as best.pt; a sweep does by default")

    def __post_init__(self) -> None:
        if not (self.never or self.epochs or self.seconds):
            raise InputError(
                f"checkpoint.every cannot be {self.every!r}; give a number of epochs, minutes such as 30min, or never"
            )

    @property
    def never(self) -> bool:
        return self.every.lower() == "never"

    @property
    def epochs(self) -> int | None:
        match = re.fullmatch(r"(\d+) ?(epochs?)?", self.every)
        return int(match[1]) if match else None

    @property
    def seconds(self) -> float | None:
        match = re.fullmatch(r"(\d*\.?\d+) ?(m|mins?|minutes?)", self.every)
        return 60 * float(match[1]) if match else None


@dataclass
class CacheSettings:
    flush: bool = setting(True, "drop the data from each node's page cache before the clock starts")
    command: str | None = setting(None, "a shell command that flushes the caches, run once per node")


@dataclass
class GpuSettings:
    tf32: bool = setting(False, "let precision=fp32 use TensorFloat-32")
    graphs: bool = setting(False, "replay the passes and the update from CUDA graphs")
    pin_memory: bool = setting(True, "pin the loader's memory, and copy batches to the GPU asynchronously")
    side_stream: bool = setting(True, "copy batches to the GPU on a separate stream")


@dataclass
class ProfileSettings:
    steps: list[str] = setting([], "steps to trace with torch's profiler, counted from 1, such as 5 or 10-12,50")
    ranks: list[int] = setting([0], "the ranks that trace profile.steps", at_least=0)

    def __post_init__(self) -> None:
        if self.spans and not self.ranks:
            raise InputError("profile.ranks is empty, so no rank would trace profile.steps; name one, such as 0")

    @property
    def spans(self) -> list[range]:
        spans = []
        for text in self.steps:
            match = re.fullmatch(r"([0-9]{1,18})(?:-([0-9]{1,18}))?", text)
            if not match or not 1 <= int(match[1]) <= int(match[2] or match[1]):
                raise InputError(f"profile.steps cannot hold {text!r}; count from 1, and write 5, or 10-12,50")
            spans.append(range(int(match[1]), int(match[2] or match[1]) + 1))
        return spans

    def check_ranks(self, size: int) -> None:
        if self.steps and max(self.ranks) >= size:
            raise InputError(f"profile.ranks has {max(self.ranks)}, but the run has {size} rank(s); count them from 0")


@dataclass
class Timeouts:
    start: float = setting(300.0, "seconds to wait for every rank to arrive", at_least=1, at_most=_WEEK)
    silence: float = setting(60.0, "seconds without a heartbeat before a rank is lost", at_least=2, at_most=_WEEK)
    stall: float = setting(1800.0, "seconds without progress before the run fails", at_least=2, at_most=_WEEK)

    @property
    def part_of_stall(self) -> float:
        """Return a timeout shorter than the watchdog's, for a wait that can name its cause more exactly."""
        return 0.75 * self.stall


@dataclass
class Submission:
    org: str = setting(UNSPECIFIED, "the submitting organisation")
    division: str = setting("open", "the division", choices=rules.DIVISIONS)
    status: str = setting("onprem", "the system's availability", choices=rules.STATUSES)
    platform: str = setting(UNSPECIFIED, "the system's name")


@dataclass(frozen=True)
class GpuDefaults:
    """What `auto` means for a benchmark on a GPU. Where a size is None, it is the same as on a CPU."""

    precision: str = "bf16"
    batch_size: int | None = None  # the largest with which a rank takes its share of `global_batch_size`
    eval_batch_size: int | None = None


@dataclass
class Settings:
    GPU_DEFAULTS: ClassVar[GpuDefaults] = GpuDefaults()
    # Names under `hparams` that `weights=` brings along, although another value is still the same model.
    WITH_WEIGHTS: ClassVar[tuple[str, ...]] = ()

    preset: str = setting("mini", "the starting point for all other settings")
    out: Path | None = setting(None, "the run's folder; by default a new one under runs/")
    seed: int | None = setting(None, "the run's seed; random by default", at_least=0, below=2**63)
    max_epochs: int = setting(30, "stop after this many epochs", at_least=1)
    max_steps: int | None = setting(None, "stop, and validate, after this many batches per rank", at_least=1)
    batch_size: int | None = setting(None, "samples per rank and step", at_least=1)
    global_batch_size: int | None = setting(None, "samples per update, whatever the number of ranks", at_least=1)
    eval_batch_size: int | None = setting(
        None, "validation samples per batch; by default batch_size, or more on a GPU", at_least=1
    )
    target: float | None = setting(None, "stop at this validation quality; by default the official one", at_least=0)
    weights: Path | None = setting(None, "start from this checkpoint's weights, ours or the reference's")
    resume: bool = setting(False, "continue the run in out")
    device: str = setting("auto", "where to compute", choices=("auto", "cpu", *GPU_BACKENDS))
    precision: str = setting("auto", "float32, or mixed precision", choices=("auto", "fp32", "bf16", "fp16"))
    channels_last: bool | None = setting(None, "memory layout of convolutions; by default what suits the device")
    compile: bool = setting(False, "use torch.compile, before the clock starts")
    backend: str = setting("auto", "library for the collectives", choices=("auto", "nccl", "xccl", "gloo", "mpi"))
    threads: int | None = setting(None, "compute threads per rank; the default depends on its cores", at_least=1)
    warmup_batches: int | None = setting(
        None, "untimed updates on synthetic data; by default 1, or 3 on a GPU", at_least=0
    )
    log_every: int = setting(0, "steps between training records in the MLLOG; 0: at each epoch's end", at_least=0)
    tensorboard: bool = setting(False, "write the run's curves to OUT/tensorboard; needs the tensorboard extra")
    rules: str = setting(rules.LATEST_RULES, "the MLPerf HPC rule set", choices=rules.RULE_SETS)
    submission: Submission = field(default_factory=Submission)
    checkpoint: CheckpointSettings = field(default_factory=CheckpointSettings)
    gpu: GpuSettings = field(default_factory=GpuSettings)
    cache: CacheSettings = field(default_factory=CacheSettings)
    profile: ProfileSettings = field(default_factory=ProfileSettings)
    timeout: Timeouts = field(default_factory=Timeouts)
    data: DataSettings = field(default_factory=DataSettings)
    hparams: Hyperparameters = field(default_factory=Hyperparameters)
    optim: OptimSettings = field(default_factory=OptimSettings)

    def model_deviations(self) -> list[str]:
        """List how the model or its input differs from the reference's, which neither division allows."""
        return []

    def closed_deviations(self) -> list[str]:
        """List any further settings that the closed division does not allow."""
        return []

    def review(self, batching: "Batching") -> list[str]:
        """Refuse what cannot run on these ranks; return warnings about what can."""
        return []


@dataclass(frozen=True)
class Batching:
    """How one optimiser update is spread over ranks and steps."""

    ranks: int
    size: int
    accumulation: int

    @property
    def per_step(self) -> int:
        return self.ranks * self.size

    @property
    def effective(self) -> int:
        return self.per_step * self.accumulation


def plan_batches(settings: Settings, ranks: int, usual_size: int, on_gpu: bool = False) -> Batching:
    """Fill in the batch size and the accumulation so that they give `global_batch_size`, where that is set."""
    whole, size = settings.global_batch_size, settings.batch_size
    accumulation = settings.hparams.gradient_accumulation_frequency
    if whole is None:
        return Batching(ranks, size or usual_size, accumulation or 1)
    if whole % ranks:
        fitting = [count for count in range(1, whole + 1) if whole % count == 0]
        near = [count for count in fitting if count < ranks][-1:] + [count for count in fitting if count > ranks][:1]
        raise InputError(
            f"global_batch_size {whole} does not divide over {ranks} ranks; use {' or '.join(map(str, near))} ranks, "
            f"or global_batch_size={-(-whole // ranks) * ranks}"
        )
    share = whole // ranks
    if on_gpu:
        usual_size = settings.GPU_DEFAULTS.batch_size or usual_size
    if size is None:
        size = share // accumulation if accumulation else max(n for n in range(1, usual_size + 1) if share % n == 0)
    batching = Batching(ranks, size, accumulation or share // size)
    if batching.effective != whole:
        named = {"batch_size": settings.batch_size, "hparams.gradient_accumulation_frequency": accumulation}
        given = {key: value for key, value in named.items() if value is not None}
        raise InputError(
            f"global_batch_size {whole} cannot be held on {ranks} rank(s) with "
            f"{' and '.join(f'{key}={value}' for key, value in given.items())}; "
            f"set {' '.join(f'{key}=auto' for key in given)}, or unset it with global_batch_size=null"
        )
    return batching


def plan_eval_batch_size(settings: Settings, batching: Batching, on_gpu: bool) -> int:
    least = settings.GPU_DEFAULTS.eval_batch_size if on_gpu else None
    return settings.eval_batch_size or max(batching.size, least or 1)
