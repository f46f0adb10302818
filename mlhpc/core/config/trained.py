"""The settings that a checkpoint brings with it: those that shape the model and its inputs. Needs no torch."""

import dataclasses
from pathlib import Path
from typing import Any

from mlhpc.core.config import layers, overrides, schema
from mlhpc.core.config.merging import Values
from mlhpc.core.config.registry import Description
from mlhpc.core.config.settings import Settings
from mlhpc.errors import InputError
from mlhpc.formats import checkpoint_header
from mlhpc.formats.run_folder import CONFIG_FILE

_OF_THE_MACHINE = (
    *("data.stage_", "data.workers", "data.prefetch_bytes", "data.on_device", "data.balance"),
    "hparams.gradient_accumulation_frequency",
)


def _is_kept(key: str) -> bool:
    return key.startswith(("hparams.", "data.")) and not key.startswith(_OF_THE_MACHINE)


def to_store(settings: Settings) -> dict[str, Any]:
    """Return what a checkpoint keeps of a run's settings, by dotted key."""
    return {key: value for key, value in schema.flat(settings).items() if _is_kept(key)}


def read(description: Description, path: Path) -> dict[str, Any] | None:
    """Return the settings of one of this benchmark's checkpoints by dotted key, or None if they are not known.

    A checkpoint of the first release has none, and goes by the `config.yaml` beside it.
    """
    header, kind = checkpoint_header.read(path), description.settings
    if header is None or header["benchmark"] != description.name:
        return None
    beside = path.resolve().with_name(CONFIG_FILE)
    if isinstance(header.get("settings"), dict):
        known = {key for key, own, _ in schema.walk(kind) if not dataclasses.is_dataclass(own)}
        stored = {key: value for key, value in header["settings"].items() if key in known}  # a plug-in may lose some
        layer = layers.Layer(stored, path, is_stored=True)
    elif beside.is_file():
        layer = layers.read_file(description, kind, beside)[-1]
    else:
        return None
    return {key: value for key, value in schema.flattened(kind, layer.checked(kind)).items() if _is_kept(key)}


def _model_keys(description: Description) -> list[str]:
    """Return the settings that shape the model or its inputs."""
    own = tuple(f"hparams.{name}." for name in description.own_hparams)
    keys = []
    for key, _, field in schema.walk(description.settings):
        stated = field.metadata.get("shapes_model")
        if stated or (stated is None and f"{key}.".startswith(own)):
            keys.append(key)
    return keys


def for_training(description: Description, path: Path) -> Values:
    """Return the model's settings, and the size of generated samples, which a model may depend on."""
    keys = _model_keys(description) + [f"hparams.{name}" for name in description.settings.WITH_WEIGHTS]
    keys += [f"data.generate.{name}" for name in description.settings().data.generate.OFFICIAL_SIZE]
    stored = read(description, path) or {}
    return schema.nested({key: value for key, value in stored.items() if key in keys})


def for_evaluation(description: Description, path: Path, with_data: bool) -> Values:
    """Return all hyperparameters, since some enter the loss, and if asked also the run's own validation data."""
    stored = read(description, path) or {}
    stored.pop("data.train_samples", None)
    if not with_data:
        return schema.nested({key: value for key, value in stored.items() if key.startswith("hparams.")})
    for key, value in stored.items():
        if key.startswith("data.") and isinstance(value, Path) and not value.exists():
            raise InputError(f"{path} was trained with {key}={value}, which is not here; set data.dir")
    return schema.nested(stored)


def conflicts(description: Description, settings: Settings, stored: dict[str, Any]) -> list[str]:
    """Describe each setting of the model that is not the one that its weights were trained with."""
    now, keys = schema.flat(settings), _model_keys(description)
    return [
        f"{key}={overrides.shown(schema.plain(value))}, not {overrides.shown(now.get(key))}"
        for key, value in stored.items()
        if key.startswith("hparams.") and key in keys and schema.plain(value) != now.get(key)
    ]
