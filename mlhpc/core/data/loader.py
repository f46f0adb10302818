"""Reading batches, in other processes where there are cores for them, and moving them to the device."""

import contextlib
import multiprocessing
import os
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from mlhpc.core.data.source import Sample, Source
from mlhpc.core.distributed.device import Hardware
from mlhpc.errors import MlhpcError
from mlhpc.utils.parallel import die_with

Batch = dict[str, torch.Tensor]
_Request = tuple[int, list[int]]  # (which source, which of its samples)


class _Batches(Dataset[Any]):
    def __init__(self, sources: Sequence[Source], collate: Callable[[Sequence[Sample]], Batch]) -> None:
        self._sources, self._collate = sources, collate

    def __getitem__(self, request: _Request) -> Batch | MlhpcError:
        source, indices = request
        try:
            return self._collate([self._sources[source].read(index) for index in indices]) if indices else {}
        except MlhpcError as error:
            return error  # raised, it would come back wrapped in the worker's traceback


def _as_it_is(batch: Any) -> Any:
    return batch


class Loader:
    """One pool of workers for all splits. It starts at once, off the clock, and reads nothing until asked."""

    def __init__(
        self, sources: Sequence[Source], collate: Callable[[Sequence[Sample]], Batch], hardware: Hardware
    ) -> None:
        self.wait_seconds = 0.0  # spent waiting for data in the latest pass
        self._sources, self._device = list(sources), hardware.device
        self._stream = torch.cuda.Stream() if hardware.side_stream else None
        self._requests: list[_Request] = []
        others, parent = set(multiprocessing.active_children()), os.getpid()
        with warnings.catch_warnings():
            warnings.simplefilter(
                "ignore"
            )  # about more workers than cores, which a user may well want for slow storage
            self._loader = DataLoader(
                _Batches(sources, collate),
                batch_size=None,
                sampler=self._requests,
                collate_fn=_as_it_is,
                num_workers=hardware.workers,
                persistent_workers=hardware.workers > 0,
                multiprocessing_context="fork" if hardware.workers else None,  # a spawned one would start MPI again
                worker_init_fn=lambda _: die_with(parent),
                pin_memory=hardware.on_gpu,
            )
            self._pass = iter(self._loader)
        self._workers = set(multiprocessing.active_children()) - others

    def batches(self, source: Source, batches: Sequence[list[int]]) -> Iterator[Batch]:
        """The given batches in order. One without samples comes as an empty dictionary."""
        which = self._sources.index(source)
        self._requests[:] = [(which, indices) for indices in batches]
        self.wait_seconds, asked = 0.0, time.perf_counter()
        for batch in self._loader:
            if isinstance(batch, MlhpcError):
                raise batch
            self.wait_seconds += time.perf_counter() - asked
            yield self._on_device(batch)
            asked = time.perf_counter()

    def _on_device(self, batch: Batch) -> Batch:
        """The host runs ahead of the GPU, so on a stream of its own this copy overlaps the step before."""
        with contextlib.nullcontext() if self._stream is None else torch.cuda.stream(self._stream):
            moved = {name: tensor.to(self._device, non_blocking=True) for name, tensor in batch.items()}
        if self._stream is not None:
            torch.cuda.current_stream().wait_stream(self._stream)
            for tensor in moved.values():
                tensor.record_stream(torch.cuda.current_stream())
        return moved

    def close(self) -> None:
        if self._workers:
            self._pass._shutdown_workers()  # type: ignore[attr-defined]
        for worker in self._workers:
            worker.kill()  # one that is stuck would ignore torch's SIGTERM
