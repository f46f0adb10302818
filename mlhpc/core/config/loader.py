"""From preset, files and command line to one checked `Settings`, and back to `config.yaml`.

Every command reads its settings in the same three steps: `read_layers`, `resolve` and `combine`. A command with
settings of its own passes an `extended` schema.
"""

import contextlib
import dataclasses
import functools
import os
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from mlhpc.core.config import initial_checkpoint, layers, merging, overrides, schema, trained, yaml_text
from mlhpc.core.config.layers import Layer
from mlhpc.core.config.merging import Values
from mlhpc.core.config.registry import Description
from mlhpc.core.config.settings import Settings
from mlhpc.errors import InputError, suggest
from mlhpc.formats import reasons, versions
from mlhpc.formats.reasons import Deviation
from mlhpc.formats.run_folder import CONFIG_FILE, RunFolder

Files = Sequence[Path] | Path | None
REFERENCE_PRESET = "reference"
# What a resumed run must keep, or it would not be the same run.
_FIXED_ON_RESUME = (
    "preset",
    "seed",
    "global_batch_size",
    "hparams.",
    "optim.",
    "data.generate.",
    "data.stage_seed",
    "rules",
    "submission.",
)
_DECIDING = {"preset", "weights", "data.dir"}  # the keys that choose what lies beneath the given settings
# What the user's own files and words may leave to chance or to the ranks, and a run has settled since.
BATCH_KEYS = ("batch_size", "hparams.gradient_accumulation_frequency")  # these may change with the number of ranks
_SETTLED_BY_THE_RUN = ("seed", *BATCH_KEYS)


@functools.cache
def extended(description: Description, **sections: type) -> Any:
    """Return a benchmark's schema with further sections."""
    fields = [(name, kind, dataclasses.field(default_factory=kind)) for name, kind in sections.items()]
    return dataclasses.make_dataclass("ExtendedSettings", fields, bases=(description.settings,))


def _chooses_for(kind: Any, word: str, files: Sequence[Path]) -> Path | None:
    """Return the file whose config group a word such as `hparams=fast`, `+experiment=big` or `~optim` is about."""
    group, name, removes = overrides.key_of(word.removeprefix("~")), word.partition("=")[2], word.startswith("~")
    settings = [key for key, own, _ in schema.walk(kind) if not dataclasses.is_dataclass(own)]
    if group in (*settings, "site", "") or not (removes or re.match(r"[^${][^:]*$", name)):
        return None
    beside = [file for file in files if os.path.isdir(file.parent / group)]
    naming = [file for file in beside if group in str(yaml_text.read_mapping(file).get("defaults"))]
    for file in (*naming, *beside):  # several files may lie beside one group
        if removes or any(os.path.isfile(file.parent / group / f"{name}{end}") for end in (".yaml", ".yml")):
            return file
    for folder in (file.parent / group for file in beside):
        if options := sorted(path.stem for path in folder.glob("*.y*ml")):
            hint = "a sweep varies settings, not files" if re.search("[,(]", name) else suggest(name, options)
            raise InputError(f"{word} names no file in {folder}; {f'write ~{group}' if name == 'null' else hint}")
    return None


def read_layers(
    description: Description,
    kind: Any,
    files: Files,
    words: Sequence[str],
    value_of: overrides.ParseValue = overrides.parse_value,
) -> list[Layer]:
    """Return the files, each with its `defaults`, and then the `KEY=VALUE` words."""
    found, paths = [], [files] if isinstance(files, Path) else files or ()
    owners = {word: _chooses_for(kind, word, paths) for word in words}
    for file in paths:
        if os.path.isfile(file) and not os.path.getsize(file):  # as a failed `translate > FILE` leaves it
            raise InputError(f"{file} is empty; make it again, or leave it out for the default settings")
        found += layers.read_file(description, kind, file, [word for word in words if owners[word] == file])
    return [*found, Layer(overrides.parse(kind, [word for word in words if not owners[word]], value_of))]


def read_pairs(kind: Any, words: Sequence[str]) -> Values:
    """Return `KEY=VALUE` words as checked values, for a command that has no benchmark."""
    return merging.resolved(kind, Layer(overrides.parse(kind, words)).checked(kind))


def _data_folders(kind: Any, values: Mapping[str, Any]) -> dict[str, Any]:
    names = (name for name in values.get("data", {}) if name != "stage_dir")
    return {name: values["data"][name] for name in names if schema.kind_of(kind, f"data.{name}") is Path}


def _is_generated(key: str, folder: Path) -> bool:
    """Tell whether a data set's root, or a split that `data.KEY` names alone, is marked as generated."""
    with contextlib.suppress(InputError):
        manifest = versions.PACKED_MANIFEST.read(folder / versions.PACKED_MANIFEST.name)
        return reasons.find(reasons.read_all(manifest.get("deviations")), Deviation.GENERATED_DATA) is not None
    roots = [folder] if key == "dir" else [folder, folder.parent]  # real data may lie within a generated set's folder
    return any(os.path.exists(root / versions.GENERATED.name) for root in roots)


def _beneath(description: Description, kind: Any, given: Values) -> list[Values]:
    """Return the starting values for the user's settings: the preset's, and the model's from `weights`."""
    deciding: Values = {key: given[key] for key in ("preset", "weights") if key in given}
    named = {"benchmark": description.name}
    deciding = merging.resolved(kind, {**deciding, "data": _data_folders(kind, given)}, named, given)
    preset = deciding.get("preset")
    if preset is None:  # the recipe of `mini` suits only generated samples
        is_real = not all(_is_generated(key, folder) for key, folder in deciding["data"].items() if folder)
        preset = REFERENCE_PRESET if is_real and REFERENCE_PRESET in description.preset_names else Settings.preset
    found = [layers.read_preset(description, preset), {"preset": preset}]
    if deciding.get("weights"):
        found.append(trained.for_training(description, _checkpoint_of(deciding["weights"])))
    return found


def _checkpoint_of(weights: Path) -> Path:
    return RunFolder(weights).weights if os.path.isdir(weights) else weights


def merge(kind: Any, written: Sequence[Layer]) -> Values:
    """Check and merge layers. Naming a preset by its key replaces those that `defaults` lists have named before."""
    kept: list[Layer] = []
    for layer in written:
        if "preset" in layer.values and not layer.is_preset:
            kept = [earlier for earlier in kept if not earlier.is_preset]
        kept.append(layer)
    return merging.merged(kind, *(layer.checked(kind) for layer in kept))


def resolve(description: Description, kind: Any, given: Values, varied: Collection[str] = ()) -> Values:
    """Return merged values with every interpolation resolved. They are plain data from here on."""
    if not merging.expressions_in(given):
        return given
    if not _DECIDING.isdisjoint(varied):  # then any setting that is not given may vary
        varied = {*varied, *(schema.flat(kind()).keys() - schema.flattened(kind, given).keys())}
    beneath = _beneath(description, kind, given)
    return merging.resolved(kind, given, {"benchmark": description.name}, *beneath, varied=varied)


def combine(description: Description, checked: Sequence[Mapping[str, Any]]) -> Settings:
    """Build the settings from checked values, each over the one before, and all over their preset."""
    kind = description.settings
    given = merging.merged(kind, *checked)
    values = merging.merged(kind, *_beneath(description, kind, given), given)
    settings = schema.built(kind, merging.resolved(kind, values, {"benchmark": description.name}))
    settings.weights = settings.weights and _checkpoint_of(settings.weights)
    if settings.submission.division == "closed" and not description.official:
        raise InputError(
            f"{description.name} is not an MLPerf HPC benchmark, so it has no closed division; "
            "set submission.division=open"
        )
    if settings.rules not in description.rules.rule_sets:
        raise InputError(
            f"rule set {settings.rules} does not have {description.name}; "
            f"set rules={' or rules='.join(description.rules.rule_sets)}"
        )
    chose_division = "preset" in given or "division" in given.get("submission", {})
    if description.rules.checkpoint and settings.weights and settings.model_deviations() and not chose_division:
        settings.submission.division = "open"  # another model cannot start from the published checkpoint
    if "weights" not in given or settings.submission.division == "closed":  # `weights=null` asks for fresh ones
        settings.weights = settings.weights or initial_checkpoint.beside_data(description, settings)
    return settings


def read_stored(description: Description, folder: Path) -> Values:
    """Return the checked content of a run's `config.yaml`."""
    path = folder / CONFIG_FILE
    layer = layers.from_document(description, yaml_text.read_mapping(path), path)
    return dataclasses.replace(layer, is_stored=True).checked(description.settings)


def refuse_changes(out: Path, before: Mapping[str, Any], now: Mapping[str, Any], keys: Sequence[str]) -> None:
    for key in keys:
        if now[key] != before.get(key):
            raise InputError(
                f"the run in {out} has {key}={before.get(key)}, and cannot resume with {now[key]}; "
                "leave that setting out, or start a new run from its checkpoint with weights="
            )


def _resumed(description: Description, given: Values) -> Settings:
    out = given.get("out")
    if out is None:
        raise InputError("resume=true needs out=FOLDER, the run to continue")
    if not (out / CONFIG_FILE).is_file():
        raise InputError(f"{out} holds no run to resume; check out, or leave resume out to start one")
    saved = read_stored(description, out)
    before, now = (schema.flat(combine(description, checked)) for checked in ([saved], [saved, given]))
    settled = {key: before[key] for key in _SETTLED_BY_THE_RUN if now[key] is None}
    fixed = [key for key in now if key.startswith(_FIXED_ON_RESUME) and key not in BATCH_KEYS]
    refuse_changes(out, before, now | settled, fixed)
    return combine(description, [saved, given, schema.nested(settled)])


def _read_given(description: Description, files: Files, words: Sequence[str], values: Sequence[Mapping]) -> Values:
    kind = description.settings
    written = read_layers(description, kind, files, words)
    written += [layers.from_document(description, document) for document in values]
    return resolve(description, kind, merge(kind, written))


def load(
    description: Description, files: Files = None, words: Sequence[str] = (), values: Sequence[Mapping] = ()
) -> Settings:
    """Apply, in order: the preset, a resumed run's settings, the files, the command line, and a program's `values`."""
    given = _read_given(description, files, words, values)
    return _resumed(description, given) if given.get("resume") else combine(description, [given])


def load_for_evaluation(
    description: Description, files: Files = None, words: Sequence[str] = (), values: Sequence[Mapping] = ()
) -> Settings:
    """Load settings over those of the run that made `weights`. Where no data is named, that run's data is taken."""
    given = _read_given(description, files, words, values)
    if given.get("weights") is None:
        raise InputError("evaluate needs weights=RUN or weights=FILE, a checkpoint of ours or of the reference")
    names_data = _data_folders(description.settings, given) or "generate" in given.get("data", {})
    inherited = trained.for_evaluation(description, _checkpoint_of(given["weights"]), with_data=not names_data)
    return combine(description, [inherited, given])


def load_for_prediction(
    description: Description,
    weights: Path,
    files: Files = None,
    words: Sequence[str] = (),
    values: Sequence[Mapping] = (),
) -> Settings:
    """Load settings over the hyperparameters of the run that made `weights`, whose data need not be at hand."""
    given, path = _read_given(description, files, words, values), _checkpoint_of(weights)
    inherited = trained.for_evaluation(description, path, with_data=False)
    if not inherited and REFERENCE_PRESET in description.preset_names:
        inherited = {"preset": REFERENCE_PRESET}
    return combine(description, [inherited, given, {"weights": path.absolute()}])


def document(benchmark: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the content of a file that stores settings. Its `format` keeps it from being interpolated."""
    return versions.CONFIG.stamped({"benchmark": benchmark, **values})


def dump(benchmark: str, settings: Settings) -> str:
    """Return the text of `config.yaml`: all that repeats the run in another folder."""
    values = {key: value for key, value in schema.plain(settings).items() if key not in ("out", "resume")}
    return yaml_text.dump(document(benchmark, values))
