"""What the MLPerf HPC rules fix, per benchmark and rule set."""

import math
from dataclasses import dataclass, field

RULE_SETS = ("1.0.0", "2.0.0", "3.0.0")
LATEST_RULES = RULE_SETS[-1]
DIVISIONS = ("closed", "open")
INIT_MINUTES = {"closed": 30, "open": 240}  # the most that may pass before the clock starts, by division
STATUSES = ("onprem", "cloud", "preview", "research")


@dataclass(frozen=True)
class Target:
    """The validation quality at which a run has converged."""

    key: str  # the MLLOG record that carries the metric
    metric: str  # its name for people
    value: float
    higher_is_better: bool
    # MLCommons' checker takes an error of 0, or a score above 1, for a broken evaluation.
    bounded: bool = field(default=False, compare=False)

    def met_by(self, quality: float) -> bool:
        if not math.isfinite(quality) or (self.bounded and (quality > 1 if self.higher_is_better else quality <= 0)):
            return False
        return quality >= self.value if self.higher_is_better else quality <= self.value

    def __str__(self) -> str:
        return f"{self.metric} {'>=' if self.higher_is_better else '<='} {self.value:g}"


@dataclass(frozen=True)
class InitialCheckpoint:
    """The published file that every closed run of a benchmark starts from."""

    name: str  # in the root of the official data set
    sha256: str


@dataclass(frozen=True)
class BenchmarkRules:
    target: Target
    runs: int  # in a time-to-solution result; also the fewest in a throughput result
    train_samples: int | None = None  # of the official data set
    eval_samples: int | None = None
    rule_sets: tuple[str, ...] = RULE_SETS
    checkpoint: InitialCheckpoint | None = None  # with none, a run starts from fresh weights
    # Its epochs are only the stretches between validations: the log ends each before validating, and counts samples.
    counts_samples: bool = False


OFFICIAL = {
    "cosmoflow": BenchmarkRules(
        Target("eval_error", "mean absolute error", 0.124, False, bounded=True), 10, 524_288, 65_536
    ),
    "deepcam": BenchmarkRules(Target("eval_accuracy", "IoU", 0.82, True, bounded=True), 5, 121_266, 15_158),
    "oc20": BenchmarkRules(Target("eval_error", "force MAE", 0.036, False, bounded=True), 5, 2_000_000, 999_866),
    "openfold": BenchmarkRules(
        Target("eval_accuracy", "lDDT-Ca", 0.8, True, bounded=True),
        10,
        594_595,
        180,
        rule_sets=("3.0.0",),
        checkpoint=InitialCheckpoint(
            "mlperf_hpc_openfold_resumable_checkpoint.pt",
            "b518be4677048f2c0f94889c91e2da73655a73b825a8aa7f8b6f5e580d8ffbed",
        ),
        counts_samples=True,
    ),
}
QUALITY_KEYS = ("eval_error", "eval_accuracy")
_TITLES = {"cosmoflow": "CosmoFlow", "deepcam": "DeepCAM", "oc20": "OpenCatalyst", "openfold": "OpenFold"}


def title_of(benchmark: str) -> str:
    """Return a benchmark's name as people write it. A plug-in keeps its own."""
    return _TITLES.get(benchmark, benchmark)


def epoch_unit(benchmark: str | None) -> str:
    """Say what `epoch_num` counts in a benchmark's logs."""
    return "samples" if benchmark in OFFICIAL and OFFICIAL[benchmark].counts_samples else "epochs"


def staging_is_timed(rule_set: str, to_memory: bool) -> bool:
    """Tell whether staging is timed. Since 3.0.0 data may start on a node's disk, but never in its memory."""
    return to_memory or rule_set in ("1.0.0", "2.0.0")
