"""Write settings.md from the schemas: `python docs/make_settings.py`."""

import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, get_args, get_origin

from mlhpc import rules
from mlhpc.core.config import loader, registry, schema
from mlhpc.core.config.settings import Settings
from mlhpc.diagnose.feed.settings import Feed
from mlhpc.launch.config.settings import Bench, Launch, Site

PAGE = Path(__file__).parent / "reference" / "settings.md"
_KINDS = {bool: "true or false", int: "whole number", float: "number", str: "text", Path: "path"}
_INTRODUCTION = """\
# Settings

Give a setting as `KEY=VALUE`, or in a `--config` file, where dots become sections.
[Training](../guides/training.md#settings) explains their order and the presets. An empty cell means unset, which
`null` restores.

`python docs/make_settings.py` writes this page from the schemas."""
_COMMANDS = (
    ("Launches", "For [`mlhpc launch`](launching.md) and `mlhpc assess`.", "launch.", Launch),
    ("Sites", "`site` names a shipped site or a file, in which these keys stand without `site.`.", "site.", Site),
    ("Bench", "For [`mlhpc bench`](../guides/bench.md), which also takes the two sections above.", "bench.", Bench),
    ("Storage feed", "For `mlhpc feed`.", "feed.", Feed),
)


def _shown(value: Any) -> str:
    if value in (None, [], {}):
        return ""
    if isinstance(value, Mapping):
        return f"`{{{', '.join(f'{name}: {item}' for name, item in value.items())}}}`"
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


def _takes(kind: Any, limits: schema.Limits) -> str:
    if limits.choices:
        return ", ".join(f"`{choice}`" for choice in limits.choices)
    container = {list: "list, each: ", dict: "table, each: "}.get(get_origin(kind), "")
    return ", ".join(filter(None, [container + _KINDS[get_args(kind)[-1] if container else kind], str(limits)]))


def _fields(section: type, prefix: str = "") -> dict[str, tuple[str, str]]:
    """By key, what it takes and what it means."""
    return {
        key: (_takes(kind, field.metadata["limits"]), field.metadata["text"].replace("|", r"\|").replace("<", "&lt;"))
        for key, kind, field in schema.walk(section, prefix)
        if not dataclasses.is_dataclass(kind)
    }


def _table(fields: Mapping[str, Sequence[str]], columns: Mapping[str, Mapping[str, Any]]) -> str:
    head = ["Key", *columns, "Takes", "Meaning"]
    rows = [[f"`{key}`", *(_shown(values.get(key)) for values in columns.values()), *fields[key]] for key in fields]
    return "\n".join(f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *rows])


def _blocks() -> Iterator[str]:
    common, usual = _fields(Settings), schema.flat(Settings())
    yield from (_INTRODUCTION, "## Every run", _table(common, {"Default": usual}))
    for name in sorted(set(registry.names()) & set(rules.OFFICIAL)):
        description = registry.find(name)
        presets = {
            f"`{preset}`": schema.flat(loader.combine(description, [{"preset": preset}]))
            for preset in ("mini", "reference")
        }
        own = {
            key: cells
            for key, cells in _fields(description.settings).items()
            if key not in common or (key != "preset" and any(values[key] != usual[key] for values in presets.values()))
        }
        yield from (
            f"## {name}",
            "Its own settings, and those above that these two presets change.",
            _table(own, presets),
        )
    for title, text, prefix, section in _COMMANDS:
        yield from (f"## {title}", text, _table(_fields(section, prefix), {"Default": schema.flat(section(), prefix)}))


def page() -> str:
    return "\n\n".join(_blocks()) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
