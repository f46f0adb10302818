"""Exchanges between ranks, over torch.distributed or MPI. All are built on an in-place sum and a broadcast."""

import contextlib
import faulthandler
import pickle
import sys
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mlhpc.cluster.rank_env import Placement
from mlhpc.core.config.settings import Timeouts
from mlhpc.core.distributed.watchdog import LostContact, Watchdog
from mlhpc.errors import InputError


class Group:
    """Ranks that exchange tensors. This base class is a lone rank."""

    def __init__(self, watchdog: Watchdog | None = None, device: torch.device | None = None) -> None:
        self.rank, self.size = 0, 1
        self.device = device or torch.device("cpu")
        self._watchdog = watchdog

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Mark a wait for other ranks, so that a hang is blamed on those that are elsewhere."""
        if self._watchdog is None or self.size == 1:
            yield
            return
        self._watchdog.waiting = True
        try:
            yield
        except RuntimeError as error:  # mpi4py's errors are among these
            raise LostContact(str(error).strip().partition("\n")[0]) from error
        self._watchdog.waiting = False
        self._watchdog.progress()

    def sum_(self, tensor: Tensor) -> Tensor:
        """Replace a contiguous tensor on `device` by its sum over the ranks."""
        return tensor

    def broadcast_(self, tensor: Tensor) -> Tensor:
        """Replace a contiguous tensor on `device` by rank 0's."""
        return tensor

    def split(self, size: int) -> "Group":
        """The group of `size` consecutive ranks that this one is in. All ranks call it."""
        return self

    def close(self) -> None:
        pass

    def read(self, tensor: Tensor) -> Any:
        """The outcome of an exchange as Python numbers. On a GPU this is where the wait happens."""
        with self.waiting():
            return tensor.tolist()

    def count(self, flag: bool) -> int:
        """How many ranks raise the flag. Also a barrier."""
        # Kept, since torch 2.4 deadlocks in ending a group while one of Gloo's threads has the last reference.
        self._votes = torch.tensor(float(flag), device=self.device)
        return int(self.read(self.sum_(self._votes)))

    def barrier(self) -> None:
        self.count(True)

    def broadcast_object(self, value: Any) -> Any:
        if self.size == 1:
            return value
        packed = bytearray(pickle.dumps(value) if self.rank == 0 else b"")
        length = self.read(self.broadcast_(torch.tensor(len(packed), device=self.device)))
        buffer = torch.frombuffer(packed or bytearray(length), dtype=torch.uint8).to(self.device)
        self.broadcast_(buffer)
        return value if self.rank == 0 else pickle.loads(buffer.cpu().numpy().data)


class TorchGroup(Group):
    def __init__(self, handle: Any, watchdog: Watchdog, device: torch.device, timeout: timedelta) -> None:
        super().__init__(watchdog, device)
        self.rank, self.size = dist.get_rank(handle), dist.get_world_size(handle)
        self._handle, self._timeout = handle, timeout

    def sum_(self, tensor: Tensor) -> Tensor:
        with self.waiting():
            dist.all_reduce(tensor, group=self._handle)
        return tensor

    def broadcast_(self, tensor: Tensor) -> Tensor:
        with self.waiting():
            dist.broadcast(tensor, dist.get_global_rank(self._handle, 0), group=self._handle)
        return tensor

    def split(self, size: int) -> Group:
        assert self._watchdog is not None
        if size == self.size:
            return self
        with self.waiting():
            starts = range(0, self.size, size)
            handles = [dist.new_group(list(range(start, start + size)), self._timeout) for start in starts]
        return TorchGroup(handles[self.rank // size], self._watchdog, self.device, self._timeout)

    def close(self) -> None:
        dist.destroy_process_group()


class MpiGroup(Group):
    """GPU tensors pass through the host, since a site's MPI need not know of CUDA."""

    def __init__(self, communicator: Any, watchdog: Watchdog, device: torch.device) -> None:
        super().__init__(watchdog, device)
        self.rank, self.size = communicator.Get_rank(), communicator.Get_size()
        self._communicator = communicator

    @contextlib.contextmanager
    def _on_host(self, tensor: Tensor) -> Iterator[Any]:
        host = tensor.detach().cpu()
        with self.waiting():
            yield host.view(-1).numpy()
        if tensor.device != host.device:
            tensor.copy_(host)

    def sum_(self, tensor: Tensor) -> Tensor:
        from mpi4py import MPI

        with self._on_host(tensor) as array:
            self._communicator.Allreduce(MPI.IN_PLACE, array)
        return tensor

    def broadcast_(self, tensor: Tensor) -> Tensor:
        with self._on_host(tensor) as array:
            self._communicator.Bcast(array)
        return tensor

    def split(self, size: int) -> Group:
        assert self._watchdog is not None
        with self.waiting():
            return MpiGroup(self._communicator.Split(self.rank // size, self.rank), self._watchdog, self.device)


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
    watchdog.waiting = True
    try:
        dist.init_process_group(backend, store=store, rank=place.rank, world_size=place.size, timeout=timeout)
    except RuntimeError as error:
        raise LostContact(str(error).strip().partition("\n")[0]) from error
    return TorchGroup(dist.group.WORLD, watchdog, device, timeout)
