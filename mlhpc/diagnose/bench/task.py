"""What the ranks of a bench are asked to time, and what they answer."""

from dataclasses import dataclass
from typing import Any

from mlhpc.core.config import schema
from mlhpc.core.config.settings import Settings
from mlhpc.formats.versions import Document

ANSWER_FILE = "answer.json"
COMPARED_UPDATES = 3  # of a trial, whose losses must agree with plain float32's


@dataclass(frozen=True)
class Task:
    scratch: str  # a folder that all nodes see, for the generated data
    steps: int | None = None
    epochs: int | None = None
    warmup_steps: int | None = None
    seconds: float = 20.0  # with neither `steps` nor `epochs`, the timed steps last this long
    fewest_steps: int = 5
    is_trial: bool = False  # of tuning: without dropout, and validating on samples that all trials share


@dataclass(frozen=True)
class Answer:
    size: Document  # an entry of `sizes` in bench.json
    work: Document  # what must be equal for two rates to be compared
    cached_because: str | None
    losses: list[float]  # of the first updates
    validation_loss: float | None  # of the initial weights; None if it is not finite
    has_batch_norm: bool


def sample_size(recipe: dict[str, Any]) -> dict[str, Any]:
    """Return the settings of generated data that say how large a sample is."""
    return {key: value for key, value in recipe.items() if key not in ("format", "train", "validation", "seed")}


def planned_work(settings: Settings) -> Document:
    """Return what is known of the work before the data has been opened."""
    values = schema.flat(settings)
    shaping = [key for key, _, entry in schema.walk(type(settings)) if entry.metadata.get("shapes_model")]
    return {
        "model": {key: values.get(key) for key in shaping},
        "generated": None if settings.data.given else sample_size(schema.plain(settings.data.generate)),
        "shapes": None,
    }
