"""The public interface as lists of lines, so that a record can be compared with it and a diff can be read."""

import dataclasses
import inspect
import json
from pathlib import Path

import mlhpc
import mlhpc.submission
from mlhpc.cli import main
from mlhpc.core.config import registry, schema
from mlhpc.diagnose.feed.settings import Feed
from mlhpc.launch.config.settings import Launch, Site

NAMES, FIELDS = (Path(__file__).with_name(name) for name in ("names.txt", "fields.json"))


def _commands():
    for name in main.COMMANDS:
        for action in main.load(name)[1]._actions:
            for word in action.option_strings or [action.metavar or action.dest]:
                yield f"command {name} {word}"
                yield from (f"command {name} {word} {choice}" for choice in action.choices or ())


def _keys():
    sections = [("launch", Launch, "launch."), ("launch", Site, "site."), ("feed", Feed, "feed.")]
    for name in ("cosmoflow", "deepcam", "oc20"):
        sections.append((name, registry.find(name).settings, ""))
        yield from (f"key {name} preset={preset}" for preset in registry.find(name).preset_names)
    for owner, section, prefix in sections:
        for key, kind, field in schema.walk(section, prefix):
            if not dataclasses.is_dataclass(kind):
                yield f"key {owner} {key}"
                yield from (f"key {owner} {key}={choice}" for choice in field.metadata["limits"].choices or ())


def _parameters(name, function):
    yield f"python {name}"
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        where = f"{place}: " if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else ""
        yield f"python {name}({where}{parameter.name})"
        if parameter.default is not parameter.empty:
            yield f"python {name}({where}{parameter.name}) is optional"


def _python():
    for module in (mlhpc, mlhpc.submission):
        for short in module.__all__:
            name, thing = f"{module.__name__}.{short}", getattr(module, short)
            if inspect.isfunction(thing):
                yield from _parameters(name, thing)
                continue
            yield f"python {name}"
            for member in {*vars(thing), *inspect.get_annotations(thing)}:
                if not member.startswith("_"):
                    value = vars(thing).get(member)
                    whole = f"{name}.{member}"
                    yield from _parameters(whole, value) if inspect.isfunction(value) else [f"python {whole}"]


def names():
    return {*_commands(), *_keys(), *_python()}


def fields(document, path=""):
    """Such as `results[].folder`."""
    if isinstance(document, list):
        return {found for item in document for found in fields(item, f"{path}[]")}
    if not isinstance(document, dict):
        return set()
    inner = {f"{path}.{key}".lstrip("."): value for key, value in document.items() if key.isidentifier()}
    return {*inner, *(found for name, value in inner.items() for found in fields(value, name))}


def lacks(document, path):
    """What lies under a null or in an empty list is not missed, since that depends on the machine."""
    key, _, rest = path.partition(".")
    name = key.removesuffix("[]")
    if not isinstance(document, dict) or name not in document:
        return True
    items = (document[name] or []) if key.endswith("[]") else [document[name]]
    return bool(rest) and any(lacks(item, rest) for item in items if item is not None)


def answers(folder):
    """The kind of command, and its JSON, for each that the manual's pages have run."""
    return [json.loads(file.read_text()) for file in folder.glob("answer-*.json")]
