"""`KEY=VALUE` words. The schema, and not Hydra's grammar, reads a value: that would refuse many ordinary paths."""

import dataclasses
import json
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, get_args, get_origin

from mlhpc.core.config import merging, schema, yaml_text
from mlhpc.errors import InputError

ParseValue = Callable[[Any, str, str], Any]
_QUOTED = re.compile(r"""(["'])((?:(?!\1).)+)\1""")


def key_of(word: str) -> str:
    """Return a word's key. Hydra's `+` and `++` change nothing, since every key is known to the schema."""
    return word.partition("=")[0].removeprefix("+").removeprefix("+")


def parse_value(kind: Any, key: str, text: str) -> Any:
    """Return the text itself, or the list or table that it spells if the setting takes one."""
    takes = schema.kind_of(kind, key)
    is_list, is_table = get_origin(takes) is list, get_origin(takes) is dict or dataclasses.is_dataclass(takes)
    if text == "null" or (not text and (is_list or is_table)):
        return None
    if is_list and text.startswith("["):
        return yaml_text.parse_value(text, key, colons_are_text=get_args(takes)[0] in (str, Path))
    if is_table and key != "site" and not text.startswith("${"):  # a site is given by its name or its file
        return yaml_text.parse_value(text, key)
    if takes is Path and (quoted := _QUOTED.fullmatch(text)):  # as Hydra wants it if it has a comma or an =
        return quoted[2]
    return text


def parse(kind: Any, words: Sequence[str], value_of: ParseValue = parse_value) -> dict[str, Any]:
    """Return unchecked values by dotted key. Of two words for one key, the later counts."""
    values: dict[str, Any] = {}
    for word in words:
        if re.match(r"~[\w.]+(=|$)", word):
            raise InputError(f"{word} cannot remove a setting; to unset a value, write KEY=null")
        if "=" not in word:
            hint = "write KEY=VALUE, with no space around the ="
            if word.endswith((".yaml", ".yml")):
                hint = f"give a file as --config {shlex.quote(word)}"
            elif values:
                hint += ", and quote a value that has spaces"
            raise InputError(f"{word!r} is not a setting; {hint}")
        values[key_of(word)] = value_of(kind, key_of(word), word.partition("=")[2])
    return values


def shown(value: Any) -> str:
    """Return a plain value as people read it after `KEY=`."""
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def words(values: Mapping[str, Any]) -> list[str]:
    """Return the words that give exactly these values, for a command that we start or print."""
    return [f"{key}={shown(merging.escaped(key, value))}" for key, value in values.items()]
