"""Turning what another program was told into our settings. A benchmark brings the tables; each name has one rule."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from mlhpc.core.config import loader, merging, schema
from mlhpc.core.config.registry import Description
from mlhpc.errors import InputError

if TYPE_CHECKING:
    from mlhpc.core.translate.from_log import Log

PRESET = loader.REFERENCE_PRESET


@dataclass(frozen=True)
class To:
    """A rule that copies the value to a setting."""

    key: str


@dataclass(frozen=True)
class NoEffect:
    reason: str


@dataclass(frozen=True)
class Only:
    """A rule that refuses any value but these, for the reason given."""

    values: tuple[Any, ...]
    reason: str


@dataclass(frozen=True)
class Overrides:
    """A flag that stands for a key of the reference's YAML file."""

    key: str


@dataclass(frozen=True)
class Own:
    """A rule that leaves the value to the benchmark's code, since its meaning depends on other values."""


Rule = To | NoEffect | Only | Overrides | Own
OWN = Own()
LAUNCHING = NoEffect("ranks find each other, and their devices, by themselves")
REPORTING = NoEffect("it only changes what the reference reports")


class Given(NamedTuple):
    value: Any
    source: str  # for messages: a flag, or a key with its file


def _comparable(value: Any) -> float | str:
    """Return a value in one form, whether it is text from YAML or a flag, or typed from a log."""
    text = str(value).lower()
    try:
        return float({"true": 1, "yes": 1, "on": 1, "false": 0, "no": 0, "off": 0}.get(text, text))
    except ValueError:
        return text


def is_among(value: Any, *choices: Any) -> bool:
    return _comparable(value) in map(_comparable, choices)


class Translation:
    """Settings by dotted key, over the reference preset, and what the user must be told about the rest."""

    def __init__(self, description: Description) -> None:
        self.description = description
        self.given: dict[str, Given] = {}  # under the reference's names
        self.values: dict[str, Any] = {}
        self.no_effect: dict[str, str] = {}
        self.warnings: list[str] = []
        self._refusals: list[str] = []

    def value(self, name: str, default: Any = None) -> Any:
        return self.given[name].value if name in self.given else default

    def source(self, name: str) -> str:
        return self.given[name].source if name in self.given else name

    def refuse(self, source: str, reason: str) -> None:
        """Note a refusal. They are gathered, so that one attempt shows them all."""
        self._refusals.append(f"{source}: {reason}")

    def converted(self, key: str, value: Any, source: str) -> Any:
        """Return a value in the type of a setting. If the setting cannot take it, refuse it and return None."""
        try:
            values = schema.checked(self.description.settings, schema.nested({key: value}))
            return merging.item_at(values, key.split("."))
        except InputError as error:
            self.refuse(source, str(error))
            return None

    def set(self, key: str, value: Any, source: str) -> None:
        if (converted := self.converted(key, value, source)) is not None:
            self.values[key] = schema.plain(converted)

    def ignore(self, name: str, reason: str) -> None:
        """Drop a value that has no effect beside the others, so that it is not checked against a setting's limits."""
        if self.given.pop(name, None) is not None:
            self.no_effect[name] = reason

    def apply(self, name: str, rule: Rule) -> None:
        value, source = self.given[name]
        if isinstance(rule, To):
            self.set(rule.key, value, source)
        elif isinstance(rule, NoEffect):
            self.no_effect[name] = rule.reason
        elif isinstance(rule, Only) and not is_among(value, *rule.values):
            self.refuse(source, f"it is {value!r}, but {rule.reason}; make it {rule.values[0]}")

    def stop_if_refused(self) -> None:
        if self._refusals:
            raise InputError("\n  ".join(["cannot translate:", *self._refusals]))

    def document(self) -> dict[str, Any]:
        """Return the content of a config file. It spells the preset's hyperparameters out, for the reader's sake."""
        self.stop_if_refused()
        usual = schema.flat(loader.combine(self.description, [{"preset": PRESET}]))
        shown = [key for key in usual if key.startswith(("batch_size", "max_epochs", "hparams."))]
        values = {key: usual[key] for key in shown if usual[key] is not None} | self.values
        order = [key for key, _, _ in schema.walk(self.description.settings)]
        sections: dict[str, Any] = {"preset": PRESET}
        for key in sorted(values, key=order.index):
            *path, name = key.split(".")
            section = sections
            for part in path:
                section = section.setdefault(part, {})
            section[name] = values[key]
        try:
            loader.combine(self.description, [schema.checked(self.description.settings, sections)])
        except InputError as error:
            raise InputError(f"cannot translate: {error}") from None
        return loader.document(self.description.name, sections)


@dataclass(frozen=True)
class Translator:
    """What `Description.translator` returns."""

    command: Callable[[Translation, Sequence[str]], None]  # from the words of a command line
    log: Callable[[Translation, "Log"], None]


def apply_tables(translation: Translation, rules: Mapping[str, Rule]) -> None:
    """Give every given name its rule. A name that ends in `.*` covers a whole section."""
    for name in translation.given:
        translation.apply(name, rules.get(name) or rules[f"{name.partition('.')[0]}.*"])


def set_identity(translation: Translation, key: str, name: str) -> None:
    """Set the submitter's name or system. The reference's files hold placeholders, which a launch would not catch."""
    if "PLACEHOLDER" in str(translation.value(name)):
        translation.warnings.append(f"{translation.source(name)} is a placeholder, and is left out; set {key}")
    elif name in translation.given:
        translation.apply(name, To(key))


def warn_of_assumed(translation: Translation, *names: str) -> None:
    """Warn of keys that bear on the numbers, if a file leaves them out of a section that it has."""
    sections = {name.partition(".")[0] for name in translation.given}
    if absent := [name for name in names if name not in translation.given and name.partition(".")[0] in sections]:
        translation.warnings.append(
            f"{', '.join(absent)}: not given, and taken as in the reference's own YAML file; "
            "its code may fall back on other values"
        )
