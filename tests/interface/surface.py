"""The public interface as lists of lines, so that a record can be compared with it and a diff can be read.

A name is public when the code has it and the manual shows it, in a code span or a code block.
"""

import dataclasses
import functools
import inspect
import json
import re
from pathlib import Path

from markdown_it import MarkdownIt

import mlhpc
import mlhpc.submission
from mlhpc.cli import main
from mlhpc.core.config import registry, schema
from mlhpc.diagnose.feed.settings import Feed
from mlhpc.launch.config.settings import Launch, Site
from tests.support.commands import REPOSITORY

NAMES, FIELDS = (Path(__file__).with_name(name) for name in ("names.txt", "fields.json"))

_KEYED_BY_THE_RUN = ("settings", "variables", "versions")  # their keys differ from run to run, or by machine
WORD = re.compile(r"-*\w+(?:-\w+)*")


@functools.cache
def _words_of_the_manual():
    code = []
    for page in [REPOSITORY / "README.md", *REPOSITORY.glob("docs/**/*.md")]:
        for block in MarkdownIt().parse(page.read_text(encoding="utf-8")):
            code += [token.content for token in block.children or [block] if token.type in ("fence", "code_inline")]
    return set(WORD.findall("\n".join(code)))


def shown(name):
    """Say whether the manual shows every part of a name, such as `Result.figures` or `results[].folder`."""
    return set(WORD.findall(name)) <= _words_of_the_manual()


def _commands():
    for name in main.COMMANDS:
        for action in main.load(name)[1]._actions:
            for word in filter(shown, action.option_strings or [action.metavar or action.dest]):
                yield f"command {name} {word}"
                yield from (f"command {name} {word} {choice}" for choice in action.choices or () if shown(choice))


def _keys():
    sections = [("launch", Launch, "launch."), ("launch", Site, "site."), ("feed", Feed, "feed.")]
    for name in sorted(spec.parent.name for spec in REPOSITORY.glob("benchmarks/*/spec.py")):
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
        if parameter.name == "self" or not shown(parameter.name):
            continue
        where = f"{place}: " if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else ""
        yield f"python {name}({where}{parameter.name})"
        if parameter.default is not parameter.empty:
            yield f"python {name}({where}{parameter.name}) is optional"


def _python():
    for module in (mlhpc, mlhpc.submission):
        for short in filter(shown, module.__all__):
            name, thing = f"{module.__name__}.{short}", getattr(module, short)
            if inspect.isfunction(thing):
                yield from _parameters(name, thing)
                continue
            yield f"python {name}"
            for member in filter(shown, {*vars(thing), *inspect.get_annotations(thing)}):
                if not member.startswith("_"):
                    value = vars(thing).get(member)
                    whole = f"{name}.{member}"
                    yield from _parameters(whole, value) if inspect.isfunction(value) else [f"python {whole}"]


def names():
    """Return the commands, settings and Python names. The manual's page of settings is generated, so it has all."""
    return {*_commands(), *_keys(), *_python()}


def fields(document, path=""):
    """Return the path of each field in a JSON document, such as `results[].folder`."""
    if isinstance(document, list):
        return {found for item in document for found in fields(item, f"{path}[]")}
    if not isinstance(document, dict) or path.rpartition(".")[2] in _KEYED_BY_THE_RUN:
        return set()
    inner = {f"{path}.{key}".lstrip("."): value for key, value in document.items() if key.isidentifier()}
    return {*inner, *(found for name, value in inner.items() for found in fields(value, name))}


def lacks(document, path):
    """Say whether a field is missing. What lies under a null or in an empty list depends on the machine, so is not."""
    key, _, rest = path.partition(".")
    name = key.removesuffix("[]")
    if not isinstance(document, dict) or name not in document:
        return True
    items = (document[name] or []) if key.endswith("[]") else [document[name]]
    return bool(rest) and any(lacks(item, rest) for item in items if item is not None)


def answers(folder):
    """Return the kind and the JSON answer of each command that the manual's pages have run."""
    return [json.loads(file.read_text()) for file in folder.glob("answer-*.json")]
