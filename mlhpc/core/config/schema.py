"""Filling settings dataclasses from what a user wrote, with errors that name the key.

The schema, not the look of a value, decides its type: `1e-3` is a number where one is wanted, and `0123` stays text.
"""

import dataclasses
import functools
import math
import os
import re
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

from mlhpc.errors import InputError, nearest
from mlhpc.utils import variables

T = TypeVar("T")
_MAX_DEPTH, _MAX_ITEMS = 20, 50_000
RATE_NAME = re.compile(r"((base|start|initial)_)?(lr|learning_?rate)(_initial)?")
_SEVERAL = re.compile(r"(range|choice)\(|[-+.\deE]+,[-+.\d]")
_TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


class Expression(str):
    """Text with `${...}` that is still to be resolved, and only then checked, or `MANDATORY`."""


MANDATORY = "???"  # as in OmegaConf, a later file or word must give the value


@dataclasses.dataclass(frozen=True)
class Limits:
    """What a setting, or each element of it, may be."""

    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    below: float | None = None
    choices: Sequence[str] = ()
    expanded_on_node: bool = False  # a path that keeps its `$NAME`s

    def admit(self, number: float) -> bool:
        return (
            (self.at_least is None or number >= self.at_least)
            and (self.above is None or number > self.above)
            and (self.at_most is None or number <= self.at_most)
            and (self.below is None or number < self.below)
        )

    def __str__(self) -> str:
        bounds = {"at least": self.at_least, "above": self.above, "at most": self.at_most, "below": self.below}
        return " and ".join(f"{words} {bound}" for words, bound in bounds.items() if bound is not None)


def setting(default: Any, text: str, *, shapes_model: bool | None = None, **limits: Any) -> Any:
    """Make a dataclass field with its documentation and its `Limits`.

    A setting that `shapes_model` or its inputs comes from the checkpoint under `weights=`. A plug-in's own
    hyperparameters are taken to do so, unless they say otherwise.
    """
    metadata = {"text": text, "limits": Limits(**limits), "shapes_model": shapes_model}
    if isinstance(default, list | dict):
        return dataclasses.field(default_factory=default.copy, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


_hints: Callable[[Any], dict[str, Any]] = functools.lru_cache(maxsize=256)(get_type_hints)


def _unwrap(kind: Any) -> tuple[Any, bool]:
    """Return a type without its `| None`, and whether it had one."""
    if get_origin(kind) is types.UnionType:
        return next(arg for arg in get_args(kind) if arg is not type(None)), True
    return kind, False


def walk(schema: Any, prefix: str = "") -> Iterator[tuple[str, Any, "dataclasses.Field[Any]"]]:
    """Yield every dotted key of a schema, sections included, with its type and its field."""
    hints = _hints(schema)
    for field in dataclasses.fields(schema):
        kind, _ = _unwrap(hints[field.name])
        yield prefix + field.name, kind, field
        if dataclasses.is_dataclass(kind):
            yield from walk(kind, f"{prefix}{field.name}.")


def _meant(key: str, names: Iterable[str]) -> list[str]:
    """Return the keys whose last part is that of `key`, or nearly, or else the nearest key as a whole."""
    last = {name: name.rpartition(".")[2] for name in names}
    word = key.rpartition(".")[2].lower().replace("-", "_")
    if word not in last.values():
        if RATE_NAME.fullmatch(word):  # each benchmark spells the learning rate its own way
            return [name for name in last if RATE_NAME.fullmatch(last[name])]
        word = nearest(word, last.values(), cutoff=0.85) or word
    return [name for name in last if last[name] == word] or list(filter(None, [nearest(key, last)]))


def kind_of(schema: Any, key: str) -> Any:
    """Return the type of a dotted key. An unknown key is refused with its nearest match."""
    kinds = {name: kind for name, kind, _ in walk(schema)}
    if key in kinds:
        return kinds[key]
    for name, kind in kinds.items():
        if get_origin(kind) is dict and key.startswith(f"{name}."):
            return get_args(kind)[1]
    hint = "`mlhpc list BENCH` shows the settings of a run, and `mlhpc launch tts --help` those of a launch"
    if re.match(r"hydra($|[./])", key):
        hint = "Hydra's own settings do not apply here; `out` names the folder, and `site` the launcher"
    elif meant := _meant(key, kinds):
        hint = f"did you mean {' or '.join(meant)}?"
    raise InputError(f"unknown setting {key!r}; {hint}")


def _number(kind: type, value: Any, key: str, limits: Limits) -> int | float:
    wanted = "a whole number" if kind is int else "a number"
    try:
        if isinstance(value, bool):
            raise ValueError
        number = int(value) if kind is int and re.fullmatch(r"[+-]?\d+", str(value)) else float(value)
        if not math.isfinite(number) or (kind is int and number != int(number)):
            raise ValueError
    except (TypeError, ValueError, OverflowError):
        hint = "; `mlhpc train -m` tries several values" if _SEVERAL.match(str(value)) else ""
        raise InputError(f"{key} must be {wanted}, not {value!r}{hint}") from None
    if not limits.admit(number):
        raise InputError(f"{key} must be {limits}, not {value}")
    return kind(number)


def _text(value: Any, key: str, limits: Limits) -> str:
    text = str(value)
    if not text.strip() or "\0" in text:
        raise InputError(f"{key} is empty or unreadable; give it a value, or leave it out")
    if not limits.choices:
        return text
    for choice in limits.choices:
        if choice.lower() == text.lower():
            return choice
    raise InputError(f"{key} cannot be {text!r}; choose from {', '.join(limits.choices)}")


def _convert(hint: Any, value: Any, key: str, limits: Limits, root: Any) -> Any:
    kind, optional = _unwrap(hint)
    origin = get_origin(kind)
    if isinstance(value, Expression) and not dataclasses.is_dataclass(kind):
        return value
    if isinstance(value, str) and value == MANDATORY and not dataclasses.is_dataclass(kind):
        return value if kind is str and not limits.choices else Expression(value)  # free text stays text
    if optional and kind not in (str, Path) and isinstance(value, str) and value.lower() in ("auto", "none"):
        return None
    if value is None:
        if optional:
            return None
        if origin not in (list, dict) and not dataclasses.is_dataclass(kind):
            raise InputError(f"{key} needs a value")
        value = [] if origin is list else {}
    if dataclasses.is_dataclass(kind) or origin is dict:
        if not isinstance(value, Mapping):
            raise InputError(f"{key} takes keys with values, as in {key}={{name: value}}, not {value!r}")
        if origin is not dict:
            return _section(kind, value, f"{key}.", root)
        names, values = get_args(kind)
        return {
            _convert(names, name, f"each key of {key}", Limits(), root): _convert(
                values, item, f"{key}.{name}", limits, root
            )
            for name, item in value.items()
        }
    if origin is list:
        if not isinstance(value, list | tuple):  # "1 2" as the reference writes it, "1,2", or a single number
            value = [word for word in re.split(r"[\s,]+", str(value)) if word]
        if len(value) > _MAX_ITEMS:
            raise InputError(f"{key} has {len(value):,} values, and the limit is {_MAX_ITEMS:,}")
        return [_convert(get_args(kind)[0], item, f"each of {key}", limits, root) for item in value]
    if isinstance(value, Mapping | list):
        raise InputError(f"{key} takes a single value, not {value!r}")
    if kind is bool:
        if str(value).lower() not in _TRUTH:
            raise InputError(f"{key} must be true or false, not {value!r}")
        return _TRUTH[str(value).lower()]
    if kind in (int, float):
        return _number(kind, value, key, limits)
    text = _text(value, key, limits)
    if kind is not Path:
        return text
    return variables.anchored(text) if limits.expanded_on_node else Path(os.path.expanduser(text)).absolute()


def _section(schema: Any, values: Mapping[str, Any], prefix: str, root: Any) -> dict[str, Any]:
    hints, fields = _hints(schema), {field.name: field for field in dataclasses.fields(schema)}
    checked = {}
    for name, value in values.items():
        key = f"{prefix}{name}"
        if name not in fields:
            kind_of(root, key)
        checked[name] = _convert(hints[name], value, key, fields[name].metadata.get("limits", Limits()), root)
    return checked


def checked(schema: Any, values: Mapping[str, Any]) -> dict[str, Any]:
    """Convert some of a schema's values, given as nested dictionaries, to their types, and check their limits."""
    return _section(schema, values, "", schema)


def nested(values: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Turn dotted keys into sections."""
    if prefix.count(".") > _MAX_DEPTH:
        raise InputError(f"{prefix[:60]}... is nested too deeply to be a setting")
    result: dict[Any, Any] = {}
    for dotted, value in values.items():
        name, _, rest = dotted.partition(".") if isinstance(dotted, str) else (dotted, "", "")  # a table's number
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


def flattened(schema: Any, values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Turn the sections of checked values into dotted keys."""
    result: dict[str, Any] = {}
    for name, value in values.items():
        key = f"{prefix}{name}"
        if value is not None and dataclasses.is_dataclass(kind_of(schema, key)):
            result |= flattened(schema, value, f"{key}.")
        else:
            result[key] = value
    return result


def built(schema: type[T], values: Mapping[str, Any]) -> T:
    """Build an instance from `checked` values. Each section's `__post_init__` tests its keys against each other."""
    hints, arguments = _hints(schema), {}
    for name, value in values.items():
        kind, _ = _unwrap(hints[name])
        is_section = isinstance(kind, type) and dataclasses.is_dataclass(kind) and value is not None
        arguments[name] = built(kind, value) if is_section else value
    return schema(**arguments)


def changed_model(section: Any) -> list[tuple[str, Any]]:
    """Return the settings that shape the model and differ from their defaults, each with its default."""
    return changed(
        section, *(field.name for field in dataclasses.fields(section) if field.metadata.get("shapes_model"))
    )


def changed(section: Any, *names: str) -> list[tuple[str, Any]]:
    """Return those of the named settings that differ from their defaults, each with its default."""
    usual = type(section)()
    return [(name, getattr(usual, name)) for name in names if getattr(section, name) != getattr(usual, name)]


def plain(value: Any) -> Any:
    """Return settings as dictionaries, lists, text and numbers."""
    if dataclasses.is_dataclass(value):
        return {field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {plain(name): plain(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(plain, value))
    return str(value) if isinstance(value, Path) else value


def flat(settings: Any, prefix: str = "") -> dict[str, Any]:
    """Return settings by dotted key."""
    values = {}
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name)
        if dataclasses.is_dataclass(value):
            values.update(flat(value, f"{prefix}{field.name}."))
        else:
            values[prefix + field.name] = plain(value)
    return values
