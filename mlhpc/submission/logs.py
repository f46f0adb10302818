"""Reading MLLOG: the records that MLCommons' parser would see, with their true line numbers."""

import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from mlhpc.submission.findings import Finding, warning

MARKER = b":::MLLOG "
_FIELDS = ("time_ms", "key", "value", "metadata")


class Record(NamedTuple):
    order: int  # among the records; several may share a line
    line: int
    time_ms: float
    key: str
    value: Any
    metadata: Any

    def about(self, name: str) -> Any:
        return self.metadata.get(name) if isinstance(self.metadata, dict) else None


def number(value: Any) -> float | None:
    """A finite number, which logs and system descriptions may spell as a string."""
    if isinstance(value, bool):
        return None
    try:
        parsed = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return parsed if math.isfinite(parsed) else None


def count(value: Any) -> int | None:
    parsed = number(value)
    return int(parsed) if parsed is not None and 0 <= parsed < 2**53 and parsed.is_integer() else None


def _record(order: int, line: int, text: bytes) -> Record:
    try:
        fields = json.loads(text.decode("latin-1").strip())
    except json.JSONDecodeError as error:
        cause = "other text follows the record" if error.msg == "Extra data" else "the record is cut short or garbled"
        raise ValueError(cause) from None
    except RecursionError:
        raise ValueError("the record is nested too deeply") from None
    if not isinstance(fields, dict):
        raise ValueError("the record is not a JSON object")
    try:
        time_ms, key, value, metadata = number(fields["time_ms"]), fields["key"], fields["value"], fields["metadata"]
    except KeyError:
        raise ValueError(f"the record lacks {', '.join(name for name in _FIELDS if name not in fields)}") from None
    if time_ms is None or abs(time_ms) >= 2**53 or not isinstance(key, str):
        raise ValueError("the record's time_ms is not a time, or its key is not text")
    return Record(order, line, time_ms, key, value, metadata)


def parse(lines: Iterable[bytes], path: Path) -> tuple[list[Record], list[Finding]]:
    """The whole records in file order, and what is wrong with the others."""
    records: list[Record] = []
    faults = []
    for index, line in enumerate(lines, 1):
        if MARKER not in line:
            continue
        for part in line.split(b"\r"):  # a progress bar ends its lines so; editors do not count them
            before, marker, text = part.rpartition(MARKER)
            if not marker:
                continue
            if MARKER in before:
                faults.append(warning("records-merged", "two records share this line; the first is lost", path, index))
            try:
                records.append(_record(len(records), index, text))
            except ValueError as error:
                faults.append(Finding("record-damaged", str(error), path, index))
    return records, faults


def read(path: Path) -> tuple[list[Record], list[Finding]]:
    try:
        if not path.is_file():  # a pipe would block for ever
            return [], [Finding("unreadable", "this is not a regular file, or a link to one", path)]
        with path.open("rb") as lines:
            records, faults = parse(lines, path)
    except OSError as error:
        return [], [Finding("unreadable", f"cannot read the log: {error.strerror}", path)]
    if not records and not faults:
        faults.append(Finding("no-records", "the file holds no MLLOG record", path))
    return records, faults
