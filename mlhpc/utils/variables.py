"""Expanding `$NAME` and `${NAME}` in settings that differ from node to node. Nothing else is ever evaluated.

A name is in capitals, and `$$` is one dollar. Any other dollar, as in `$(date)` or `$name`, stays text.
"""

import os
import re
import socket
from collections.abc import Mapping
from pathlib import Path

from mlhpc.errors import InputError

_REFERENCE = re.compile(r"\$(?:\$|\{([A-Z_][A-Z0-9_]*)\}|([A-Z_][A-Z0-9_]*)\b)", re.ASCII)


def names(text: str) -> list[str]:
    """Return the variables that a text refers to."""
    return [braced or bare for braced, bare in _REFERENCE.findall(text) if braced or bare]


def escaped(text: str) -> str:
    """Return the text that expands to exactly this one."""
    return text.replace("$", "$$")


def anchored(text: str) -> Path:
    """Return a path, still unexpanded, that does not depend on the working folder. One may begin with a variable."""
    if (first := _REFERENCE.match(text)) and first[0] != "$$":
        return Path(text)
    if text.startswith("~"):
        home, slash, rest = text.partition("/")
        text = escaped(os.path.expanduser(home)) + slash + rest
    return Path(text) if os.path.isabs(text) else Path(escaped(os.getcwd()), text)


def _value(name: str, environment: Mapping[str, str]) -> str:
    """Return a variable's value. HOSTNAME is this node's name, as in bash, since launchers copy the first node's."""
    return socket.gethostname() if name == "HOSTNAME" else environment.get(name, "")


def expand(text: str, environment: Mapping[str, str]) -> str:
    """Expand a text, in which an unset variable is empty."""
    return _REFERENCE.sub(lambda match: "$" if match[0] == "$$" else _value(match[1] or match[2], environment), text)


def expand_path(text: str, key: str, environment: Mapping[str, str] = os.environ) -> str:
    """Expand the path in the setting `key`. A variable that is unset or empty would silently make it another path."""
    for name in names(text):
        if not _value(name, environment):
            raise InputError(
                f"{key} uses ${name}, which is not set on {socket.gethostname()}; set it, or write $$ for a dollar"
            )
    return expand(text, environment)


def expand_all(assignments: Mapping[str, str], environment: Mapping[str, str]) -> dict[str, str]:
    """Return the environment with these variables set. As in a shell, each value sees the ones before it."""
    result = dict(environment)
    for name, text in assignments.items():
        result[name] = expand(text, result)
    return result
