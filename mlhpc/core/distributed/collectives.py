"""Collective operations over torch.distributed or MPI."""

import contextlib
import faulthandler
import os
import pickle
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from mlhpc.cluster.rank_env import Placement
from mlhpc.core.config.settings import Timeouts
from mlhpc.core.distributed.device import Span, device_module, is_gpu, moment
from mlhpc.core.distributed.watchdog import LostContact, Watchdog
from mlhpc.errors import InputError

Reduction = Literal["sum", "max"]
_ASYNC_ERRORS = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
# With these on, torch aborts a rank after an error of its GPU, and one that waits 8 minutes inside a blocked driver.
_OTHER_ABORTS = ("TORCH_NCCL_RETHROW_CUDA_ERRORS", "TORCH_NCCL_ENABLE_MONITORING")
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # torch has renamed it


def _lost_contact(error: RuntimeError) -> LostContact:
    first, *rest = str(error).strip().splitlines() or [type(error).__name__]
    if "Last error:" in rest[:-1]:  # NCCL gives the cause last
        return LostContact(f"{first}: {rest[-1]}")
    return LostContact(first)


@dataclass
class Stopwatch:
    """While it has a list, each collective adds its beginning and its end to that."""

    spans: list[Span] | None = None


class Group:
    """A set of ranks, all of which must call the same collectives in the same order. This base class is a lone rank.

    Tensors must be contiguous and on `device`.
    """

    def __init__(self, watchdog: Watchdog | None = None, device: torch.device | None = None) -> None:
        self.rank, self.size = 0, 1
        self.device = device or torch.device("cpu")
        self.process_group: Any = None  # torch's own handle, for its functional collectives; None under MPI
        self.stopwatch = Stopwatch()  # shared with the groups that are split from this one
        self._watchdog = watchdog

    def all_reduce(self, tensor: Tensor, op: Reduction = "sum") -> Tensor:
        """Replace the tensor by its sum, or its maximum, over the ranks, and return it."""
        return tensor

    def all_gather(self, tensor: Tensor) -> Tensor:
        """Return every rank's tensor, stacked along a new first dimension. Their shapes must be equal."""
        return tensor.unsqueeze(0).clone()

    def broadcast(self, tensor: Tensor) -> Tensor:
        """Replace the tensor by rank 0's, and return it."""
        return tensor

    def barrier(self) -> None:
        self.count(True)

    def count(self, flag: bool) -> int:
        """Return how many ranks passed a true flag. This is also a barrier."""
        # Kept, since torch 2.4 deadlocks in ending a group while one of Gloo's threads has the last reference.
        self._votes = torch.tensor(float(flag), device=self.device)
        return int(self.read(self.all_reduce(self._votes)))

    def broadcast_object(self, value: Any) -> Any:
        if self.size == 1:
            return value
        packed = pickle.dumps(value) if self.rank == 0 else b""
        length = self.read(self.broadcast(torch.tensor(len(packed), device=self.device)))
        received = self._to_host(self.broadcast(self._padded(packed, length)))
        return value if self.rank == 0 else pickle.loads(received)

    def all_gather_object(self, value: Any) -> list[Any]:
        """Return every rank's value, in rank order."""
        packed = pickle.dumps(value)
        longest = self.read(self.all_reduce(torch.tensor(len(packed), device=self.device), "max"))
        rows = self._to_host(self.all_gather(self._padded(packed, longest)))
        return [pickle.loads(row) for row in rows]  # pickle ignores the padding

    def first_object(self, value: Any) -> Any:
        """Return the value of the lowest rank whose value is not None, without gathering those of the others."""
        claim = -self.size if value is None else -self.rank
        owner = -self.read(self.all_reduce(torch.tensor(claim, device=self.device), "max"))
        packed = pickle.dumps(value) if self.rank == owner else b""
        length = self.read(self.all_reduce(torch.tensor(len(packed), device=self.device), "max"))
        if not length:
            return None
        return pickle.loads(self._to_host(self.all_reduce(self._padded(packed, length), "max")))

    def split(self, size: int) -> "Group":
        """Divide the ranks into groups of `size` consecutive ones, and return this rank's."""
        return self

    def close(self) -> None:
        pass

    def read(self, tensor: Tensor) -> Any:
        """Return a collective's result as Python numbers. On a GPU, this is where the host waits for it."""
        with self.waiting():
            return tensor.tolist()

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Mark a wait for other ranks, so that the watchdog does not blame a hang on this one."""
        if self._watchdog is None or self.size == 1:
            yield
            return
        self._watchdog.waiting = True
        try:
            yield
        except RuntimeError as error:  # mpi4py's errors are among these
            raise _lost_contact(error) from error
        self._watchdog.waiting = False
        self._watchdog.progress()

    @contextlib.contextmanager
    def _collective(self) -> Iterator[None]:
        self._mark_arrival()
        spans = self.stopwatch.spans
        began = None if spans is None else moment(self.device)
        with self.waiting():
            yield
        if spans is not None:
            spans.append((began, moment(self.device)))

    def _mark_arrival(self) -> None:
        """Let the watchdog see when the device comes to the next collective, so that it can tell who holds it up."""
        if self._watchdog is None:
            return
        event = None
        if is_gpu(self.device):
            module = device_module(self.device)
            if getattr(module, "is_current_stream_capturing", bool)():
                return  # an event in a graph cannot be queried
            event = module.Event()
            event.record()
        self._watchdog.begin_collective(event)

    def _padded(self, packed: bytes, length: int) -> Tensor:
        return torch.frombuffer(bytearray(packed.ljust(length, b"\0")), dtype=torch.uint8).to(self.device)

    def _to_host(self, tensor: Tensor) -> Any:
        with self.waiting():
            return tensor.cpu().numpy()


class TorchGroup(Group):
    def __init__(self, process_group: Any, watchdog: Watchdog | None, device: torch.device, timeout: timedelta) -> None:
        super().__init__(watchdog, device)
        self.rank, self.size = dist.get_rank(process_group), dist.get_world_size(process_group)
        self.process_group, self._timeout = process_group, timeout
        self._parts: dict[int, Group] = {}  # by size. torch 2.4 cannot make the same group twice

    def all_reduce(self, tensor: Tensor, op: Reduction = "sum") -> Tensor:
        with self._collective():
            dist.all_reduce(tensor, dist.ReduceOp.SUM if op == "sum" else dist.ReduceOp.MAX, self.process_group)
        return tensor

    def all_gather(self, tensor: Tensor) -> Tensor:
        gathered = tensor.new_empty((self.size, *tensor.shape))
        with self._collective():
            _all_gather(gathered.view(-1), tensor.view(-1), self.process_group)
        return gathered

    def broadcast(self, tensor: Tensor) -> Tensor:
        with self._collective():
            dist.broadcast(tensor, dist.get_global_rank(self.process_group, 0), self.process_group)
        return tensor

    def split(self, size: int) -> Group:
        if size == self.size:
            return self
        if size not in self._parts:
            first = dist.get_rank() - self.rank % size
            with self.waiting():  # only the members take part, so that a rank makes one group and not all of them
                handle = dist.new_group(list(range(first, first + size)), self._timeout, use_local_synchronization=True)
            self._parts[size] = TorchGroup(handle, self._watchdog, self.device, self._timeout)
            self._parts[size].stopwatch = self.stopwatch
        return self._parts[size]

    def close(self) -> None:
        dist.destroy_process_group()


class MpiGroup(Group):
    """A group over MPI. GPU tensors pass through the host, since a site's MPI may not be GPU-aware."""

    def __init__(self, communicator: Any, watchdog: Watchdog | None, device: torch.device) -> None:
        super().__init__(watchdog, device)
        self.rank, self.size = communicator.Get_rank(), communicator.Get_size()
        self._communicator = communicator
        self._pinned = torch.empty(0, dtype=torch.uint8)  # grows to the largest tensor, and serves them all

    @contextlib.contextmanager
    def _on_host(self, tensor: Tensor) -> Iterator[Any]:
        flat = host = tensor.detach().view(-1)
        if is_gpu(self.device):
            if len(self._pinned) < flat.nbytes:
                self._pinned = torch.empty(flat.nbytes, dtype=torch.uint8, pin_memory=True)
            host = self._pinned[: flat.nbytes].view(flat.dtype).copy_(flat)
        with self._collective():
            yield host.numpy()
        if host is not flat:
            flat.copy_(host)

    def all_reduce(self, tensor: Tensor, op: Reduction = "sum") -> Tensor:
        from mpi4py import MPI

        with self._on_host(tensor) as array:
            self._communicator.Allreduce(MPI.IN_PLACE, array, MPI.SUM if op == "sum" else MPI.MAX)
        return tensor

    def all_gather(self, tensor: Tensor) -> Tensor:
        from mpi4py import MPI

        gathered = tensor.new_empty((self.size, *tensor.shape))
        gathered[self.rank] = tensor
        with self._on_host(gathered.view(-1).view(torch.uint8)) as array:  # as bytes, since MPI has no 16-bit floats
            self._communicator.Allgather(MPI.IN_PLACE, array)
        return gathered

    def broadcast(self, tensor: Tensor) -> Tensor:
        with self._on_host(tensor.view(-1).view(torch.uint8)) as array:
            self._communicator.Bcast(array)
        return tensor

    def split(self, size: int) -> Group:
        with self.waiting():
            part = MpiGroup(self._communicator.Split(self.rank // size, self.rank), self._watchdog, self.device)
        part.stopwatch = self.stopwatch
        return part


def open_mpi(place: Placement, watchdog: Watchdog, device: torch.device, timeouts: Timeouts) -> Group:
    # MPI starts up while holding the interpreter, which silences the watchdog; this timer does not need it.
    faulthandler.dump_traceback_later(timeouts.start, exit=True, file=sys.__stderr__ or 2)
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        reason = str(error).partition("\n")[0]
        raise InputError(
            f"backend=mpi needs mpi4py and an MPI library ({reason}); install 'mlhpc[mpi]' and load the site's MPI"
        ) from None
    finally:
        faulthandler.cancel_dump_traceback_later()
    group = MpiGroup(MPI.COMM_WORLD, watchdog, device)
    if (group.size, group.rank) != (place.size, place.rank):
        raise InputError(
            f"the launcher ({place.launcher}) made this rank {place.rank} of {place.size}, but MPI sees rank "
            f"{group.rank} of {group.size}; use the mpiexec of the library that mpi4py loads, give srun that "
            "library's --mpi= option, or set backend=gloo"
        )
    return group


def open_torch(
    backend: str, place: Placement, store: dist.Store, watchdog: Watchdog, device: torch.device, timeouts: Timeouts
) -> Group:
    # The watchdog holds the deadlines: it knows whether the awaited ranks are making progress, and torch does not.
    timeout = timedelta(seconds=max(timeouts.stall, timeouts.start), days=1)
    # By default, and under torchrun, an error in NCCL aborts the process before it can write the verdict and result.
    if _ASYNC_ERRORS not in os.environ or "TORCHELASTIC_RUN_ID" in os.environ:
        os.environ[_ASYNC_ERRORS] = "0"
    for name in _OTHER_ABORTS:
        os.environ.setdefault(name, "0")
    watchdog.waiting = True
    try:
        dist.init_process_group(backend, store=store, rank=place.rank, world_size=place.size, timeout=timeout)
    except RuntimeError as error:
        raise _lost_contact(error) from error
    return TorchGroup(dist.group.WORLD, watchdog, device, timeout)
