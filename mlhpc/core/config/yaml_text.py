"""Reading the YAML that people write. Scalars stay text, for a schema to interpret."""

import re
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

import yaml

from mlhpc.errors import InputError
from mlhpc.utils.files import hint_for_absent

MAX_BYTES = 1_000_000
MAX_VALUES = 50_000
_MAX_DEPTH = 50
_TOO_LARGE = f"is too large; the limit is 1 MB and {MAX_VALUES:,} values, with each alias written out"
_KEPT_TAGS = ("tag:yaml.org,2002:null", "tag:yaml.org,2002:merge")
_ADVICE = "write `key: value`, indent with spaces, and put a value that holds : # * \\ or brackets in 'single quotes'"
_NO_BREAK_SPACES = "it has no-break spaces, as text from a web page may; replace them with plain ones"


class _OverLimit(yaml.YAMLError):
    """The file exceeds a limit. The message completes "the file ..."."""


class _Loader(yaml.SafeLoader):
    """YAML 1.1 would read `12:30:00` as 45000, `0123` as 83 and `no` as false, and keep the last of two equal keys."""

    def __init__(self, stream: Any) -> None:
        super().__init__(stream)
        self._size = self._depth = 0
        self._sizes: dict[Any, int] = {}  # of each finished node

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Count an alias as all that it stands for, since a few lines of them can stand for billions of values."""
        is_alias, before = self.check_event(yaml.AliasEvent), self._size
        self._depth += 1
        if self._depth > _MAX_DEPTH:
            raise _OverLimit(f"is nested more than {_MAX_DEPTH} deep")
        node: Any = super().compose_node(parent, index)
        self._depth -= 1
        if not is_alias:
            self._size += max(len(node.value), MAX_BYTES // MAX_VALUES)
            self._sizes[node] = self._size - before
        elif node in self._sizes:
            self._size += self._sizes[node]
        else:
            raise _OverLimit("has an alias that refers to itself")
        if self._size > MAX_BYTES:
            raise _OverLimit(_TOO_LARGE)
        return node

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
for _tag in ("int", "float", "bool", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", _Loader.yaml_constructors["tag:yaml.org,2002:str"])


class _Dumper(yaml.SafeDumper):
    """Writes sections as blocks, and lists on one line."""

    def ignore_aliases(self, data: Any) -> bool:
        return True


_Dumper.add_representer(list, lambda dumper, items: dumper.represent_sequence("tag:yaml.org,2002:seq", items, True))


def dump(document: Mapping[str, Any], in_ascii: bool = False) -> str:
    """Return YAML text. In ASCII, with escapes, it is the same whatever a terminal's encoding."""
    return yaml.dump(document, Dumper=_Dumper, sort_keys=False, allow_unicode=not in_ascii, width=MAX_BYTES)


def parse_value(text: str, key: str, colons_are_text: bool = False) -> Any:
    """Parse a list or a table from the command line, where the space after a colon may be left out."""
    try:
        return yaml.load(text if colons_are_text else re.sub(r":(?=\S)", ": ", text), _Loader)
    except (yaml.YAMLError, TypeError, ValueError):
        advice = "write a list as [a,b] and a table as '{a:1,b:2}', with odd words in quotes"
        raise InputError(f"cannot read {key}={text}; {advice}") from None


def read_mapping(path: Path) -> Mapping[Any, Any]:
    """Read a file of keys and values, in UTF-8 or UTF-16, with or without a byte-order mark."""
    try:
        with path.open("rb") as stream:
            content = stream.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise _OverLimit(_TOO_LARGE)
        document = yaml.load(content, _Loader)
    except FileNotFoundError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; {hint_for_absent(path) or 'check the path'}") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except _OverLimit as error:
        raise InputError(f"{path} {error}") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        advice = _NO_BREAK_SPACES if "\N{NO-BREAK SPACE}".encode() in content else _ADVICE
        raise InputError(f"{path}{line}: not valid YAML: {error.problem}; {advice}") from None
    except (yaml.YAMLError, TypeError, ValueError):
        raise InputError(f"{path} is not YAML text in UTF-8; save it in that encoding") from None
    if document is None:
        return {}
    if not isinstance(document, Mapping):
        raise InputError(f"{path} must hold lines of the form `key: value`")
    return document
