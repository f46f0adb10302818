"""The hyperparameters in anyone's MLLOG, for borrowing."""

import math
import struct
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from mlhpc import rules
from mlhpc.core.config import loader, schema
from mlhpc.core.translate.tables import PRESET, Given, Rule, To, Translation
from mlhpc.errors import InputError

_HYPERPARAMETERS = ("opt_", "scheduler_", "sgd_")
_EPOCH_ROOM = 1.5  # the published runs of one convergence point differ by up to half in their epochs


def _as_typed(value: Any) -> Any:
    """Undo float32's rounding: a rate that is logged as 0.005499999970197678 was typed as 0.0055."""
    if isinstance(value, list):
        return [_as_typed(item) for item in value]
    if isinstance(value, float) and 0 < abs(value) < 1:
        short = float(f"{value:.6g}")
        return short if struct.unpack("f", struct.pack("f", short))[0] == value else value
    return value


class Log:
    """Records as (key, value, metadata). Some programs write each once per rank."""

    def __init__(self, path: Path, records: Iterable[tuple[str, Any, Any]]) -> None:
        self.path = path
        self._values: dict[str, list[Any]] = {}
        self.epochs: dict[int, Mapping[str, Any]] = {}  # the metadata of each epoch's start
        for key, value, metadata in records:
            if value is not None:
                self._values.setdefault(key, []).append(value)
            if key == "epoch_start" and isinstance(metadata, Mapping) and isinstance(metadata.get("epoch_num"), int):
                self.epochs[metadata["epoch_num"]] = metadata

    @property
    def keys(self) -> list[str]:
        return list(self._values)

    def get(self, key: str) -> Any:
        first, *others = self._values.get(key, [None])
        for other in others:
            if repr(other) != repr(first):
                raise InputError(f"{self.path} gives {key} as {first!r} and as {other!r}; give the log of a single run")
        return _as_typed(first)

    def number(self, key: str, default: float | None = None) -> float:
        """Return a positive number, which logs may spell as text."""
        if default is None:
            self.require(key)
        value = self.get(key)
        try:
            number = float(default if value is None and default is not None else value)
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        if not 0 < number < 2**53:
            raise InputError(f"{self.path}: {key} must be a number above 0, not {value!r}")
        return number

    def require(self, *keys: str) -> None:
        if missing := [key for key in keys if key not in self._values]:
            raise InputError(
                f"{self.path} has no whole record of {', '.join(missing)}, so its settings are not known; "
                "try another log of the same result"
            )


def borrow(translation: Translation, log: Log, records: Mapping[str, Rule], batch: float) -> None:
    """Apply a table of records, and keep the global batch size `batch` on any number of ranks."""
    for key in log.keys:
        if key in records:
            translation.given[key] = Given(log.get(key), f"{key} in {log.path}")
            translation.apply(key, records[key])
        elif key.startswith(_HYPERPARAMETERS):
            translation.warnings.append(f"{key} in {log.path} has no counterpart here, and is left out")
    translation.set("global_batch_size", batch, f"global_batch_size in {log.path}")
    translation.values["batch_size"] = "auto"
    if log.get("submission_division") in rules.DIVISIONS:
        translation.values["submission.division"] = log.get("submission_division")
    usual = loader.combine(translation.description, [{"preset": PRESET}]).max_epochs
    translation.values["max_epochs"] = max(usual, math.ceil(_EPOCH_ROOM * len(log.epochs)))


def warn_of_unlogged(translation: Translation, log: Log, records: Mapping[str, Rule], keys: Sequence[str]) -> None:
    """Warn of each of these records, which the rules do not require, if the log lacks it."""
    usual = schema.flat(loader.combine(translation.description, [{"preset": PRESET}]))
    for key in keys:
        if key not in log.keys and isinstance(rule := records[key], To):
            translation.warnings.append(f"the log has no {key}; {rule.key} is the reference's {usual[rule.key]}")
