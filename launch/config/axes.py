"""The axes of a grid: settings that are given a list of what they take.

The schema decides, so `hparams.betas=[0.9,0.99]` is one value and `hparams.betas=[[0.9,0.99],[0.8,0.9]]` are two.
"""

import itertools
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, get_origin

import yaml

from mlhpc.core.config import loader, schema, yaml_text
from mlhpc.errors import InputError

Axes = dict[str, list[Any]]  # by dotted key
SEED = "seed"
# What the launch itself goes by, and so all its points share.
_SHARED = re.compile(r"(out|resume|device|rules|launch|site|timeout|submission|cache)(\.|$)")


def _is_axis(kind: Any, key: str, value: Any) -> bool:
    if not isinstance(value, list) or _SHARED.match(key):
        return False
    return get_origin(schema.kind_of(kind, key)) is not list or any(isinstance(item, list) for item in value)


def _checked(kind: Any, key: str, items: list[Any]) -> list[Any]:
    values = []
    for item in items:
        value: Any = schema.checked(kind, loader.nested({key: item}))
        for _ in key.split("."):
            (value,) = value.values()
        values.append(json.loads(json.dumps(value, default=str)))
    if not values:
        raise InputError(f"{key} has an empty list of values to try; give some, or leave it out")
    if key == SEED and None in values:
        raise InputError("each seed in a list must be a whole number; launch.runs=N gives N random ones")
    if twice := [value for place, value in enumerate(values) if value in values[:place]]:
        raise InputError(f"{key} has {shown(twice[0])} twice; take one out, and repeat a point with launch.runs")
    return values


def from_file(kind: Any, values: Mapping[Any, Any], axes: Axes, prefix: str = "") -> dict[Any, Any]:
    """Move the axes among a file's values into `axes`, and return the rest."""
    rest = {}
    for name, value in values.items():
        key = f"{prefix}{name}"
        if _is_axis(kind, key, value):
            if key in axes:
                raise InputError(f"{key} is given twice")
            axes[key] = _checked(kind, key, value)
        elif isinstance(value, Mapping) and value:
            if inner := from_file(kind, value, axes, f"{key}."):
                rest[name] = inner
        else:
            rest[name] = value
    return rest


def _parsed(kind: Any, key: str, text: str) -> Any:
    takes = schema.kind_of(kind, key)
    if takes in (str, Path) and text.startswith("["):
        try:  # a colon is text here
            return [None if item == "null" else item for item in yaml.load(text, yaml.BaseLoader)]
        except (yaml.YAMLError, RecursionError):
            raise InputError(f"cannot read {key}={text}; write a list as [a,b], with odd words in quotes") from None
    if text.startswith("["):
        return yaml_text.parse_value(text, key)
    if takes in (str, int, float, bool) and "," in text:
        if takes is not str and re.search(r",0[0-9]", text):
            raise InputError(f"{key}={text} could be one number or several; write 0.01 with a point, or a list [a,b]")
        return yaml_text.parse_value(f"[{text}]", key)
    return text


def from_pairs(kind: Any, pairs: Sequence[str], axes: Axes) -> list[str]:
    """The same for `KEY=VALUE` words, where plain values may go without brackets. The later of two words counts."""
    rest = []
    for pair in pairs:
        key, equals, text = pair.partition("=")
        axes.pop(key, None)
        if equals and not _SHARED.match(key) and _is_axis(kind, key, value := _parsed(kind, key, text)):
            axes[key] = _checked(kind, key, value)
        else:
            rest.append(pair)
    return rest


def overridden(key: str, layer: Mapping[str, Any]) -> bool:
    """Whether a layer of plain settings gives the key one value."""
    name, _, rest = key.partition(".")
    value = next((value for own, value in layer.items() if str(own) == name), layer)
    return value is not layer and (not rest or (isinstance(value, Mapping) and overridden(rest, value)))


def points(axes: Axes) -> list[dict[str, Any]]:
    """Every combination, with the last axis running fastest. Seeds make runs, not points."""
    keys = [key for key in axes if key != SEED]
    return [dict(zip(keys, values, strict=True)) for values in itertools.product(*(axes[key] for key in keys))]


def shown(value: Any) -> str:
    """As it would be typed after `KEY=`."""
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def words(point: Mapping[str, Any]) -> list[str]:
    return [f"{key}={shown(value)}" for key, value in point.items()]
