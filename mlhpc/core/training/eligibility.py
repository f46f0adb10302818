"""Whether a run is official, and if not, why."""

from mlhpc.core.config.registry import Description
from mlhpc.core.config.settings import Settings
from mlhpc.core.data.source import Data
from mlhpc.formats.reasons import Deviation, Reason
from mlhpc.rules.pace import Band, band_of


def model_deviations(settings: Settings) -> list[Reason]:
    return [Reason(Deviation.MODEL, text) for text in settings.model_deviations()]


def settings_deviations(description: Description, settings: Settings, checksum: str | None = None) -> list[Reason]:
    """Return the deviations that are known before the data is opened. `checksum` is that of `weights`."""
    found, official_target = model_deviations(settings), description.rules.target.value
    if not description.official:
        found.append(Reason(Deviation.NOT_MLPERF, f"{description.name} is not an MLPerf HPC benchmark"))
    if settings.target not in (None, official_target):
        text = f"the target is {settings.target:g}, not {official_target:g}"
        found.append(Reason(Deviation.TARGET, text, settings.target))
    published = description.rules.checkpoint
    if settings.weights is not None and not (published and checksum == published.sha256):
        found.append(Reason(Deviation.GIVEN_WEIGHTS, "it starts from given weights"))
    if settings.max_steps is not None:
        found.append(Reason(Deviation.MAX_STEPS, "max_steps can cut an epoch short"))
    if settings.resume:
        found.append(Reason(Deviation.RESUMED, "it was resumed"))
    if settings.submission.division == "closed":
        replaced = [f"does not allow optim.{name}" for name in settings.optim.given]
        start = [f"starts from weights={published.name}"] if published and settings.weights is None else []
        for demand in start + settings.closed_deviations() + replaced:
            found.append(Reason(Deviation.CLOSED_DIVISION, f"the closed division {demand}"))
    return found


def data_deviations(description: Description, data: Data) -> list[Reason]:
    found, official = list(data.deviations), description.rules
    splits = [("training", data.train, official.train_samples), ("validation", data.validation, official.eval_samples)]
    for name, source, count in splits:
        if source is not None and count not in (None, source.count):
            text = f"{source.count:,} {name} samples, not {count:,}"
            found.append(Reason(Deviation.SAMPLE_COUNT, text, source.count))
    return found


def band(description: Description, data: Data, batch: int) -> Band | None:
    """Return the published runs' band to judge a run's pace by. Only a run on the official data has one."""
    return None if data_deviations(description, data) else band_of(description.base or description.name, batch)
