"""Reading MLLOG: the records that MLCommons' parser would see, with their true line numbers."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from mlhpc.utils.values import number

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


class Damage(NamedTuple):
    """Something wrong with a log as a file. The codes are among those of the findings."""

    code: str
    message: str
    line: int | None = None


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


def parse(lines: Iterable[bytes]) -> tuple[list[Record], list[Damage]]:
    """Return the whole records in file order, and what is wrong with the others."""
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
                faults.append(Damage("records-merged", "two records share this line; the first is lost", index))
            try:
                records.append(_record(len(records), index, text))
            except ValueError as error:
                faults.append(Damage("record-damaged", str(error), index))
    return records, faults


def read(path: Path) -> tuple[list[Record], list[Damage]]:
    try:
        if not path.is_file():  # a pipe would block for ever
            return [], [Damage("unreadable", "this is not a regular file, or a link to one")]
        with path.open("rb") as lines:
            records, faults = parse(lines)
    except OSError as error:
        return [], [Damage("unreadable", f"cannot read the log: {error.strerror}")]
    if not records and not faults:
        faults.append(Damage("no-records", "the file holds no MLLOG record"))
    return records, faults
