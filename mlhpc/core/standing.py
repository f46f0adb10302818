"""Whether a run is official, and if not, why."""

from mlhpc.core.data import Data
from mlhpc.core.registry import Description
from mlhpc.core.settings import Settings


def settings_departures(description: Description, settings: Settings) -> list[str]:
    """What is known before the data is opened."""
    reasons = settings.model_departures()
    if not description.official:
        reasons.append(f"{description.name} is not an MLPerf HPC benchmark")
    if settings.target not in (None, description.rules.target.value):
        reasons.append(f"the target is {settings.target:g}, not {description.rules.target.value:g}")
    if settings.weights is not None:
        reasons.append("it starts from given weights")
    if settings.max_steps is not None:
        reasons.append("max_steps can cut an epoch short")
    if settings.resume:
        reasons.append("it was resumed")
    if settings.submission.division == "closed":
        reasons += [f"the closed division {demand}" for demand in settings.closed_departures()]
    return reasons


def data_departures(description: Description, data: Data) -> list[str]:
    reasons = list(data.departures)
    official = description.rules
    splits = [("training", data.train, official.train_samples), ("validation", data.validation, official.eval_samples)]
    for name, source, count in splits:
        if source is not None and count not in (None, source.count):
            reasons.append(f"{source.count:,} {name} samples, not {count:,}")
    return reasons
