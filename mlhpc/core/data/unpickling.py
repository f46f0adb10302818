"""Reads pickles that are other people's data: without running their code, or allocating what they ask for."""

import io
import pickle
import re
from collections.abc import Mapping
from typing import Any

# Pickle's opcodes by their argument: none, 1, 2, 4 or 8 bytes, a small memo index, two lines, or a short text.
_HARMLESS = re.compile(
    rb"(?:[qhK\x80].|[()}\]tRbusaeN\x81\x85-\x89\x8f-\x91\x93\x94]|M..|[Jj].{4}|G.{8}|r..[\x00-\x0f]\x00|[ci][^\n]*\n[^\n]*\n"
    + rb"|[dlo0]|[FILSVg][^\n]*\n|p\d{1,6}\n"  # those of the oldest protocol, which is text
    + b"".join(rb"|X\x%02x\x00\x00\x00.{%d}" % (length, length) for length in range(1, 16))
    + rb"){1,1000}",
    re.DOTALL,
)
_LENGTH_WIDTHS = {**dict.fromkeys(b"C\x8a\x8c", 1), **dict.fromkeys(b"BX", 4), pickle.FRAME[0]: 8}


class BadRecord(ValueError):
    """The message completes "the record ..."."""


class _Unpickler(pickle.Unpickler):
    admitted: Mapping[str, Any]

    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in self.admitted:
            raise BadRecord(f"asks to run code ({f'{module}.{name}'[:80]!r}), which was refused")
        return self.admitted[f"{module}.{name}"]


def _screen(record: bytes | memoryview) -> None:
    """Check the opcodes first, since the unpickler allocates whatever a memo index or a length asks for."""
    at = 0
    while True:
        while run := _HARMLESS.match(record, at):
            at = run.end()
        opcode = record[at]
        if opcode == pickle.STOP[0]:
            return
        width = _LENGTH_WIDTHS[opcode]
        length = int.from_bytes(record[at + 1 : at + 1 + width], "little")
        at += 1 + width
        if at + length > len(record):
            raise BadRecord("is cut short, or damaged")
        at += 0 if opcode == pickle.FRAME[0] else length


def load(record: bytes | memoryview, admitted: Mapping[str, Any]) -> Any:
    """Return a pickle's content. A global is replaced by its stand-in in `admitted`; any other is refused."""
    try:
        _screen(record)
        unpickler = _Unpickler(io.BytesIO(record))
        unpickler.admitted = admitted
        return unpickler.load()
    except BadRecord:
        raise
    except Exception:  # a damaged pickle can raise nearly anything
        raise BadRecord("is damaged") from None
