"""What the authors of a research entry say of it: the fields, their checks, and a template."""

import dataclasses
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from mlhpc.core.config import schema
from mlhpc.core.config.schema import setting
from mlhpc.errors import InputError, suggest
from mlhpc.submission.system import is_blank, is_placeholder

KINDS = {"science": "Better science", "system": "Better system performance", "class": "Class report"}
_ALWAYS = ("title", "kind", "authors", "organisation", "licence", "write_up")
_WITH_RESULTS = ("dataset", "metric", "hardware")
_FORMS = {
    "email": (r"[^@\s]+@[^@\s]+\.[^@\s]+", "an e-mail address"),
    "code": (r"(?i)https?://[^\s/]+\S*", "an address that starts with https://"),
}


@dataclass
class Budget:
    power_watts: float | None = setting(None, "mean power while training", above=0)
    energy_joules: float | None = setting(None, "energy of a result", above=0)
    memory_gb: float | None = setting(None, "peak memory, of the host and of a device alike", above=0)


@dataclass
class Metadata:
    title: str = setting("", "one line; put it in quotes if it has a colon or a #")
    kind: str = setting(
        "", "science (ranked by the metric), system (ranked by time) or class (needs no runs)", choices=tuple(KINDS)
    )
    authors: list[str] = setting([], "as in [Ada Lovelace, Charles Babbage]")
    organisation: str = setting("", "your university, laboratory or company")
    licence: str = setting("", "of the write-up and the results, as in CC-BY-4.0")
    write_up: str = setting("", "a Markdown file, relative to this one, as in write-up.md")
    dataset: str | None = setting(None, "the name of the data that you trained on")
    metric: str | None = setting(None, "the name of the benchmark's quality metric; its value is read from the logs")
    hardware: str | None = setting(None, "what the runs ran on")
    selection: str | None = setting(None, "how the runs were chosen, as in: best of 5 seeds")
    code: str | None = setting(None, "the web address of your code, at the tag that ran")
    email: str | None = setting(None, "shown on the entry's page")
    budget: Budget = dataclasses.field(default_factory=Budget, metadata={"text": "the limits that you worked within"})


def _names(section: type) -> list[str]:
    return [field.name for field in dataclasses.fields(section)]


def _fault(name: str, value: Any) -> str | None:
    if name not in _names(Metadata):
        return f"unknown field {name!r}; {suggest(name, [key for key, _, _ in schema.walk(Metadata)])}"
    if name == "budget" and isinstance(value, Mapping):
        for key in value:
            if key not in _names(Budget):
                return f"unknown field 'budget.{key}'; {suggest(str(key), _names(Budget))}"
    if any(map(is_placeholder, value if isinstance(value, list) else [value])):
        return f"{name} is still a placeholder; give it a real value"
    if name in _FORMS and not re.fullmatch(_FORMS[name][0], str(value)):
        return f"{name} must be {_FORMS[name][1]}, not {value!r}"
    try:
        schema.checked(Metadata, {name: value})
    except InputError as error:
        return str(error)
    return None


def _missing(given: Mapping[str, Any], has_results: bool) -> Iterator[str]:
    for field in dataclasses.fields(Metadata):
        if field.name not in given and field.name in _ALWAYS + (_WITH_RESULTS if has_results else ()):
            yield f"{field.name} is missing: {field.metadata['text']}"


def checked(values: Mapping[Any, Any], has_results: bool, source: object) -> Metadata:
    """Check the metadata. A refusal lists every fault, so that one round of editing mends them."""
    given = {str(name): value for name, value in values.items() if not is_blank(value) and value != []}
    given = {name: value.strip() if isinstance(value, str) else value for name, value in given.items()}
    if isinstance(given.get("authors"), str):  # the schema would split it at its spaces
        given["authors"] = [given["authors"]]
    faults = [fault for name, value in given.items() if (fault := _fault(name, value))]
    faults += _missing(given, has_results)
    if faults:
        raise InputError("\n  ".join([f"{source}: fix this metadata", *faults]))
    return schema.built(Metadata, schema.checked(Metadata, given))


def template(known: Mapping[str, str]) -> str:
    """Return a metadata file to fill in, with the answers that are `known`."""
    headings = {_ALWAYS[0]: "Required", _WITH_RESULTS[0]: "Required with results", "selection": "Optional"}
    lines = []
    for key, _, field in schema.walk(Metadata):
        if key in headings:
            lines += ["", f"# {headings[key]}"]
        value = json.dumps(known[key], ensure_ascii=False) if key in known else ""
        line = f"{'  ' * key.count('.')}{field.name}: {value}"
        lines.append(f"{line:<24}  # {field.metadata['text']}")
    return "\n".join(["# mlhpc package [DIR...] --division research --metadata THIS_FILE --out DIR", *lines])
