"""Copies batches from the host to a GPU."""

import contextlib

import numpy as np
import torch

from mlhpc.core.config.settings import GpuSettings
from mlhpc.core.data.loading.ring import Batch, Lease
from mlhpc.core.distributed.device import Hardware
from mlhpc.errors import InputError
from mlhpc.utils.text import byte_size

PLAIN_PATH = "set gpu.pin_memory=false for plain, blocking copies"
_PORTABLE = 1  # pinned for every context of the process


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested


class Transfer:
    """Copies batches on a stream of their own. The host runs ahead, so a copy overlaps the previous step."""

    def __init__(self, hardware: Hardware, settings: GpuSettings) -> None:
        self._hardware, self._module, self._is_plain = hardware, hardware.module, not settings.pin_memory
        self._stream = self._module.Stream() if settings.pin_memory and settings.side_stream else None
        self._pinned: int | None = None

    def pin(self, memory: np.ndarray) -> None:
        """Lock memory in place for the GPU to read. Where torch cannot, the driver stages each copy itself."""
        if self._is_plain or not hasattr(self._module, "cudart"):
            return
        if code := int(self._module.cudart().cudaHostRegister(memory.ctypes.data, memory.nbytes, _PORTABLE)):
            raise InputError(
                f"cannot pin {byte_size(memory.nbytes)} of memory for the loader (the driver's error is {code}); "
                f"raise `ulimit -l`, lower data.prefetch_bytes, or {PLAIN_PATH}"
            )
        self._pinned = memory.ctypes.data

    def copy(self, batch: Batch) -> tuple[Batch, Lease]:
        """Return the batch on the device, and the event after which its host memory may be reused."""
        device = self._hardware.device
        # Only a dense tensor can record a second stream, so a plug-in's sparse ones keep their batch on the first.
        is_aside = self._stream is not None and all(map(_is_dense, batch.values()))
        with self._module.stream(self._stream) if is_aside else contextlib.nullcontext():
            moved = {name: tensor.to(device, non_blocking=not self._is_plain) for name, tensor in batch.items()}
            copied = self._hardware.record_event()
        if is_aside:
            computing = self._module.current_stream()
            computing.wait_event(copied)
            for tensor in moved.values():
                tensor.record_stream(computing)  # or the next copy could get this memory while a step still reads it
        return moved, copied

    def close(self) -> None:
        if self._pinned is not None:
            self._module.cudart().cudaHostUnregister(self._pinned)
            self._pinned = None
