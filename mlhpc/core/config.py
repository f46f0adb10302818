"""From preset, file and command line to one checked `Settings`, and back to `config.yaml`."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from mlhpc.core import schema, yaml_text
from mlhpc.core.registry import Description
from mlhpc.core.settings import Settings
from mlhpc.errors import InputError, suggest

FORMAT = 1
CONFIG_FILE = "config.yaml"
# What a resumed run must keep, or it would not be the same run.
_FIXED_ON_RESUME = (
    "seed",
    "batch_size",
    "global_batch_size",
    "hparams.",
    "data.generate.",
    "data.stage_seed",
    "rules",
    "submission.",
)


def nested(values: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Turn dotted keys into sections."""
    result: dict[str, Any] = {}
    for dotted, value in values.items():
        name, _, rest = str(dotted).partition(".")
        if rest:
            value = {rest: value}
        if name in result:
            if not (isinstance(result[name], Mapping) and isinstance(value, Mapping)):
                raise InputError(f"{prefix}{name} is given twice")
            value = {**result[name], **value}
        result[name] = value
    return {
        name: nested(value, f"{prefix}{name}.") if isinstance(value, Mapping) else value
        for name, value in result.items()
    }


def read_pairs(kind: Any, pairs: Sequence[str]) -> dict[str, Any]:
    """`KEY=VALUE` words, checked against a schema. Of two for one key, the later counts."""
    values: dict[str, Any] = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not equals:
            hint = f"give a file as --config {pair}" if pair.endswith((".yaml", ".yml")) else "write KEY=VALUE"
            raise InputError(f"{pair!r} is not a setting; {hint}")
        if schema.kind_of(kind, key) in (str, Path, int, float, bool):
            values[key] = None if text == "null" else text
        else:
            values[key] = yaml_text.parse_value(text, key)
    return schema.checked(kind, nested(values))


def read_file(
    description: Description, path: Path, check: Callable[[dict[str, Any]], dict[str, Any]] | None = None
) -> dict[str, Any]:
    """A file of settings. `check` stands in for the benchmark's schema where the file may hold more."""
    values = dict(yaml_text.read_mapping(path))
    try:
        version, benchmark = values.pop("format", FORMAT), values.pop("benchmark", description.name)
        if str(version) != str(FORMAT):
            raise InputError(f"it has format {version}, and this mlhpc reads format {FORMAT}; upgrade mlhpc")
        if benchmark != description.name:
            raise InputError(f"it is for {benchmark}, not for {description.name}")
        return check(values) if check else schema.checked(description.settings, nested(values))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except RecursionError:
        raise InputError(f"{path}: an alias refers to itself") from None


def _read_preset(description: Description, name: str) -> dict[str, Any]:
    from hydra import compose, initialize_config_dir
    from omegaconf import OmegaConf

    if name not in description.preset_names:
        raise InputError(f"{description.name} has no preset {name!r}; {suggest(name, description.preset_names)}")
    with initialize_config_dir(str(description.presets), version_base="1.3"):
        values = OmegaConf.to_container(compose(name))
    assert isinstance(values, dict)
    return schema.checked(description.settings, nested(values))


def combine(description: Description, layers: Sequence[Mapping[str, Any]]) -> Settings:
    """Checked values, each layer over the one before, and all over the preset that they choose."""
    preset = next((layer["preset"] for layer in reversed(layers) if "preset" in layer), Settings.preset)
    values = _read_preset(description, preset)
    for layer in layers:
        values = schema.merged(description.settings, values, layer)
    return schema.built(description.settings, values)


def _resumed(description: Description, out: Path | None, layers: Sequence[Mapping[str, Any]]) -> Settings:
    if out is None:
        raise InputError("resume=true needs out=FOLDER, the run to continue")
    if not (out / CONFIG_FILE).is_file():
        raise InputError(f"{out} holds no run to resume; check out, or leave resume out to start one")
    saved = read_file(description, out / CONFIG_FILE)
    # The user's own files and words may leave to chance or to the ranks what the run has settled since.
    settled: dict[str, Any] = {key: saved.get(key) for key in ("seed", "batch_size")}
    settled["hparams"] = {
        "gradient_accumulation_frequency": saved.get("hparams", {}).get("gradient_accumulation_frequency")
    }
    before, settings = schema.flat(combine(description, [saved])), combine(description, [saved, *layers])
    now = schema.flat(settings)
    for key, value in now.items():
        left_open = value is None and key.rpartition(".")[2] in (*settled, *settled["hparams"])
        if key.startswith(("preset", *_FIXED_ON_RESUME)) and value != before.get(key) and not left_open:
            raise InputError(
                f"the run in {out} has {key}={before.get(key)}, and cannot resume with {value}; "
                "leave that setting out, or start a new run from its checkpoint with weights="
            )
    return combine(description, [saved, *layers, settled])


def load(description: Description, file: Path | None = None, pairs: Sequence[str] = ()) -> Settings:
    """Apply the preset, then (to resume) the run's own settings, then the file, then the command line."""
    layers = [read_file(description, file)] if file else []
    layers.append(read_pairs(description.settings, pairs))
    settings = combine(description, layers)
    return _resumed(description, settings.out, layers) if settings.resume else settings


def dump(benchmark: str, settings: Settings) -> str:
    """The text of `config.yaml`: all that repeats the run in another folder."""
    values = {key: value for key, value in schema.plain(settings).items() if key not in ("out", "resume")}
    return yaml.safe_dump({"format": FORMAT, "benchmark": benchmark, **values}, sort_keys=False, allow_unicode=True)
