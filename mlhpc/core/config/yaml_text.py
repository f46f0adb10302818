"""Reading the YAML that people write. Scalars stay text, for a schema to interpret."""

import re
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

import yaml

from mlhpc.errors import InputError
from mlhpc.utils.files import hint_for_absent

_KEPT_TAGS = ("tag:yaml.org,2002:null", "tag:yaml.org,2002:merge")
_QUOTE = "put the value in 'single quotes'"
_REMEDIES = {  # by a part of PyYAML's complaint
    "escape": f"{_QUOTE}, which keep a backslash as it is",
    "\\t": "indent with spaces, not tabs",
    "mapping values are not allowed": f"if it holds a colon, {_QUOTE}; or else mend the indentation",
    "cannot start any token": _QUOTE,
    "undefined alias": _QUOTE,
    "expected <block end>": f"if it starts with a quote or a bracket, {_QUOTE}; or else mend the indentation",
    "could not find expected ':'": "write each line as `key: value`, with a space after the colon",
}


class _Loader(yaml.SafeLoader):
    """YAML 1.1 would read `12:30:00` as 45000, `0123` as 83 and `no` as false, and keep the last of two equal keys."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


_Loader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if tag in _KEPT_TAGS]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}


def parse_value(text: str, key: str) -> Any:
    """A list or a table given on the command line. The space after a colon, awkward in a shell, may be left out."""
    try:
        return yaml.load(re.sub(r":(?=\S)", ": ", text), _Loader)
    except (yaml.YAMLError, RecursionError):
        raise InputError(f"cannot read {key}={text}; write a list as [1,2] and a table as '{{a:1,b:2}}'") from None


def read_mapping(path: Path) -> Mapping[Any, Any]:
    """A file of keys and values, in UTF-8 or UTF-16, with or without a byte-order mark."""
    try:
        document = yaml.load(path.read_bytes(), _Loader)
    except OSError as error:
        hint = hint_for_absent(path) if isinstance(error, FileNotFoundError) else ""
        raise InputError(f"cannot read {path}: {error.strerror}{hint and f'; {hint}'}") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = next((f"; {text}" for sign, text in _REMEDIES.items() if sign in str(error.problem)), "")
        raise InputError(f"{path}{line}: not valid YAML: {error.problem}{hint}") from None
    except (yaml.YAMLError, RecursionError, ValueError):
        raise InputError(f"{path} is not YAML text in UTF-8; save it in that encoding") from None
    if document is None:
        return {}
    if not isinstance(document, Mapping):
        raise InputError(f"{path} must hold lines of the form `key: value`")
    return document
