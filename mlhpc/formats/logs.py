"""Reading MLLOG: the records that MLCommons' parser would see, with their true line numbers."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from mlhpc.errors import InputError
from mlhpc.utils.text import byte_size
from mlhpc.utils.values import number

MARKER = b":::MLLOG "
LARGEST_LOG, LARGEST_RECORD = 250 * 10**6, 10**6  # bytes; a submission may hold no file over 50 MB
MOST_RECORDS, MOST_VALUES = 10**6, 15 * 10**6
_RECORD = re.compile(MARKER + rb"[^\r\n]*")  # a progress bar ends its lines with \r, which editors do not count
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


def _parse(content: bytes) -> tuple[list[Record], list[Damage]]:
    records: list[Record] = []
    faults, line, position = [], 1, 0
    for match in _RECORD.finditer(content):
        line += content.count(b"\n", position, match.start())
        position = match.start()
        before, _, text = match[0].rpartition(MARKER)
        if before:
            faults.append(Damage("records-merged", "two records share this line; the first is lost", line))
        try:
            records.append(_record(len(records), line, text))
        except ValueError as error:
            faults.append(Damage("record-damaged", str(error), line))
    return records, faults


def _within_limits(path: Path) -> bytes:
    """Return a log's bytes, unless parsing them would take minutes or gigabytes."""

    def refusal(excess: str) -> InputError:
        return InputError(f"{path}: the log is too large: {excess}; remove other output from it, or raise log_every")

    if (size := path.stat().st_size) > LARGEST_LOG:
        raise refusal(f"it has {byte_size(size)}, and the limit is {byte_size(LARGEST_LOG)}")
    content, values = path.read_bytes(), 0
    if content.count(MARKER) > MOST_RECORDS:
        raise refusal(f"it has more than the limit of {MOST_RECORDS:,} records")
    if size > LARGEST_RECORD:
        for start, end in (match.span() for match in _RECORD.finditer(content)):
            if end - start > LARGEST_RECORD:
                raise refusal(f"a record has {byte_size(end - start)}, and the limit is {byte_size(LARGEST_RECORD)}")
            values += sum(content.count(sign, start, end) for sign in b",[{")
            if values > MOST_VALUES:
                raise refusal(f"its records hold more than the limit of {MOST_VALUES:,} values")
    return content


def lines_of(path: Path) -> Iterator[bytes]:
    """Yield the lines of a log of any size. One that is too long for a record comes in pieces."""
    with path.open("rb") as stream:
        while line := stream.readline(LARGEST_RECORD):
            yield line


def read(path: Path, only: bytes | None = None) -> tuple[list[Record], list[Damage]]:
    """Return the whole records in file order, and what is wrong with the others. A log past the limits is refused.

    With `only`, just the lines that hold those bytes are read and numbered, and the log may be of any size.
    """
    try:
        if not path.is_file():  # a pipe would block for ever
            return [], [Damage("unreadable", "this is not a regular file, or a link to one")]
        if only is None:
            records, faults = _parse(_within_limits(path))
        else:
            records, faults = _parse(b"".join(line for line in lines_of(path) if only in line))
    except OSError as error:
        return [], [Damage("unreadable", f"cannot read the log: {error.strerror}")]
    if not records and not faults:
        faults.append(Damage("no-records", "the file holds no MLLOG record"))
    return records, faults
