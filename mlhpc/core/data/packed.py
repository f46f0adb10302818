"""The packed format's files: many samples of any benchmark, each read in place with one request and a checksum.

All numbers are little-endian, and every checksum is CRC-32C. A file holds, in order:

    records   each the sizes of its arrays' axes (uint32), then the arrays in C order; every part starts at a multiple
              of 64 bytes
    index     per record its offset (uint64), its length and its checksum (uint32)
    notes     JSON: `arrays`, a list of [name, NumPy type, number of axes], and `label`, which says what the file is of
    footer    the number of records and the notes' length (uint64), the checksum of index and notes, the format's
              version (uint32), and the text "mlhpc-pk"
"""

import contextlib
import hashlib
import json
import math
import os
import resource
import struct
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np

from mlhpc.core.data.extents import Extent
from mlhpc.core.data.source import Sample, Source, SourceInParts, array_bytes, damaged
from mlhpc.errors import InputError
from mlhpc.formats import versions
from mlhpc.utils.files import replacing

SUFFIX = ".pack"
MAX_RECORD_BYTES = 2**31
_MAX_INDEX_BYTES = 2**30
_LONG_RECORD_BYTES = 2**18
_CHUNK_BYTES = 2**19  # what stays in a core's own cache between the copy and the checksum
_MAGIC = b"mlhpc-pk"
_FOOTER = struct.Struct("<QQII8s")
_ENTRY = np.dtype([("offset", "<u8"), ("length", "<u4"), ("checksum", "<u4")])
_ALIGNMENT = 64


def digest(document: Any) -> str:
    return hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()[:24]


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def record_bytes(source: Source, probes: int = 16) -> int:
    """Return the mean length of a split's records. Unless all are alike, a few are read."""
    if source.spec is not None:
        return _ALIGNMENT + sum(map(_aligned, array_bytes(source.spec)))
    sizes: list[int] = []
    for index in np.unique(np.linspace(0, source.count - 1, probes).astype(int)):
        sizes.append(_ALIGNMENT + sum(_aligned(array.nbytes) for array in source.stored(index).values()))
    source.release()
    return sum(sizes) // len(sizes)


def write(path: Path, samples: Iterable[Sample], label: str) -> None:
    index, arrays = bytearray(), None
    with replacing(path) as aside, aside.open("wb") as stream:
        for sample in samples:
            layout = [[name, array.dtype.str, array.ndim] for name, array in sample.items()]
            if layout != (arrays := arrays or layout):
                raise InputError(f"cannot pack {path}: one sample has the arrays {arrays}, and another {layout}")
            axes = np.array([size for array in sample.values() for size in array.shape], "<u4")
            start, checksum = stream.tell(), 0
            for array in (axes, *sample.values()):
                content = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
                padding = bytes(-len(content) % _ALIGNMENT)
                stream.write(content.data)
                stream.write(padding)
                checksum = google_crc32c.extend(google_crc32c.extend(checksum, content), padding)
            index += struct.pack("<QII", start, stream.tell() - start, checksum)
        notes = json.dumps({"arrays": arrays, "label": label}).encode()
        tail = bytes(index) + notes
        count, version = len(index) // _ENTRY.itemsize, versions.PACKED_FILE.version
        footer = _FOOTER.pack(count, len(notes), google_crc32c.value(tail), version, _MAGIC)
        stream.write(tail + footer)


class PackedFile:
    """Reads by position, so a forked process may share it."""

    def __init__(self, path: Path, label: str | None) -> None:
        self.path = path
        try:
            self._file = path.open("rb", buffering=0)
            try:
                self._read_index(label)
            except BaseException:
                self.close()
                raise
        except OSError as error:
            raise damaged(path, f"cannot be read ({error.strerror})") from None

    def _bytes(self, offset: int, length: int) -> np.ndarray:
        content = np.empty(length, np.uint8)
        self._fill(content, offset)
        return content

    def _fill(self, content: np.ndarray, offset: int) -> None:
        done = 0
        while done < len(content):
            if not (got := os.preadv(self._file.fileno(), [content[done:].data], offset + done)):
                raise damaged(self.path, "is cut short")
            done += got

    def _fill_and_sum(self, content: np.ndarray, offset: int, checksum: int) -> int:
        """Read into `content`, and return the checksum extended over it.

        What is in the page cache comes in chunks, which saves a second pass over main memory. The rest is asked for in
        one request, which storage serves much faster than many small ones.
        """
        done = 0
        with contextlib.suppress(OSError, AttributeError):  # it is not cached, or this system cannot tell
            while len(content) - done > _CHUNK_BYTES:
                chunk = content[done : done + _CHUNK_BYTES]
                if os.preadv(self._file.fileno(), [chunk.data], offset + done, os.RWF_NOWAIT) < _CHUNK_BYTES:
                    break
                checksum, done = google_crc32c.extend(checksum, chunk), done + _CHUNK_BYTES
        self._fill(content[done:], offset + done)
        return google_crc32c.extend(checksum, content[done:])

    def _read_index(self, label: str | None) -> None:
        end = os.fstat(self._file.fileno()).st_size - _FOOTER.size
        count, notes, checksum, version, magic = _FOOTER.unpack(self._bytes(max(end, 0), _FOOTER.size).data)
        if magic != _MAGIC:
            raise damaged(self.path, "is cut short, or not a packed file")
        versions.PACKED_FILE.check(version, self.path)
        length = count * _ENTRY.itemsize + notes
        if (
            length > min(end, _MAX_INDEX_BYTES)
            or google_crc32c.value(tail := self._bytes(end - length, length)) != checksum
        ):
            raise damaged(self.path, "has a damaged index")
        self.index = tail[: length - notes].view(_ENTRY)
        described = json.loads(tail[length - notes :].tobytes())
        if label not in (None, described["label"]):
            raise damaged(self.path, "belongs to another data set, or to another place in this one")
        self.count = count
        self._arrays = [(name, np.dtype(kind), axes) for name, kind, axes in described["arrays"]]
        # The kernel takes one long read for a stream, and would fetch records that this rank does not want.
        if count and end // count >= _LONG_RECORD_BYTES and hasattr(os, "posix_fadvise"):
            with contextlib.suppress(OSError):
                os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)

    def read(self, number: int) -> Sample:
        offset, length, checksum = self.index[number].item()
        if length > MAX_RECORD_BYTES:
            raise damaged(self.path, f"states a record of {length:,} bytes, above the limit of {MAX_RECORD_BYTES:,}")
        try:
            record = self._bytes(offset, length)
        except OSError as error:
            raise damaged(self.path, f"cannot be read ({error.strerror})") from None
        if google_crc32c.value(record) != checksum:
            raise damaged(self.path, f"has a record ({number}) that fails its checksum")
        total = sum(axes for _, _, axes in self._arrays)
        sizes, at, sample = struct.unpack_from(f"<{total}I", record.data), _aligned(4 * total), {}
        for name, kind, axes in self._arrays:
            shape, sizes = sizes[:axes], sizes[axes:]
            sample[name] = np.frombuffer(record.data, kind, math.prod(shape), at).reshape(shape)
            at += _aligned(sample[name].nbytes)
        return sample

    def read_into(self, number: int, out: Sample) -> None:
        """Read a record into contiguous arrays. A long one goes straight there, with no copy in between."""
        if self.index["length"][number] >= _LONG_RECORD_BYTES:
            with contextlib.suppress(OSError):
                if self._read_in_place(number, [out[name] for name, _, _ in self._arrays]):
                    return
        for name, array in self.read(number).items():  # which also names whatever went wrong in place
            if array.shape != out[name].shape:
                raise damaged(self.path, f"has a record ({number}) with {name} of the odd shape {array.shape}")
            out[name][...] = array

    def _read_in_place(self, number: int, arrays: list[np.ndarray]) -> bool:
        """Fill the arrays, and tell whether the record had their shapes and passed its checksum."""
        offset, length, checksum = self.index[number].item()
        axes = np.array([size for array in arrays for size in array.shape], "<u4")
        stored_axes, found = np.empty_like(axes), 0
        if length != sum(_aligned(array.nbytes) for array in (axes, *arrays)):
            return False
        for array in (stored_axes, *arrays):
            for part in (array.reshape(-1).view(np.uint8), np.empty(-array.nbytes % _ALIGNMENT, np.uint8)):
                found = self._fill_and_sum(part, offset, found)
                offset += len(part)
        return found == checksum and np.array_equal(stored_axes, axes)

    def drop_index(self) -> None:
        """Drop from the page cache what opening the file has read."""
        with contextlib.suppress(OSError, AttributeError):
            os.posix_fadvise(self._file.fileno(), int(self.index["offset"][-1]), 0, os.POSIX_FADV_DONTNEED)

    def close(self) -> None:
        self._file.close()


class OpenFiles:
    """Keeps files open, as far as the limit allows: on a parallel file system each open is a round trip."""

    def __init__(self) -> None:
        self._open: dict[Path, PackedFile] = {}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return OpenFiles, ()

    def get(self, path: Path, label: str | None) -> PackedFile:
        if path not in self._open:
            soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
            if len(self._open) >= soft // 4:
                with contextlib.suppress(ValueError, OSError):
                    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
                self._open.pop(next(iter(self._open))).close()
            self._open[path] = PackedFile(path, label)
        return self._open[path]

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()


class Packed(SourceInParts):
    def __init__(self, root: Path, parts: Sequence[Mapping[str, Any]]) -> None:
        paths = [root / part["file"] for part in parts]
        super().__init__(paths, [part["samples"] for part in parts])
        self._labels = {path: part["label"] for path, part in zip(paths, parts, strict=True)}
        self._files = OpenFiles()

    def read(self, index: int) -> Sample:
        path, number = self.locate(index)
        return self._files.get(path, self._labels[path]).read(number)

    def read_into(self, index: int, out: Sample) -> None:
        path, number = self.locate(index)
        self._files.get(path, self._labels[path]).read_into(number, out)

    def sizes(self, indices: range) -> list[int]:
        sizes = []
        for path, numbers in self.spans(indices):
            sizes += self._files.get(path, self._labels[path]).index["length"][numbers.start : numbers.stop].tolist()
        return sizes

    def extents(self, random: np.random.RandomState, most: int) -> list[Extent]:
        chosen = random.permutation(len(self._paths))[: 4 * math.isqrt(len(self._paths))]
        extents = []
        for path in (self._paths[number] for number in chosen):
            with contextlib.suppress(InputError), contextlib.closing(PackedFile(path, self._labels[path])) as file:
                entries = file.index[random.permutation(file.count)[: 2 * most // len(chosen) + 1]]
                extents += [Extent(str(path), *entry) for entry in entries.tolist()]
                file.drop_index()
        return extents

    def glance(self, index: int) -> None:
        path, number = self.locate(index)
        if number == 0:
            self._files.get(path, self._labels[path])

    def release(self) -> None:
        self._files.close()
