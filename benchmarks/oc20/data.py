"""OC20's official files: folders of LMDB databases, each holding many frames."""

import contextlib
import itertools
import os
import pickle
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import lmdb
import numpy as np

from mlhpc.benchmarks.oc20 import records
from mlhpc.benchmarks.oc20.graph import MAX_OFFSET, find_edges
from mlhpc.benchmarks.oc20.settings import CUTOFF, Oc20Data
from mlhpc.core.data.source import (
    Complain,
    Sample,
    Source,
    SourceInParts,
    Traits,
    damaged,
    list_files,
    refuse,
    split_folder,
    usual,
)
from mlhpc.core.data.unpickling import BadRecord
from mlhpc.errors import InputError
from mlhpc.utils.files import replacing, write_text

ELEMENTS = 95  # rows of the embedding table
MOST_ATOMS = 2**15 - 1  # edges name their atoms in 16 bits
TRAIN_FOLDERS = ("train", "s2ef/2M/train", "2M/train", "s2ef/200k/train", "200k/train")
VALIDATION_FOLDERS = ("val", "val_id", "validation", "s2ef/all/val_id", "all/val_id")
TEXT_SUFFIXES = tuple(text + packing for text in (".extxyz", ".xyz") for packing in ("", ".xz", ".gz", ".bz2"))
RAW_SUFFIXES = (*TEXT_SUFFIXES, ".traj", ".aselmdb")
_OPEN_AT_MOST = 512  # databases per process

# py-lmdb refuses a second handle on a file, and a handle must not cross a fork.
_databases: dict[tuple[int, ...], Any] = {}
_lock = threading.RLock()


def close_databases() -> None:
    with _lock:
        while _databases:
            _databases.popitem()[1].close()


os.register_at_fork(before=close_databases)


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[Any]:
    try:
        with _lock:
            status = path.stat()
            key = (status.st_dev, status.st_ino)
            if key not in _databases:
                if len(_databases) >= _OPEN_AT_MOST:
                    _databases.pop(next(iter(_databases))).close()
                database = lmdb.open(os.fspath(path), subdir=False, readonly=True, lock=False, readahead=False)
                # Reading past the end of a mapped file would kill the process without a word.
                if status.st_size < (database.info()["last_pgno"] + 1) * database.stat()["psize"]:
                    database.close()
                    raise damaged(path, "is cut short")
                _databases[key] = database
            with _databases[key].begin(buffers=True) as transaction:
                yield transaction
    except OSError as error:
        raise damaged(path, f"cannot be read ({error.strerror})") from None
    except lmdb.Error as error:
        raise damaged(path, f"is not a whole LMDB database ({str(error).rpartition(': ')[2]})") from None


def frame_count(path: Path) -> int:
    with _reading(path) as transaction:
        stated, entries = transaction.get(b"length"), transaction.stat()["entries"]
        if stated is None:
            return entries
        with contextlib.suppress(BadRecord):
            length = records.unpickle(stated)
            if isinstance(length, int) and 0 <= length < entries:
                return length
        raise damaged(path, f"states a length that does not fit its {entries - 1} records")


def _array(fields: Mapping[str, Any], name: str, *shape: int) -> np.ndarray:
    value = fields.get(name)
    if not isinstance(value, np.ndarray):
        raise ValueError(f"has no {name}")
    if value.ndim != len(shape) or any(want not in (-1, size) for want, size in zip(shape, value.shape, strict=True)):
        raise ValueError(f"has {name} of shape {value.shape}")
    if value.dtype.kind == "f" and not np.isfinite(value).all():
        raise ValueError(f"has {name} that is not finite")
    return value


def _whole(name: str, values: np.ndarray, low: int, high: int, dtype: type) -> np.ndarray:
    if values.size and not low <= values.min() <= values.max() <= high:
        raise ValueError(f"has {name} outside {low} to {high}")
    return values.astype(dtype)


def _tags(fields: Mapping[str, Any], atoms: int) -> np.ndarray:
    if "tags" not in fields:
        return np.zeros(atoms, np.int32)
    return _array(fields, "tags", atoms).astype(np.int32)


def _energy(fields: Mapping[str, Any]) -> np.ndarray:
    """Return the energy as an array of one number, which is NaN if the frame has none."""
    energy = np.asarray(fields.get("y", fields.get("energy")))
    is_number = energy.size == 1 and energy.dtype.kind in "fiu"
    return np.full(1, energy.item() if is_number else np.nan, np.float64)


def to_sample(fields: Mapping[str, Any]) -> Sample:
    """Check a frame, and return what training needs of it, in the narrowest types that hold it."""
    pos = _array(fields, "pos", -1, 3).astype(np.float32)
    atoms, cell = len(pos), _array(fields, "cell", 1, 3, 3)[0].astype(np.float32)
    if not 0 < atoms <= MOST_ATOMS:
        raise ValueError(f"has {atoms} atoms")
    if "edge_index" in fields:
        edges = _array(fields, "edge_index", 2, -1)
        offsets = _array(fields, "cell_offsets", edges.shape[1], 3)
    else:
        edges, offsets = find_edges(pos, cell)
    return {
        "pos": pos,
        "cell": cell,
        "force": _array(fields, "force" if "force" in fields else "forces", atoms, 3).astype(np.float32),
        "fixed": _whole("fixed", _array(fields, "fixed", atoms), 0, 1, np.bool_),
        "atomic_numbers": _whole("atomic_numbers", _array(fields, "atomic_numbers", atoms), 0, ELEMENTS - 1, np.uint8),
        "edge_index": _whole("edge_index", edges, 0, atoms - 1, np.int16),
        "cell_offsets": _whole("cell_offsets", offsets, -MAX_OFFSET, MAX_OFFSET, np.int16),
        "tags": _tags(fields, atoms),
        "y": _energy(fields),
    }


class FrameSource(SourceInParts):
    """The frames of one database, or of all in a folder."""

    def __init__(self, place: Path, complain: Complain = refuse) -> None:
        _refuse_raw(place)
        counts = {}
        for path in [place] if place.is_file() else [place / name for name in list_files(place, ".lmdb")]:
            try:
                counts[path] = frame_count(path)
            except InputError as error:
                complain(error)
        super().__init__(list(counts), list(counts.values()))
        if not self.count:
            raise InputError(f"the databases in {place} hold no frames; convert the raw data again")

    def fields(self, index: int) -> dict[str, Any]:
        path, key = self.locate(index)
        with _reading(path) as transaction:
            record = transaction.get(b"%d" % key)
            if record is None:
                raise ValueError("is missing")
            return records.read_graph(record)

    def read(self, index: int) -> Sample:
        try:
            return to_sample(self.fields(index))
        except ValueError as error:
            path, key = self.locate(index)
            raise damaged(path, f"has a record ({key}) that {error}") from None

    def sizes(self, indices: range) -> list[int]:
        sizes = []
        for path, keys in self.spans(indices):
            with _reading(path) as transaction:
                sizes += [len(transaction.get(b"%d" % key, b"")) for key in keys]
        return sizes

    def release(self) -> None:
        close_databases()


def _refuse_raw(folder: Path) -> None:
    if any(folder.glob("*.lmdb")):
        return
    nearby = itertools.chain.from_iterable(folder.glob(f"{depth}[!.]*") for depth in ("", "*/", "*/*/"))
    if raw := next((path for path in nearby if path.name.endswith(RAW_SUFFIXES)), None):
        root = folder.parent if folder.name in (*TRAIN_FOLDERS, *VALIDATION_FOLDERS) else folder
        raise InputError(
            f"{folder} holds raw frames, not LMDB databases; run `mlhpc data convert oc20 {root} DST` "
            f"and set data.dir=DST (that takes files such as {raw.name})"
        )


def split(settings: Oc20Data, name: str, complain: Complain) -> FrameSource:
    key, choices = ("train_dir", TRAIN_FOLDERS) if name == "train" else ("val_dir", VALIDATION_FOLDERS)
    folder = getattr(settings, key)
    if folder is not None and not folder.is_dir():
        raise InputError(f"data.{key} {folder} is not a folder; name the one that holds the *.lmdb files")
    if folder is None:
        if settings.dir is None:
            raise InputError(f"only one split has a folder; set data.{key} too, or data.dir")
        try:
            folder = split_folder(settings.dir, *choices)
        except InputError:
            if not any(settings.dir.glob("*/*/*.lmdb")):
                _refuse_raw(settings.dir)
            raise
    return FrameSource(folder, complain)


def probe(settings: Oc20Data, sources: Sequence[Source]) -> Traits:
    return Traits({"atoms": usual(lambda index: len(sources[0].read(index)["pos"]), sources[0].count)})


def frame_fields(
    pos: np.ndarray, cell: np.ndarray, numbers: np.ndarray, forces: np.ndarray, fixed: np.ndarray, **others: Any
) -> dict[str, Any]:
    """Return a frame in the official types, with its edges. `others` are `tags`, `y`, `sid` and `fid`."""
    edges, offsets = find_edges(pos, cell, CUTOFF)
    return {
        "pos": pos.astype(np.float32),
        "cell": cell.astype(np.float32)[None],
        "atomic_numbers": numbers.astype(np.float32),
        "natoms": len(pos),
        "edge_index": edges.astype(np.int64),
        "cell_offsets": offsets,
        "force": forces.astype(np.float32),
        "fixed": fixed.astype(np.float32),
        **others,
    }


def frame_list(database: Path) -> Path:
    return database.with_name(database.stem.replace("data.", "data_log.") + ".txt")


def write_database(path: Path, frames: Iterable[Mapping[str, Any]]) -> int:
    """Write `data.NNNN.lmdb` atomically, along with its list of frames. Return the number of frames."""
    names: list[str] = []
    frames, room = iter(frames), 2**20
    with replacing(path) as aside:
        with lmdb.open(os.fspath(aside), subdir=False, lock=False, sync=False, map_size=room, mode=0o666) as database:
            # A transaction is held in memory, so keep each small.
            while chunk := list(itertools.islice(frames, 100)):
                written = list(map(records.write_graph, chunk))
                room += sum(2 * len(record) + 2**16 for record in written) // 2**20 * 2**20 + 2**20
                database.set_mapsize(room)
                with database.begin(write=True) as transaction:
                    for frame, record in zip(chunk, written, strict=True):
                        transaction.put(b"%d" % len(names), record)
                        names.append(f"random{frame['sid']},frame{frame['fid']}\n")
            with database.begin(write=True) as transaction:
                transaction.put(b"length", pickle.dumps(len(names), 3))
            used = (database.info()["last_pgno"] + 1) * database.stat()["psize"]
        os.truncate(aside, used)
        write_text(frame_list(path), "".join(names))
    return len(names)
