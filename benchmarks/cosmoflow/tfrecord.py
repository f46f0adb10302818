"""TFRecord files of one `tf.train.Example`, plain or gzipped, without TensorFlow."""

import contextlib
import gzip
import io
import os
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import deflate
import google_crc32c
import numpy as np

MAX_RECORD_BYTES = 2**28  # sixteen times an official one
_GZIP = b"\x1f\x8b\x08"
_HEADER, _FOOTER = 12, 4
_BYTES_LIST, _FLOAT_LIST = 1, 2


class BadTfRecord(ValueError):
    """The message completes "the file ..."."""


def _checksum(content: bytes | memoryview) -> bytes:
    crc = google_crc32c.value(np.frombuffer(content, np.uint8))  # it takes an array, but no memoryview
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def _within_limit(size: int, what: str) -> None:
    if size > MAX_RECORD_BYTES:
        raise BadTfRecord(f"{what} {size:,} bytes, above the limit of {MAX_RECORD_BYTES:,}")


def _stated_length(start: bytes | memoryview) -> int:
    if len(start) < _HEADER:
        raise BadTfRecord("is cut short" if start else "is empty")
    if _checksum(start[:8]) != start[8:_HEADER]:
        raise BadTfRecord("is not a TFRecord, or its header is damaged")
    length = int.from_bytes(start[:8], "little")
    _within_limit(length, "states a record of")
    return length


def _is_gzip(start: bytes | memoryview) -> bool:
    # A plain record's length can look like the gzip mark; then its checksum follows.
    return start[:3] == _GZIP and _checksum(start[:8]) != start[8:_HEADER]


def _inflate(stream: BinaryIO, size: int) -> bytes:
    """Decompress the content, but stop at the given number of bytes."""
    try:
        with gzip.GzipFile(fileobj=stream) as inflated:
            return inflated.read(size)
    except EOFError:
        raise BadTfRecord("is cut short") from None
    except (zlib.error, gzip.BadGzipFile):
        raise BadTfRecord("fails its gzip checksum, or cannot be inflated") from None


def _inflated(content: memoryview) -> memoryview:
    """Decompress a file, up to the size in its record's header. The gzip trailer is noise in a truncated file."""
    size = _HEADER + _stated_length(_inflate(io.BytesIO(content[: 2**17]), _HEADER)) + _FOOTER
    if int.from_bytes(content[-4:], "little") == size:
        with contextlib.suppress(deflate.DeflateError, ValueError):
            return memoryview(deflate.gzip_decompress(content))
    return memoryview(_inflate(io.BytesIO(content), size + 1))  # several members, or trouble to be named


def _lengths(path: Path) -> tuple[int, int]:
    """Return the payload's length as the start of a file states it, and as its end shows it. Only those are read."""
    with path.open("rb") as stream:
        start, size = stream.read(_HEADER), stream.seek(0, os.SEEK_END)
        if _is_gzip(start):
            stream.seek(max(0, size - 4))
            size = int.from_bytes(stream.read(), "little")
            stream.seek(0)
            start = _inflate(stream, _HEADER)
    return _stated_length(start), size - _HEADER - _FOOTER


def stated_length(path: Path) -> int:
    return _lengths(path)[0]


def check_length(path: Path) -> None:
    stated, shown = _lengths(path)
    if stated != shown:
        read_payload(path)  # names the fault, if it is one


def unframe(content: memoryview) -> memoryview:
    """Return the payload of a file's only record."""
    if _is_gzip(content):
        content = _inflated(content)
    end = _HEADER + _stated_length(content)
    if len(content) < end + _FOOTER:
        raise BadTfRecord("is cut short")
    if _checksum(content[_HEADER:end]) != content[end : end + _FOOTER]:
        raise BadTfRecord("fails its checksum")
    if len(content) > end + _FOOTER:
        raise BadTfRecord("goes on after its first record, but a file holds one sample")
    return content[_HEADER:end]


def _varint(message: memoryview, at: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(message[at : at + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, at + count + 1
    raise BadTfRecord("does not hold a tf.train.Example")


def _fields(message: memoryview, wanted: int) -> Iterator[memoryview]:
    """Yield each value of one field of a protobuf message."""
    at = 0
    while at < len(message):
        tag, at = _varint(message, at)
        if tag & 7 == 2:
            size, at = _varint(message, at)
        else:
            size = _varint(message, at)[1] - at if tag & 7 == 0 else {1: 8, 5: 4}.get(tag & 7, len(message))
        if at + size > len(message):
            raise BadTfRecord("does not hold a tf.train.Example")
        if tag >> 3 == wanted:
            yield message[at : at + size]
        at += size


def parse(payload: memoryview) -> tuple[np.ndarray, np.ndarray]:
    """Return the flat counts and the targets. The counts share the payload's memory where they are aligned."""
    values = {}
    for features in _fields(payload, 1):
        for entry in _fields(features, 1):
            key = b"".join(_fields(entry, 1))
            kind = _BYTES_LIST if key == b"x" else _FLOAT_LIST
            lists = [items for feature in _fields(entry, 2) for items in _fields(feature, kind)]
            values[key] = [item for items in lists for item in _fields(items, 1)]
    counts, targets = values.get(b"x", []), b"".join(values.get(b"y", []))
    if len(counts) != 1 or len(counts[0]) % 2 or not targets or len(targets) % 4:
        raise BadTfRecord("lacks 16-bit counts under x, or float targets under y")
    return np.require(np.frombuffer(counts[0], "<i2"), requirements=("A", "W")), np.frombuffer(targets, "<f4").copy()


def read_payload(path: Path) -> memoryview:
    with path.open("rb", buffering=0) as stream:
        size = os.fstat(stream.fileno()).st_size
        _within_limit(size - _HEADER - _FOOTER, "has")
        content = np.empty(size, np.uint8).data
        return unframe(content[: io.BufferedReader(stream).readinto(content)])


def _field(number: int, content: bytes) -> bytes:
    size, header = len(content), [8 * number + 2]
    while size >= 0x80:
        header.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*header, size]) + content


def frame(payload: bytes) -> bytes:
    length = struct.pack("<Q", len(payload))
    return b"".join([length, _checksum(length), payload, _checksum(payload)])


def encode(counts: np.ndarray, targets: np.ndarray, compressed: bool) -> bytes:
    """Return the content of a sample's file."""
    lists = {b"x": (_BYTES_LIST, counts.astype("<i2")), b"y": (_FLOAT_LIST, targets.astype("<f4"))}
    entries = (
        _field(1, key) + _field(2, _field(kind, _field(1, array.tobytes()))) for key, (kind, array) in lists.items()
    )
    record = frame(_field(1, b"".join(_field(1, entry) for entry in entries)))
    return bytes(deflate.gzip_compress(record, 6)) if compressed else record
