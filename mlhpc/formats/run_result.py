"""`result.json`: how a run ended, what it reached, and what it ran on."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from mlhpc.formats import reasons, versions
from mlhpc.formats.reasons import Reason, StopReason
from mlhpc.formats.usage import Usage


@dataclass(frozen=True)
class RunResult:
    stop_reason: StopReason
    reason: str  # the same for people, or the error's message
    signal: int | None = None  # the number of the one that stopped the run
    benchmark: str = ""
    deviations: list[Reason] = field(default_factory=list)
    eval_metric: float | None = None
    eval_loss: float | None = None
    target: float | None = None
    epochs: int = 0
    steps: int = 0
    seconds: float = 0.0  # on the clock, over all attempts
    usage: Usage = field(default_factory=Usage)
    seed: int | None = None
    ranks: int = 1
    effective_batch_size: int | None = None
    rules: str | None = None
    resumed: bool = False
    out: str = ""
    command: list[str] = field(default_factory=list)
    versions: dict[str, Any] = field(default_factory=dict)
    hardware: dict[str, Any] = field(default_factory=dict)

    @property
    def status(self) -> str:
        return self.stop_reason.status

    @property
    def official(self) -> bool:
        return not self.deviations

    def document(self) -> dict[str, Any]:
        summary = {
            "benchmark": self.benchmark,
            "status": self.status,
            "stop_reason": self.stop_reason.value,
            "reason": self.reason,
            "official": self.official,
            "unofficial_because": reasons.texts(self.deviations),
            "deviations": reasons.documents(self.deviations),
        }
        details = {name: value for name, value in vars(self).items() if name not in (*summary, "usage")}
        return versions.RESULT.stamped(summary | details | self.usage.document())

    @classmethod
    def read(cls, stored: Mapping[str, Any]) -> "RunResult":
        """Build a result from an upgraded document. Raises ValueError or TypeError if that lacks the ending."""
        parsed = {
            "stop_reason": StopReason(stored.get("stop_reason")),
            "deviations": reasons.read_all(stored.get("deviations")),
            "usage": Usage.read(stored),
        }
        return versions.from_fields(cls, {**stored, **parsed})
