"""The axes of a grid: settings that are given a list of what they take.

The schema decides, so `hparams.betas=[0.9,0.99]` is one value and `hparams.betas=[[0.9,0.99],[0.8,0.9]]` are two.
"""

import dataclasses
import itertools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_origin

from mlhpc.core.config import merging, overrides, schema, yaml_text
from mlhpc.core.config.layers import Layer
from mlhpc.errors import InputError

Axes = dict[str, list[Any]]  # by dotted key
SEED = "seed"
MAX_POINTS, MAX_RUNS = 1000, 20_000
# The launch itself uses these settings, so they must be the same for all points.
_SHARED = re.compile(r"(out|resume|device|rules|launch|site|timeout|submission|cache)(\.|$)")
_HYDRA_SWEEP = re.compile(r"\s*(range|choice)\(")


def _hydra_sweep(key: str, text: str) -> list[Any]:
    from hydra.core.override_parser.overrides_parser import OverridesParser
    from hydra.core.override_parser.types import QuotedString
    from hydra.errors import HydraException

    try:
        sweep = OverridesParser.create().parse_override(f"key={text}")
        values = list(itertools.islice(sweep.sweep_iterator(), MAX_RUNS + 1))
    except (HydraException, ArithmeticError, RecursionError, TypeError, ValueError):
        raise InputError(f"cannot read {key}={text}; write range(START,STOP,STEP) or choice(a,b)") from None

    def plain(place: merging.Place, leaf: Any) -> Any:
        if isinstance(leaf, float) and sweep.is_range_sweep():  # steps of 0.1 lead to 0.30000000000000004
            return float(f"{leaf:.15g}")
        return leaf.text if isinstance(leaf, QuotedString) else leaf

    return merging.mapped(values, plain)


def parse_value(kind: Any, key: str, text: str) -> Any:
    """Parse the text of a `KEY=VALUE` word, which in a sweep may give several values."""
    takes = schema.kind_of(kind, key)
    if _HYDRA_SWEEP.match(text) and (key == "launch.ranks" or not _SHARED.match(key)):
        return _hydra_sweep(key, text)
    if _SHARED.match(key):
        return overrides.parse_value(kind, key, text)
    is_compound = get_origin(takes) is not None or dataclasses.is_dataclass(takes)
    if is_compound and text.startswith(("[", "{")):  # Hydra's way to give several is [1,2],[3,4]
        values = yaml_text.parse_value(f"[{text}]", key)
        return values if len(values) > 1 else overrides.parse_value(kind, key, text)
    if text.startswith("["):
        return yaml_text.parse_value(text, key, colons_are_text=True)
    parts = re.split(r",(?![^{]*\})", text)  # a comma within ${...} separates nothing
    if is_compound or takes is Path or len(parts) == 1:
        return overrides.parse_value(kind, key, text)
    if takes is not str and re.search(r",0[0-9]", text):
        raise InputError(f"{key}={text} could be one number or several; write 0.01 with a point, or a list [a,b]")
    return [overrides.parse_value(kind, key, part.strip()) for part in parts if part.strip()]


def _is_axis(kind: Any, key: str, value: Any) -> bool:
    if not isinstance(value, list) or _SHARED.match(key):
        return False
    return get_origin(schema.kind_of(kind, key)) is not list or any(isinstance(item, list) for item in value)


def _without_axes(kind: Any, values: Mapping[Any, Any], axes: Axes, prefix: str = "") -> dict[Any, Any]:
    rest = {}
    for name, value in values.items():
        key = f"{prefix}{name}"
        if _is_axis(kind, key, value):
            if key in axes:
                raise InputError(f"{key} is given twice")
            if len(value) > (limit := MAX_RUNS if key == SEED else MAX_POINTS):
                raise InputError(f"{key} has more than {limit:,} values to try; shorten its list")
            axes[key] = value
        elif isinstance(value, Mapping) and value:
            if inner := _without_axes(kind, value, axes, f"{key}."):
                rest[name] = inner
        else:
            rest[name] = value
    return rest


def split(kind: Any, layer: Layer) -> tuple[Layer, Axes]:
    """Return a layer without its axes, and those with their values checked."""
    axes = Axes()
    with layer.naming_origin():
        rest = _without_axes(kind, layer.values, axes)
    for key, tried in axes.items():
        checked = (layer.with_values({key: value}).checked(kind) for value in tried)
        axes[key] = [merging.item_at(values, key.split(".")) for values in checked]
    return layer.with_values(rest), axes


def check(key: str, tried: list[Any]) -> None:
    if not tried:
        raise InputError(f"{key} has an empty list of values to try; give some, or leave it out")
    if key == SEED and None in tried:
        raise InputError("each seed in a list must be a whole number; launch.runs=N gives N random ones")
    seen = set()
    for text in map(overrides.shown, tried):
        if text in seen:
            raise InputError(f"{key} has {text} twice; take one out, and repeat a point with launch.runs")
        seen.add(text)


def is_given_by(layer: Mapping[str, Any], key: str) -> bool:
    """Tell whether these nested settings set the key."""
    name, _, rest = key.partition(".")
    if name not in layer:
        return False
    return not rest or (isinstance(layer[name], Mapping) and is_given_by(layer[name], rest))


def points(axes: Axes) -> list[dict[str, Any]]:
    """Return every combination, with the last axis running fastest. Seeds make runs, not points."""
    keys = [key for key in axes if key != SEED]
    return [dict(zip(keys, values, strict=True)) for values in itertools.product(*(axes[key] for key in keys))]
