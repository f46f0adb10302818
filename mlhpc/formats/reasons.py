"""Why a run ended, and why it is unofficial. Programs read the codes, and people read the texts."""

import enum
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any


class StopReason(str, enum.Enum):
    TARGET = "target"
    MAX_EPOCHS = "max-epochs"
    MAX_STEPS = "max-steps"
    SIGNAL = "signal"
    ERROR = "error"

    @property
    def text(self) -> str:
        return _STOP_TEXTS[self]

    @property
    def status(self) -> str:
        """Return the coarser `status` of a result, whose words are those of MLLOG."""
        return {StopReason.TARGET: "success", StopReason.ERROR: "failed"}.get(self, "aborted")

    @property
    def is_finished(self) -> bool:
        """Tell whether the run did all the work that its settings asked for."""
        return self not in (StopReason.SIGNAL, StopReason.ERROR)


_STOP_TEXTS = {
    StopReason.TARGET: "the target was met",
    StopReason.MAX_EPOCHS: "max_epochs was reached",
    StopReason.MAX_STEPS: "max_steps was reached",
    StopReason.SIGNAL: "a signal asked it to stop",
    StopReason.ERROR: "it failed",
}


class Deviation(str, enum.Enum):
    """A way in which a run or a launch departs from the rules.

    These are written to the log. MLCommons' convergence checker picks lines by substring, so no code may contain an
    official key such as `seed` or `train_samples`.
    """

    GENERATED_DATA = "generated-data"
    SAMPLE_SHAPE = "sample-shape"  # the value is the shape
    SAMPLE_COUNT = "sample-count"  # the value is the count
    DATA_SUBSET = "data-subset"  # the value is the count before the split was cut
    REPEATED_DATA = "repeated-data"
    VALIDATION_IN_TRAINING = "validation-in-training"
    MODEL = "model"
    NOT_MLPERF = "not-mlperf"
    TARGET = "target"  # the value is the run's own target
    GIVEN_WEIGHTS = "given-weights"
    MAX_STEPS = "max-steps"
    RESUMED = "resumed"
    CLOSED_DIVISION = "closed-division"
    CACHE_NOT_FLUSHED = "cache-not-flushed"
    SWEEP_POINT = "sweep-point"
    UNNAMED_SUBMITTER = "unnamed-submitter"
    TOO_FEW_RUNS = "too-few-runs"
    OTHER = "other"


DATA_DEVIATIONS = (
    Deviation.GENERATED_DATA,
    Deviation.SAMPLE_SHAPE,
    Deviation.SAMPLE_COUNT,
    Deviation.DATA_SUBSET,
    Deviation.REPEATED_DATA,
    Deviation.VALIDATION_IN_TRAINING,
)


@dataclass(frozen=True)
class Reason:
    """One reason why a run is unofficial."""

    code: Deviation
    text: str
    value: float | tuple[int, ...] | None = None

    def document(self) -> dict[str, Any]:
        value = list(self.value) if isinstance(self.value, tuple) else self.value
        return {"code": self.code.value, "text": self.text, "value": value}

    @classmethod
    def read(cls, stored: dict[str, Any]) -> "Reason":
        """Read a stored reason. A code that this release does not know still makes the run unofficial."""
        code = next((known for known in Deviation if known == stored.get("code")), Deviation.OTHER)
        value = stored.get("value")
        if isinstance(value, list) and all(isinstance(size, int) for size in value):
            return cls(code, str(stored.get("text")), tuple(value))
        return cls(code, str(stored.get("text")), value if isinstance(value, int | float) else None)


GENERATED = Reason(Deviation.GENERATED_DATA, "the data is generated")


def read_all(stored: Any) -> list[Reason]:
    """Read a stored list of reasons, passing over whatever an edit has left in its place."""
    return [Reason.read(entry) for entry in stored if isinstance(entry, dict)] if isinstance(stored, list) else []


def documents(reasons: Iterable[Reason]) -> list[dict[str, Any]]:
    return [reason.document() for reason in reasons]


def texts(reasons: Iterable[Reason]) -> list[str]:
    return [reason.text for reason in reasons]


def find(reasons: Iterable[Reason], code: Deviation) -> Reason | None:
    return next((reason for reason in reasons if reason.code is code), None)
