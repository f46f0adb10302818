"""Reading a command line as the reference's argparse does, and its YAML files. Nothing in either is ever run."""

import argparse
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from mlhpc.core.translate.tables import LAUNCHING, Given, Overrides, Rule, Translation
from mlhpc.errors import InputError, nearest, suggest

YAML_SUFFIXES = (".yaml", ".yml")
_DASHES = "\u2010\u2011\u2013\u2014\u2212"
# A table names a flag as a usage line would: "--amp", "--seed N", "--betas A B", "--channels N...", "--verbose|-v".
Flags = Mapping[str, Rule]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"the reference would not take this command line: {message}")


def _spellings(usage: str) -> list[str]:
    return usage.split()[0].split("|")


def by_name(flags: Flags) -> dict[str, Rule]:
    return {_spellings(usage)[0]: rule for usage, rule in flags.items()}


def _unquoted(words: Sequence[str]) -> list[str]:
    """Split a command that arrives as one word: quoted as a whole, or behind `bash -c`."""
    *before, last = words or [""]
    whole = not before and re.match(r"\s*(-[\w-]+|\S+\.ya?ml)\s", last)
    if not (whole or (re.search(r"\S\.py(\s|$)", last) and " " in last and before[-1:] in ([], ["-c"], ["-lc"]))):
        return list(words)
    try:
        return [*before, *shlex.split(re.sub(r"\\\r?\n", " ", last))]
    except ValueError as error:
        raise InputError(f"cannot split {last!r} into words: {str(error).lower()}") from None


def _without_launcher(translation: Translation, words: list[str], flags: Flags) -> list[str]:
    """Drop everything before the reference's script: variables, the launcher and the interpreter."""
    if not words or words[0].startswith("-") or words[0].endswith(YAML_SUFFIXES) or _is_yaml_file(words[0]):
        return words
    with_value = {name for usage in flags if " " in usage for name in _spellings(usage)}
    scripts = [
        place
        for place, (before, word) in enumerate(zip(["", *words], words, strict=False))
        if word.endswith(".py") and not word.startswith("-") and before not in with_value
    ]
    if not scripts:
        raise InputError(
            f"the command begins with {words[0]!r}, and names no .py script; give the line that starts the "
            "reference's script (look inside a batch script for it), or only that script's arguments"
        )
    launcher = words[: scripts[-1]]
    if any(not re.fullmatch(r"(.*/)?python[\d.]*|-u", word) for word in launcher):
        translation.no_effect[shlex.join(launcher)] = (
            f"{LAUNCHING.reason}; start `mlhpc train` on as many, since the batch size is per rank"
        )
    return words[scripts[-1] + 1 :]


def _is_yaml_file(word: str) -> bool:
    """Tell whether a word names a file that is not a program."""
    try:
        return not word.endswith((".py", ".sh")) and Path(word).is_file() and not Path(word).stat().st_mode & 0o111
    except OSError:
        return False


def read_flags(translation: Translation, words: Sequence[str], flags: Flags) -> list[str]:
    """Put the flags into `translation.given`, and return the words that belong to none."""
    parser = _Parser(add_help=False, argument_default=argparse.SUPPRESS)
    parser.add_argument("--help", "-h", dest="--help", action="store_true")
    for usage in flags:
        names, values = _spellings(usage), usage.split()[1:]
        if values:
            count = len(values) if len(values) > 1 else None
            parser.add_argument(*names, dest=names[0], nargs="+" if usage.endswith("...") else count)
        else:
            parser.add_argument(*names, dest=names[0], action="store_true")
    # A script saved on Windows leaves a carriage return on the last word of each line.
    words = [word.removesuffix("\r") for word in _unquoted(words) if word != "\r"]
    found, rest = parser.parse_known_args(_without_launcher(translation, words, flags))
    if "--help" in found:
        raise InputError(f"--help starts no run; the reference's flags are {' '.join(by_name(flags))}")
    rules = by_name(flags)
    for name, value in vars(found).items():
        rule = rules[name]
        translation.given[rule.key if isinstance(rule, Overrides) else name] = Given(value, name)
    return rest


def refuse_words(translation: Translation, words: Sequence[str], flags: Flags) -> None:
    """Refuse words that the reference has no place for. Those behind an unknown flag are taken for its values."""
    for place, word in enumerate(words):
        if re.match(r"--?[A-Za-z]", word):
            name = word.partition("=")[0]
            translation.refuse(name, f"the reference has no such flag; {suggest(name, by_name(flags))}")
        elif re.match(f"-?[{_DASHES}]", word):
            translation.refuse(word, "it has a typographic dash, as from a document; type the flag with --")
        elif not any(earlier.startswith(("-", *_DASHES)) for earlier in words[:place]):
            translation.refuse(repr(word), "it belongs to no flag; put a value that holds spaces in quotes")


def flattened(value: Any, keys: Mapping[str, Rule], name: str = "") -> Iterator[tuple[str, Any]]:
    """Yield dotted keys, as deep as the table goes. A list there counts as a section with the keys 0, 1 and so on."""
    is_section = not name or any(key.startswith(f"{name}.") and not key.endswith(".*") for key in keys)
    if is_section and isinstance(value, Mapping | list | tuple):
        for part, inner in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from flattened(inner, keys, f"{name}.{part}".removeprefix("."))
    else:
        yield name, value


def add_keys(translation: Translation, given: Mapping[str, Given], keys: Mapping[str, Rule]) -> None:
    """Put YAML keys beneath the flags that override them. An empty value counts as none."""
    sections = {key.partition(".")[0] for key in keys}
    for name, (value, source) in given.items():
        section = name.partition(".")[0]
        if value is None:
            continue
        if name in keys or f"{section}.*" in keys:
            translation.given.setdefault(name, Given(value, source))
        elif any(key.startswith(f"{name}.") for key in keys):
            translation.refuse(source, f"it must hold keys with values, not {value!r}")
        elif section in sections or source.startswith("-"):
            near = [key for key in keys if key.startswith(f"{section}.")] or list(keys)
            translation.refuse(source, f"this key is not known, so neither is its effect; {suggest(name, near)}")
        else:
            warning = f"{source} is not among the reference's sections, and is left out"
            if meant := nearest(section, sections):
                warning += f"; did you mean {meant}?"
            translation.warnings.append(warning)


def keys_of_file(path: Path, content: Mapping[Any, Any], keys: Mapping[str, Rule]) -> dict[str, Given]:
    if not content:
        raise InputError(f"{path} holds no settings; copy it again, or leave it out for the reference's defaults")
    if "preset" in content or "hparams" in content:
        raise InputError(f"{path} is a config file of mlhpc already; give it to `mlhpc train` as --config")
    return {name: Given(value, f"{name} in {path}") for name, value in flattened(content, keys)}
