"""From preset, file and command line to one checked `Settings`, and back to `config.yaml`."""

import shlex
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from mlhpc.core.config import schema, yaml_text
from mlhpc.core.config.registry import Description
from mlhpc.core.config.settings import Settings
from mlhpc.errors import InputError, suggest
from mlhpc.formats import versions
from mlhpc.formats.run_folder import CONFIG_FILE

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
    for place, pair in enumerate(pairs):
        key, equals, text = pair.partition("=")
        if not equals:
            hint = "write KEY=VALUE, with no space around the =" + ", and quote a value that has spaces" * (place > 0)
            if pair.endswith((".yaml", ".yml")):
                hint = f"give a file as --config {shlex.quote(pair)}"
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
    values = versions.CONFIG.upgraded(yaml_text.read_mapping(path), path)
    del values["format"]
    try:
        benchmark = values.pop("benchmark", description.name)
        if benchmark not in (description.name, description.base or description.name):
            raise InputError(f"it is for {benchmark}, not for {description.name}")
        return check(values) if check else schema.checked(description.settings, nested(values))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except RecursionError:
        raise InputError(f"{path}: an alias refers to itself") from None


def _composed(path: Path) -> Mapping[Any, Any]:
    """A preset that builds on others."""
    from hydra import compose, initialize_config_dir
    from hydra.core.global_hydra import GlobalHydra
    from hydra.errors import HydraException
    from omegaconf import OmegaConf

    theirs = GlobalHydra.instance().hydra  # the caller may be a Hydra application, and there can be only one
    GlobalHydra.instance().clear()
    try:
        with initialize_config_dir(str(path.parent), version_base="1.3"):
            values = OmegaConf.to_container(compose(path.name))
    except (HydraException, yaml.YAMLError, OSError, ValueError, RecursionError) as error:
        reason = str(error).partition("\n")[0]
        raise InputError(f"its defaults cannot be composed ({reason}); they must name UTF-8 files beside it") from None
    finally:
        GlobalHydra.instance().hydra = theirs
    assert isinstance(values, dict)
    return values


def _read_preset(description: Description, name: str) -> dict[str, Any]:
    if name not in description.preset_names:
        raise InputError(f"{description.name} has no preset {name!r}; {suggest(name, description.preset_names)}")
    if description.presets is None or not (path := description.presets / f"{name}.yaml").exists():
        return {}
    values = yaml_text.read_mapping(path)
    try:
        # Starting Hydra takes longer than all else that a command does before it imports torch.
        values = schema.checked(description.settings, nested(_composed(path) if "defaults" in values else values))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    if not description.official:  # a changed model may have the presets of a closed entry
        values.get("submission", {}).pop("division", None)
    return values


def combine(description: Description, layers: Sequence[Mapping[str, Any]]) -> Settings:
    """Checked values, each layer over the one before, and all over the preset that they choose."""
    preset = next((layer["preset"] for layer in reversed(layers) if "preset" in layer), Settings.preset)
    values = _read_preset(description, preset)
    for layer in layers:
        values = schema.merged(description.settings, values, layer)
    settings = schema.built(description.settings, values)
    if settings.submission.division == "closed" and not description.official:
        raise InputError(
            f"{description.name} is not an MLPerf HPC benchmark, so it has no closed division; "
            "set submission.division=open"
        )
    return settings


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


def load(
    description: Description,
    file: Path | None = None,
    pairs: Sequence[str] = (),
    values: Sequence[Mapping[str, Any]] = (),
) -> Settings:
    """Apply the preset, (to resume) the run's own settings, the file, the command line, and a program's `values`."""
    layers = [read_file(description, file)] if file else []
    layers.append(read_pairs(description.settings, pairs))
    layers += [schema.checked(description.settings, nested(layer)) for layer in values]
    settings = combine(description, layers)
    return _resumed(description, settings.out, layers) if settings.resume else settings


def dump(benchmark: str, settings: Settings) -> str:
    """The text of `config.yaml`: all that repeats the run in another folder."""
    values = {key: value for key, value in schema.plain(settings).items() if key not in ("out", "resume")}
    document = versions.CONFIG.stamped({"benchmark": benchmark, **values})
    return yaml.safe_dump(document, sort_keys=False, allow_unicode=True)
