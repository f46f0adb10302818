"""Reading files and presets as layers of settings."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlhpc.core.config import merging, registry, schema, yaml_text
from mlhpc.core.config.merging import Values
from mlhpc.core.config.registry import Description
from mlhpc.errors import InputError, suggest
from mlhpc.formats import versions


@dataclass(frozen=True)
class Layer:
    """Settings as they were written: unchecked, with dotted or nested keys."""

    values: Mapping[Any, Any]
    origin: Path | None = None
    is_stored: bool = False  # written by mlhpc, which states a `format`. Such text is never interpolated
    is_preset: bool = False  # named in a `defaults` list

    @contextlib.contextmanager
    def naming_origin(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            if self.origin is None:
                raise
            raise InputError(f"{self.origin}: {error}") from None

    def with_values(self, values: Mapping[Any, Any]) -> "Layer":
        return dataclasses.replace(self, values=values)

    def checked(self, kind: Any) -> Values:
        with self.naming_origin():
            values = schema.nested(self.values)
            return schema.checked(kind, values if self.is_stored else merging.mark_expressions(values))


def from_document(description: Description, document: Mapping[Any, Any], origin: Path | None = None) -> Layer:
    """Make a layer of a file's content, which may state its format and its benchmark."""
    values, is_stored = dict(document), "format" in document
    if is_stored:
        values = versions.CONFIG.upgraded(values, origin or Path("settings"))
        del values["format"]
    benchmark, layer = values.pop("benchmark", description.name), Layer(values, origin, is_stored)
    if benchmark not in (description.name, description.base or description.name):
        with layer.naming_origin():
            raise InputError(f"it is for {benchmark}, not for {description.name}")
    return layer


def _read(
    description: Description, kind: Any, path: Path, presets_of: Description | None, choices: Sequence[str] = ()
) -> list[Layer]:
    content = yaml_text.read_mapping(path)
    if "defaults" not in content and not choices:  # importing Hydra would take longer than all the rest
        return [from_document(description, content, path)]
    from mlhpc.core.config import defaults_list

    presets = presets_of.preset_names if presets_of else []
    sections = {entry.name for entry in dataclasses.fields(kind)}
    layers = []
    for source, package, own in defaults_list.expand(
        path, content, description.base or description.name, presets, choices
    ):
        if isinstance(source, str):
            assert presets_of is not None
            layers.append(Layer({**read_preset(presets_of, source), "preset": source}, is_stored=True, is_preset=True))
            continue
        layer = from_document(description, {key: value for key, value in own.items() if key != "defaults"}, source)
        # A folder that is not named like a section, such as experiment/, holds whole files.
        layers.append(layer.with_values({package: layer.values}) if package.partition(".")[0] in sections else layer)
    return layers


def read_file(description: Description, kind: Any, path: Path, choices: Sequence[str] = ()) -> list[Layer]:
    """Return a user's file, and all that its `defaults` list names, in the order of merging."""
    first, *rest = _read(description, kind, path, description, choices)
    if first.is_preset and not any(layer.is_preset for layer in rest):
        # Like `preset: NAME`, it then also lies beneath a site, a checkpoint's model and a launch's own defaults.
        first = Layer({"preset": first.values["preset"]}, path)
    return [first, *rest]


@functools.lru_cache(maxsize=64)
def _preset(description: Description, path: Path, changed_ns: int) -> Values:
    base = registry.find(description.base) if description.base else None
    layers = _read(description, description.settings, path, base)
    values = merging.merged(description.settings, *(layer.checked(description.settings) for layer in layers))
    values.pop("preset", None)
    if not description.official:  # a changed model may have the presets of a closed entry
        values.get("submission", {}).pop("division", None)
    return values


def read_preset(description: Description, name: str) -> Values:
    """Return a preset's checked values. Those of a changed benchmark may build on the presets of its base."""
    if name not in description.preset_names:
        raise InputError(f"{description.name} has no preset {name!r}; {suggest(name, description.preset_names)}")
    if description.presets is None or not (path := description.presets / f"{name}.yaml").exists():
        return {}
    return _preset(description, path, path.stat().st_mtime_ns)  # a grid asks at each of its points
