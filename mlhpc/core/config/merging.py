"""Merging layers of settings, and resolving `${...}` in them, both with OmegaConf.

OmegaConf would take any text that holds `${` for an interpolation, and `???` for a missing value. So values travel in
boxes, and only an `Expression`, which `mark_expressions` makes from what a user has just written, is ever evaluated.
OmegaConf is imported late, since `mlhpc --help` and `mlhpc score` have no use for it.
"""

import dataclasses
import functools
import operator
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from mlhpc.core.config import schema
from mlhpc.core.config.schema import Expression
from mlhpc.errors import InputError

Values = dict[str, Any]
Place = tuple[Any, ...]  # the keys and list indices that lead to a value

_SHELL_TEXT = re.compile(r"site(\.|$)|cache\.command$")  # settings in which `${...}` is never ours
_NODE_VARIABLE = re.compile(r"\$\$\{?|(\\*)\$\{([A-Z_][A-Z0-9_]*)\}")  # or `$$`, which is a dollar there
_MERGED_TABLES = ("site.env",)
_RESOLVER = "oc.env"
_MAX_EXPRESSIONS, _MAX_LENGTH = 100, 4096
_FLAGS = {"allow_objects": True}


@dataclasses.dataclass(frozen=True)
class _Unset:
    """Stands for null, which as part of a text would read "None"."""

    key: str

    def __str__(self) -> str:
        raise InputError(f"{self.key} has no value before the run starts; set it")


class _Box:
    def __init__(self, value: Any) -> None:
        self.value = value

    def __deepcopy__(self, memo: Any) -> "_Box":
        return self

    def __str__(self) -> str:
        return str(self.value)


def mapped(value: Any, change: Callable[[Place, Any], Any], place: Place = ()) -> Any:
    """Return nested dictionaries and lists with `change(place, leaf)` in place of each leaf."""
    if isinstance(value, Mapping):
        return {name: mapped(item, change, (*place, name)) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [mapped(item, change, (*place, index)) for index, item in enumerate(value)]
    return change(place, value)


def dotted(place: Place) -> str:
    return ".".join(name for name in place if isinstance(name, str) and name)


def item_at(values: Any, place: Sequence[Any]) -> Any:
    return functools.reduce(operator.getitem, place, values)


def _unboxed(place: Place, leaf: Any) -> Any:
    value = leaf.value if isinstance(leaf, _Box) else leaf
    return None if isinstance(value, _Unset) else value


def merged(kind: Any, *layers: Mapping[str, Any]) -> Values:
    """Merge checked layers key by key. Lists, tables and a section that names its `type` are replaced whole."""
    layers = tuple(filter(None, layers))
    if len(layers) < 2:
        return dict(*layers)
    from omegaconf import OmegaConf

    sections = {key for key, own, _ in schema.walk(kind) if dataclasses.is_dataclass(own)}
    tree = OmegaConf.create({}, flags=_FLAGS)

    def boxed(key: str, value: Any) -> Any:
        if value is None or not (key in sections or (key in _MERGED_TABLES and value)):
            return _Box(value)
        if key in sections and "type" in value:
            OmegaConf.update(tree, key, None)
        return {name: boxed(f"{key}.{name}", item) for name, item in value.items()}

    for layer in layers:
        tree.merge_with({name: boxed(name, value) for name, value in layer.items()})
    return mapped(OmegaConf.to_container(tree), _unboxed)


def mark_expressions(values: Mapping[str, Any]) -> Values:
    """Return what a user wrote, with each text that holds `${` as an `Expression`."""

    def mark(place: Place, leaf: Any) -> Any:
        if isinstance(leaf, str) and "${" in leaf and not _SHELL_TEXT.match(dotted(place)):
            return Expression(leaf)
        return leaf

    return mapped(values, mark)


def escaped(key: str, value: Any) -> Any:
    """Return a setting's value as a user would have to write it, so that nothing in it is interpolated."""

    def escape(place: Place, leaf: Any) -> Any:
        if not isinstance(leaf, str | Path) or _SHELL_TEXT.match(dotted((key, *place))):
            return leaf
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", str(leaf))

    return mapped(value, escape)


def from_program(value: Any, key: str = "") -> Any:
    """Return a program's settings as if they were written in a file, without OmegaConf's containers.

    A `DictConfig` is resolved by its own application, since it may refer to any part of that one's settings.
    """
    from omegaconf import OmegaConf, errors

    if not OmegaConf.is_config(value):
        if isinstance(value, Mapping):
            return {name: from_program(item, f"{key}.{name}".lstrip(".")) for name, item in value.items()}
        is_sequence = isinstance(value, range) or int(getattr(value, "ndim", 0)) > 0  # as from NumPy
        return list(value) if is_sequence else value
    try:
        if OmegaConf.is_dict(value) and "format" in value:  # stored by a run
            return OmegaConf.to_container(value)
        plain = OmegaConf.to_container(value, resolve=True, throw_on_missing=True, enum_to_str=True)
    except errors.OmegaConfBaseException as error:
        raise InputError(f"cannot resolve {error.full_key}: {str(error).splitlines()[0]}") from None
    return escaped(key, plain)


def expressions_in(values: Mapping[str, Any]) -> dict[Place, Expression]:
    found: dict[Place, Expression] = {}
    mapped(values, lambda place, leaf: found.setdefault(place, leaf) if isinstance(leaf, Expression) else None)
    return found


def _resolvers_in(node: Any) -> Iterator[str]:
    """Yield the name of each resolver that a parsed text would call, at any depth."""
    if type(node).__name__ == "ResolverNameContext":
        yield node.getText()
    for child in getattr(node, "children", None) or ():
        yield from _resolvers_in(child)


def _is_fixed_path(kind: Any, key: str) -> bool:
    """Tell whether a setting is a path that no node expands, so that `${NAME}` would become a folder's name."""
    fields = (field for name, own, field in schema.walk(kind) if name == key and own is Path)
    return any(not field.metadata.get("limits", schema.Limits()).expanded_on_node for field in fields)


def _for_omegaconf(kind: Any, key: str, expression: Expression) -> str:
    """Escape the node's variables, and refuse every resolver but ours: a program may have registered any."""
    from omegaconf import grammar_parser

    def escape(match: re.Match[str]) -> str:
        if match[2] is None:
            return match[0].replace("${", r"\${")
        if len(match[1]) % 2:
            return match[0]
        if _is_fixed_path(kind, key):
            raise InputError(f"this path takes no variable of a node; write ${{{_RESOLVER}:{match[2]}}}")
        return f"\\{match[0]}"

    if len(expression) > _MAX_LENGTH:
        raise InputError(f"it has more than {_MAX_LENGTH:,} characters")
    text = _NODE_VARIABLE.sub(escape, expression)
    for name in _resolvers_in(grammar_parser.parse(text)):
        if name != _RESOLVER:
            raise InputError(f"there is no resolver {name!r}; write ${{KEY}} or ${{{_RESOLVER}:NAME}}")
    return text


def _evaluate(kind: Any, tree: Any, place: Place, expression: Expression) -> bool:
    """Put an expression's value in its place. Return False if it refers to one that is not resolved yet."""
    from omegaconf import MISSING, OmegaConf, errors

    key, parent = dotted(place), item_at(tree, place[:-1])
    outcome: Any = MISSING
    try:
        parent[place[-1]] = _for_omegaconf(kind, key, expression)
        value = parent[place[-1]]
        if OmegaConf.is_config(value):
            value = OmegaConf.to_container(value, throw_on_missing=True)
        value = mapped(value, _unboxed)
        if len(str(value)) > _MAX_LENGTH:
            raise InputError(f"its value has more than {_MAX_LENGTH:,} characters")
        outcome = _Box(_Unset(key) if value is None else value)
    except (errors.InterpolationToMissingValueError, errors.MissingMandatoryValue):
        return False
    except errors.InterpolationKeyError as error:
        for name in re.findall(r"\$\{\s*(\w[\w.]*)\s*\}", expression):
            if not (name.isupper() or name == "benchmark"):
                schema.kind_of(kind, name)  # raises, with the nearest match
        raise InputError(str(error).partition("\n")[0]) from None
    except (errors.GrammarParseError, RecursionError):
        raise InputError(r"its `${` starts no interpolation; write \${ for the text itself") from None
    except errors.OmegaConfBaseException as error:
        raise InputError(str(error).partition("\n")[0].rpartition("interpolation: ")[2].strip('"')) from None
    finally:
        parent[place[-1]] = outcome
    return True


def resolved(kind: Any, values: Mapping[str, Any], *beneath: Mapping[str, Any], varied: Collection[str] = ()) -> Values:
    """Return checked values with their expressions resolved.

    These may also refer to `beneath` and to the defaults, but not to the keys that a sweep has `varied`.
    """
    wanted = expressions_in(values)
    if not wanted:
        return dict(values)
    if missing := [dotted(place) for place, expression in wanted.items() if expression == schema.MANDATORY]:
        raise InputError(f"{missing[0]} is {schema.MANDATORY}, so it needs a value; give {missing[0]}=VALUE")
    from omegaconf import MISSING, OmegaConf

    def boxed(place: Place, leaf: Any) -> Any:
        if isinstance(leaf, Expression):
            return MISSING
        return _Box(_Unset(dotted(place)) if leaf is None else leaf)

    everything = merged(kind, schema.plain(kind()), *beneath, values)
    tree, pending = OmegaConf.create(mapped(everything, boxed), flags=_FLAGS), expressions_in(everything)
    for key in varied:
        OmegaConf.update(tree, key, MISSING, merge=False)
    if len(pending) > _MAX_EXPRESSIONS:
        raise InputError(f"{len(pending):,} settings hold `${{`, and the limit is {_MAX_EXPRESSIONS}")
    # One at a time, each from values that are known already: OmegaConf alone would take exponential time on a chain.
    while stuck := [place for place in wanted if place in pending]:
        before, faults = len(pending), []
        for place, expression in list(pending.items()):
            try:
                if _evaluate(kind, tree, place, expression):
                    del pending[place]
            except InputError as error:
                faults.append(f"cannot resolve {dotted(place)}={expression[:200]}: {error}")
        if len(pending) == before:
            cause = "a setting that differs between the points of this sweep, or to itself" if varied else "itself"
            raise InputError(faults[0] if faults else f"cannot resolve {dotted(stuck[0])}: it refers to {cause}")

    def value_at(place: Place, leaf: Any) -> Any:
        return _unboxed(place, item_at(tree, place)) if place in wanted else leaf

    return schema.checked(kind, mapped(values, value_at))
