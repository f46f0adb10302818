"""The ring of shared slots that workers write batches into, and the layout of a batch in its slots."""

import mmap
import weakref
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from mlhpc.core.data.source import SampleSpec

Batch = dict[str, Tensor]
_ALIGNMENT = 64  # bytes, as in torch's own allocator


def aligned(size: int, multiple: int = _ALIGNMENT) -> int:
    return -(-size // multiple) * multiple


class Placed(NamedTuple):
    """Where a tensor lies in a batch's block of slots."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int  # bytes
    elements: int

    def tensor(self, block: np.ndarray) -> Tensor:
        """Return the tensor, which keeps `block` alive. Its storage is its own, so no two of a batch are aliases."""
        if not self.elements:
            return torch.empty(self.shape, dtype=self.dtype)
        tensor = torch.frombuffer(block, dtype=self.dtype, count=self.elements, offset=self.offset)
        return tensor.as_strided_(self.shape, self.strides)


def arrange(batch: dict[str, Any], room: float) -> tuple[dict[str, Placed], int]:
    """Return places for the plain tensors that fit into `room` bytes, and the bytes that all of them would need."""
    places, needed = {}, 0
    for name, value in batch.items():
        if type(value) is Tensor and value.layout is torch.strided and not (value.requires_grad or value.is_nested):
            if needed + value.nbytes <= room:
                dense = value if value.is_contiguous() else torch.empty_like(value)  # which keeps channels last
                places[name] = Placed(value.dtype, tuple(value.shape), dense.stride(), needed, value.numel())
            needed += aligned(value.nbytes)
    return places, needed


def empty_stack(spec: SampleSpec, count: int, device: torch.device | str) -> Batch:
    """Return tensors for `count` samples."""
    return {
        name: torch.empty((count, *shape), dtype=torch.from_numpy(np.empty(0, kind)).dtype, device=device)
        for name, (kind, shape) in spec.items()
    }


class Lease(Protocol):
    """Tells when a delivered batch has let go of its slots. A GPU's event is one."""

    def query(self) -> bool: ...

    def synchronize(self) -> None: ...


class WhileReferenced:
    """The lease of a batch that is used in place. It ends when the last tensor on its block is gone."""

    def __init__(self, block: np.ndarray) -> None:
        self._block = weakref.ref(block)

    def query(self) -> bool:
        return self._block() is None

    def synchronize(self) -> None:
        """Return at once, since only the caller can drop the batch."""


class Ring:
    """Equal slots in one shared mapping, which forked workers inherit. A batch takes one slot, or several in a row.

    The mapping has no name, so it does not count against /dev/shm, and it is gone however its processes end.
    """

    def __init__(self, slots: int, slot_bytes: int) -> None:
        self.slots, self.slot_bytes = slots, slot_bytes
        self.memory = np.frombuffer(mmap.mmap(-1, slots * slot_bytes), np.uint8)
        self._taken = bytearray(slots)
        self._leases: dict[range, Lease] = {}

    def touch(self) -> None:
        """Map every page into this process, so that no page fault falls on the clock."""
        self.memory[:: mmap.PAGESIZE].max()

    def block(self, slots: range) -> np.ndarray:
        return self.memory[slots.start * self.slot_bytes : slots.stop * self.slot_bytes]

    def reserve(self, count: int) -> range | None:
        """Take this many free slots in a row, if there are any."""
        first = self._taken.find(bytes(count))
        if first < 0:
            return None
        self._taken[first : first + count] = bytes([1]) * count
        return range(first, first + count)

    def reclaim(self) -> None:
        """Release the slots whose leases have ended."""
        for slots in [slots for slots, lease in self._leases.items() if lease.query()]:
            del self._leases[slots]
            self.release(slots)

    def release(self, slots: range) -> None:
        self._taken[slots.start : slots.stop] = bytes(len(slots))

    def lend(self, slots: range, lease: Lease) -> None:
        self._leases[slots] = lease

    @property
    def lent(self) -> int:
        return sum(map(len, self._leases))

    def wait_for_leases(self) -> None:
        for lease in self._leases.values():
            lease.synchronize()
        self.reclaim()
