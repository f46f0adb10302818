"""A forked process that answers requests in order, and is named when it dies, freezes or hangs.

Messages are pickles behind their length, on plain pipes. `multiprocessing.Pipe` costs the training process twice as
much, has no deadline within a message, and would move every tensor to a new file in /dev/shm.
"""

import gc
import multiprocessing
import os
import pickle
import select
import traceback
from collections.abc import Callable
from typing import Any

import psutil
import torch

from mlhpc.core.config.settings import Timeouts
from mlhpc.core.distributed.allocator import keep_freed_memory
from mlhpc.errors import MlhpcError, RunError
from mlhpc.utils.parallel import die_with
from mlhpc.utils.process import ending

TICK_SECONDS = 0.25
_HEADER_BYTES = 8


def _framed(message: Any) -> bytes:
    pickled = b"" if message is None else pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return len(pickled).to_bytes(_HEADER_BYTES, "little") + pickled


def _read_message(read: Callable[[int], bytes]) -> Any:
    length = int.from_bytes(read(_HEADER_BYTES), "little")
    return pickle.loads(read(length)) if length else None


def _framed_reply(name: str, answer: Callable[[Any], Any], request: Any) -> bytes:
    try:
        return _framed(answer(request))
    except MlhpcError as error:
        return _framed(error)
    except Exception as error:  # a plug-in's code may raise anything
        traceback.print_exc()
        summary = str(error).strip().partition("\n")[0]
        return _framed(RunError(f"{name} failed: {type(error).__name__}: {summary}"))


def _serve(name: str, answer: Callable[[Any], Any], requests: int, replies: int, parent: int) -> None:
    die_with(parent)
    gc.freeze()  # the collector would copy the parent's pages, and free its GPU tensors
    torch.set_num_threads(1)
    keep_freed_memory()
    with open(requests, "rb") as incoming, open(replies, "wb") as outgoing:
        while True:  # until it is killed: it has inherited the other ends of its pipes, which so never close
            outgoing.write(_framed_reply(name, answer, _read_message(incoming.read)))
            outgoing.flush()


class Worker:
    """A forked child process. A spawned one would start MPI again, and could not see the ring."""

    def __init__(self, name: str, answer: Callable[[Any], Any], timeouts: Timeouts) -> None:
        (its_requests, self._requests), (self.replies, its_replies) = os.pipe(), os.pipe()
        arguments = (name, answer, its_requests, its_replies, os.getpid())
        self._process = multiprocessing.get_context("fork").Process(target=_serve, args=arguments, daemon=True)
        self._process.start()
        for theirs, ours in ((its_requests, self._requests), (its_replies, self.replies)):
            os.close(theirs)
            os.set_blocking(ours, False)
        self._name, self._timeouts, self._frozen_ticks = f"{name} (process {self._process.pid})", timeouts, 0

    def send(self, request: Any) -> None:
        rest = memoryview(_framed(request))
        while rest:
            try:
                rest = rest[os.write(self._requests, rest) :]
            except BlockingIOError:
                self._wait(self._requests, select.POLLOUT)
            except BrokenPipeError:
                raise self._death() from None

    def receive(self) -> Any:
        """Wait for the next reply. A request that failed has its `MlhpcError` as the reply."""
        self._frozen_ticks = 0
        return _read_message(self._read)

    def result(self) -> Any:
        """Wait for the next reply, and raise it if it is an error."""
        reply = self.receive()
        if isinstance(reply, MlhpcError):
            raise reply
        return reply

    def _read(self, length: int) -> bytes:
        parts = []
        while length:
            try:
                parts.append(os.read(self.replies, min(length, 2**16)))
            except BlockingIOError:
                self._wait(self.replies, select.POLLIN)
                continue
            if not parts[-1]:
                raise self._death()
            length -= len(parts[-1])
        return b"".join(parts)

    def _wait(self, pipe: int, event: int) -> None:
        poller, ticks = select.poll(), 0
        poller.register(pipe, event)
        while not poller.poll(1000 * TICK_SECONDS):
            ticks += 1
            self.check(ticks)

    def check(self, ticks: int, task: str = "") -> None:
        """Raise if a reply that has been awaited for this many ticks is overdue. A suspended job counts no ticks."""
        if not self._process.is_alive():
            raise self._death()
        is_frozen = psutil.Process(self._process.pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
        self._frozen_ticks = self._frozen_ticks + 1 if is_frozen else 0
        waited, frozen = ticks * TICK_SECONDS, self._frozen_ticks * TICK_SECONDS
        is_late = waited >= self._timeouts.part_of_stall
        if is_frozen and (is_late or frozen >= self._timeouts.silence):
            raise RunError(f"{self._name} is frozen, and gave no sign of life for {frozen:g} s")
        if is_late:
            raise RunError(f"{self._name} gave no answer {task or 'at all'} in {waited:g} s (most of timeout.stall)")

    def _death(self) -> RunError:
        self._process.join(2)
        if self._process.exitcode is None:
            return RunError(f"{self._name} can no longer be reached")
        return RunError(f"{self._name} {ending(self._process.exitcode)}; if memory ran out, lower data.workers")

    def close(self) -> None:
        self._process.kill()
        self._process.join(1)  # one that hangs in a file system cannot be waited for
        os.close(self._requests)
        os.close(self.replies)
