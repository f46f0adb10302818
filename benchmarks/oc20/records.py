"""OC20's records: pickled torch-geometric graphs, read and written without that library, or torch.

Reading never runs code. Each name that a record may mention maps to an inert stand-in, and the nested stream inside a
tensor, which torch would unpickle without restriction, is matched against its one known form instead.
"""

import io
import math
import pickle
import re
import struct
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from mlhpc.core.data import unpickling
from mlhpc.core.data.unpickling import BadRecord

MAX_RECORD_BYTES = 64 * 2**20  # an official one has about 90 kB
_TYPES = {"Float": "<f4", "Double": "<f8", "Half": "<f2", "Long": "<i8", "Int": "<i4", "Short": "<i2", "Char": "i1"}
_TYPES |= {"Byte": "u1", "Bool": "?"}
_MAGIC = b"\x80\x02\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19."
_STORAGE = re.compile(
    re.escape(_MAGIC) + rb".{1,200}?ctorch\n(\w+)Storage\n.{1,100}?\x80\x02\]q\x00X.{4}\d+q\x01a\.(.{8})", re.DOTALL
)


class _Holder:
    """Stands in for any admitted class, and keeps what it was given."""

    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Function:
    """Stands in for an admitted function. A record could set attributes on a plain one."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __call__(self, *arguments: Any) -> Any:
        return self._function(*arguments)

    def __setstate__(self, state: Any) -> None:
        raise BadRecord("is damaged")


def _storage(stream: bytes) -> np.ndarray:
    match = _STORAGE.match(stream)
    if match is None:
        raise BadRecord("holds something other than numbers in a tensor")
    values = np.frombuffer(stream, _TYPES[match[1].decode()], offset=match.end())
    if len(values) != int.from_bytes(match[2], "little"):
        raise BadRecord("has a tensor that is cut short")
    return values


def _tensor(storage: np.ndarray, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], *_: Any) -> np.ndarray:
    if min(offset, *shape, *strides, 0) < 0 or math.prod(shape) * storage.itemsize > MAX_RECORD_BYTES:
        raise BadRecord("has a tensor of an impossible shape")
    if 0 in shape:
        return np.empty(shape, storage.dtype)
    steps = [stride * storage.itemsize for stride in strides]
    return np.ndarray(shape, storage.dtype, storage.data, offset * storage.itemsize, steps)  # checks the bounds


def _scalar(dtype: _Holder, content: bytes) -> Any:
    if not re.fullmatch(r"[fiub][1248]", dtype.arguments[0]):
        raise BadRecord("has a value that is not a number")
    return np.frombuffer(content, dtype.arguments[0]).item()


_ADMITTED: dict[str, Any] = {
    "torch._utils._rebuild_tensor_v2": _Function(_tensor),
    "torch.storage._load_from_bytes": _Function(_storage),
    "numpy.core.multiarray.scalar": _Function(_scalar),
    "numpy._core.multiarray.scalar": _Function(_scalar),
    "_codecs.encode": _Function(lambda text, _: str.encode(text, "latin-1")),  # how protocol 2 spells bytes
    "collections.OrderedDict": _Function(dict),
    **dict.fromkeys(
        [
            "numpy.dtype",
            "numpy.ndarray",
            "numpy.core.multiarray._reconstruct",
            "numpy._core.multiarray._reconstruct",
            "torch_geometric.data.data.Data",
            "torch_geometric.data.data.DataEdgeAttr",
            "torch_geometric.data.data.DataTensorAttr",
            "torch_geometric.data.storage.GlobalStorage",
        ],
        _Holder,
    ),
}


def unpickle(record: bytes | memoryview) -> Any:
    if len(record) > MAX_RECORD_BYTES:
        raise BadRecord(f"has {len(record):,} bytes, above the limit of {MAX_RECORD_BYTES:,}")
    return unpickling.load(record, _ADMITTED)


def read_graph(record: bytes | memoryview) -> dict[str, Any]:
    """Return a graph's fields, as torch-geometric 1 or 2 stored them. Tensors become read-only arrays."""
    fields = getattr(unpickle(record), "state", None)
    if isinstance(fields, dict) and "_store" in fields:
        store = getattr(fields["_store"], "state", None)
        fields = store.get("_mapping") if isinstance(store, dict) else None
    if not isinstance(fields, dict):
        raise BadRecord("is not a graph")
    return {name: value for name, value in fields.items() if value is not None}


def _plain(value: Any) -> bytes:
    """Return the pickle opcodes of a number, a string, bytes, or a tuple of those."""
    stream = io.BytesIO()
    pickler = pickle.Pickler(stream, 3)
    pickler.fast = True  # no memo, whose numbers would clash between fragments
    pickler.dump(value)
    return stream.getvalue()[2:-1]


def _storage_stream(array: np.ndarray) -> bytes:
    kind = next(name for name, code in _TYPES.items() if array.dtype == code)
    system = {"protocol_version": 1001, "little_endian": True, "type_sizes": {"short": 2, "int": 4, "long": 4}}
    identity = [_plain("storage"), f"ctorch\n{kind}Storage\n".encode(), *map(_plain, ("0", "cpu", array.size, None))]
    parts = [_MAGIC, pickle.dumps(1001, 2), pickle.dumps(system, 2), b"\x80\x02(", *identity, b"tQ."]
    return b"".join([*parts, pickle.dumps(["0"], 2), struct.pack("<q", array.size), array.tobytes()])


def _value(value: Any) -> bytes:
    if not isinstance(value, np.ndarray):
        return _plain(value)
    strides = tuple(math.prod(value.shape[axis + 1 :]) for axis in range(value.ndim))
    storage = b"ctorch.storage\n_load_from_bytes\n" + _plain((_storage_stream(value),)) + b"R"
    layout = b"".join(map(_plain, (0, value.shape, strides, False)))
    return b"ctorch._utils\n_rebuild_tensor_v2\n(" + storage + layout + b"ccollections\nOrderedDict\n)RtR"


def write_graph(fields: Mapping[str, Any]) -> bytes:
    """Return a record in the form of the official files, which the reference's torch-geometric 1 reads."""
    entries = {**dict.fromkeys(("x", "edge_index", "edge_attr", "y", "pos", "normal", "face")), **fields}
    body = b"".join(_plain(name) + _value(value) for name, value in entries.items())
    return b"\x80\x03ctorch_geometric.data.data\nData\n)\x81}(" + body + b"ub."
