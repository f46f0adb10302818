"""Ends every rank, with the reason, when one of them fails, dies, freezes or hangs.

A rank that waits inside NCCL, Gloo or MPI cannot be interrupted, so this works from threads of its own and leaves by
`os._exit`. Each rank writes a heartbeat to the store and reads that of the next. The first to learn of trouble
publishes a verdict, which all others adopt. Deadlines count ticks, not time, so a suspended job wakes up unharmed.
"""

import contextlib
import json
import multiprocessing
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NoReturn

import psutil
import torch.distributed as dist

from mlhpc.cluster.cpus import Member
from mlhpc.core.config.settings import Timeouts
from mlhpc.core.distributed.rendezvous import name_ranks
from mlhpc.errors import InputError, MlhpcError, RunError
from mlhpc.rules import INIT_MINUTES


class LostContact(RunError):
    """An exchange broke off, so the cause is on another rank."""


def leave(error: MlhpcError, rank: int) -> NoReturn:
    """Exit at once, without the libraries' own farewells, which wait for ranks that are gone."""
    try:
        sys.stderr.write(f"mlhpc: error: {error} [rank {rank} exits]\n")
        sys.stderr.flush()
        for child in multiprocessing.active_children():
            child.kill()
    finally:
        os._exit(error.exit_status)


def _processor_seconds() -> float:
    """Of this process and all that it has started, a compiler's workers among them."""
    total = 0.0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])
    return total


class Watchdog:
    def __init__(self, store: dist.Store, members: Sequence[Member], rank: int, timeouts: Timeouts) -> None:
        self.on_failure: Callable[[MlhpcError], None] = lambda error: None
        self.waiting = False  # for other ranks
        self.total_progress = 0  # of all ranks
        self._store, self._members, self._rank, self._timeouts = store, members, rank, timeouts
        self._period = max(0.5, len(members) / 500)  # keeps the store at 2,000 requests a second or fewer
        self._progress = 0
        self._trouble: MlhpcError | None = None
        self._unanswered = 0
        self._closing, self._ending = threading.Event(), threading.Lock()
        store.set(f"beat/{rank}", "")
        self._talker = threading.Thread(target=self._talk, name="heartbeat", daemon=True)
        self._talker.start()
        threading.Thread(target=self._watch_talker, name="watchdog", daemon=True).start()

    def progress(self) -> None:
        self._progress += 1

    @contextlib.contextmanager
    def computing(self) -> Iterator[None]:
        """Count the use of the processor as progress, for work such as compiling that cannot report any."""
        done = threading.Event()

        def watch() -> None:
            period = min(5.0, self._timeouts.stall / 4)
            before, deadline = _processor_seconds(), time.monotonic() + 60 * INIT_MINUTES["closed"]
            while not done.wait(period) and time.monotonic() < deadline:
                now = _processor_seconds()
                if now - before > period / 10 and not self.waiting:  # a wait in NCCL or MPI spins
                    self.progress()
                before = now

        threading.Thread(target=watch, name="computing", daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def fail(self, error: MlhpcError) -> NoReturn:
        """End the run on all ranks."""
        if not isinstance(error, LostContact):
            error = type(error)(f"{self._name([self._rank])}: {error}")
        self._trouble = error
        while True:  # the threads have deadlines
            time.sleep(60)

    def close(self) -> None:
        """Stop watching. Rank 0 waits for the others to do so, since the store may go with it."""
        self._closing.set()
        self._talker.join(self._timeouts.silence)
        deadline = time.monotonic() + self._timeouts.silence
        try:
            left = self._store.add("left", 1)
            while self._rank == 0 and left < len(self._members) and time.monotonic() < deadline:
                time.sleep(0.01)
                left = self._store.add("left", 0)
        except RuntimeError:
            pass  # the run is complete, whoever has gone

    def _name(self, ranks: Sequence[int]) -> str:
        return name_ranks(ranks, self._members)

    def _beat_of(self, rank: int) -> bytes:
        return self._store.get(f"beat/{rank}") if self._store.check([f"beat/{rank}"]) else b""

    def _talk(self) -> None:
        store, timeouts = self._store, self._timeouts
        neighbour = (self._rank + 1) % len(self._members)
        beats = silent = stalled = reported = 0
        heard = b""
        try:
            while not self._closing.wait(self._period):
                beats += 1
                store.set(f"beat/{self._rank}", f"{beats} {'waiting' if self.waiting else 'busy'}")
                beat, progress = self._beat_of(neighbour), self._progress
                new_total = store.add("progress", progress - reported)
                silent = silent + 1 if beat == heard else 0
                stalled = stalled + 1 if new_total == self.total_progress else 0
                heard, reported, self.total_progress, self._unanswered = beat, progress, new_total, 0

                if self._trouble is not None and not isinstance(self._trouble, LostContact):
                    self._publish(self._trouble)
                elif silent * self._period >= timeouts.silence:
                    reason = f"gave no sign of life for {timeouts.silence:g} s (timeout.silence)"
                    self._publish(RunError(f"{self._name([neighbour])} {reason}"))
                elif (self._trouble or stalled * self._period >= timeouts.stall) and store.add("roll call", 1) == 1:
                    self._publish(self._roll_call())
                if store.check(["verdict"]):
                    is_input, message = json.loads(store.get("verdict"))
                    self._end((InputError if is_input else RunError)(message))
        except RuntimeError:
            if not self._closing.is_set():
                self._end(self._own_trouble() or RunError(f"{self._name([0])} died, or can no longer be reached"))

    def _watch_talker(self) -> None:
        """A request to a frozen store never returns."""
        while not self._closing.wait(self._period):
            self._unanswered += 1
            if self._unanswered * self._period > self._timeouts.silence + self._period:
                reason = f"gave no sign of life for {self._timeouts.silence:g} s (timeout.silence)"
                self._end(self._own_trouble() or RunError(f"{self._name([0])} {reason}"))

    def _own_trouble(self) -> MlhpcError | None:
        return None if isinstance(self._trouble, LostContact) else self._trouble

    def _roll_call(self) -> MlhpcError:
        others = [rank for rank in range(len(self._members)) if rank != self._rank]
        before = [self._beat_of(rank) for rank in others]
        for tick in range(5):
            time.sleep(self._period)
            self._store.set(f"beat/{self._rank}", f"calling {tick}")
            self._unanswered = 0
        after = [self._beat_of(rank) for rank in others]
        dead = [rank for rank, first, second in zip(others, before, after, strict=True) if first == second]
        if dead:
            return RunError(f"{self._name(dead)} died, or can no longer be reached")
        if self._trouble is not None:
            return RunError(
                f"all ranks are alive, but an exchange failed on {self._name([self._rank])}: {self._trouble}"
            )
        stuck = [rank for rank, beat in zip(others, after, strict=True) if beat.endswith(b"busy")]
        stuck = sorted(stuck if self.waiting else [*stuck, self._rank])
        where = f"stuck: {self._name(stuck)}" if stuck else "all ranks are waiting for the network"
        return RunError(f"no progress for {self._timeouts.stall:g} s (timeout.stall); {where}")

    def _publish(self, error: MlhpcError) -> None:
        self._store.compare_set("verdict", "", json.dumps([isinstance(error, InputError), str(error)]))

    def _end(self, error: MlhpcError) -> NoReturn:
        self._ending.acquire()
        # Recording the failure may hang on the very file system that caused it.
        recorder = threading.Thread(target=self.on_failure, args=(error,), daemon=True)
        recorder.start()
        recorder.join(10)
        # Launchers kill all ranks once one has exited: give the others time to read the verdict and record it.
        time.sleep(3 * self._period)
        leave(error, self._rank)
