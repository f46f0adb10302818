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
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, NamedTuple, NoReturn

import psutil

from mlhpc.core.config.settings import Timeouts
from mlhpc.core.distributed.device import has_completed
from mlhpc.core.distributed.rendezvous import Rendezvous, heartbeat_key, host_of
from mlhpc.core.distributed.roster import name_ranks
from mlhpc.errors import MlhpcError, RunError, with_status
from mlhpc.rules import INIT_MINUTES

_HEARTBEATS_PER_SECOND = 500  # of all ranks together. Each takes four requests to the store
_FEWEST_TICKS = 4  # in any deadline, since ranks do not tick in step


class LostContact(RunError):
    """A collective broke off, so the cause is on another rank."""


class Heartbeat(NamedTuple):
    tick: int
    reached: int  # how many collectives the rank's device has come to
    busy: bool  # the rank waits neither for other ranks nor for its own device


def heartbeat_period(size: int) -> float:
    return max(0.5, size / _HEARTBEATS_PER_SECOND)


def stuck_ranks(heartbeats: Sequence[Heartbeat]) -> list[int]:
    """Return the ranks that the others are waiting for, given every rank's heartbeat.

    What a host is doing says little on a GPU: a healthy rank blocks outside any collective once its launch queue is
    full, and one whose GPU hangs blocks inside one. So the devices that are furthest behind are blamed first.
    """
    least = min(beat.reached for beat in heartbeats)
    behind = [rank for rank, beat in enumerate(heartbeats) if beat.reached == least]
    busy = [rank for rank in behind if heartbeats[rank].busy]
    return behind if len(behind) < len(heartbeats) and not busy else busy


def leave(error: MlhpcError, rank: int) -> NoReturn:
    """Exit at once, without the libraries' exit handlers, which wait for ranks that are gone."""
    try:
        sys.stderr.write(f"mlhpc: error: {error} [rank {rank} exits]\n")
        sys.stderr.flush()
        for child in multiprocessing.active_children():
            child.kill()
    finally:
        os._exit(error.exit_status)


def _processor_seconds() -> float:
    """Return the CPU time of this process and of all that it has started, such as a compiler's workers."""
    total = 0.0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])
    return total


class Watchdog:
    def __init__(self, joined: Rendezvous, rank: int, timeouts: Timeouts) -> None:
        self.on_failure: Callable[[MlhpcError], None] = lambda error: None
        self.waiting = False  # for other ranks
        self.total_progress = 0  # of all ranks
        self._roster, self._rank = joined.roster, rank
        self._period = heartbeat_period(joined.roster.size)
        self.silence = max(timeouts.silence, _FEWEST_TICKS * self._period)
        self._stall = max(timeouts.stall, _FEWEST_TICKS * self._period)
        self._store = joined.heartbeat_store
        self._store.set_timeout(timedelta(seconds=self.silence))
        self._ticks = self._progress = self._unanswered = 0
        self._issued = self._reached = 0  # collectives, by the host and by the device
        self._events: deque[tuple[int, Any]] = deque()
        self._trouble: MlhpcError | None = None
        self._closing, self._ending = threading.Event(), threading.Lock()
        self._heart = threading.Thread(target=self._keep_beating, name="heartbeat", daemon=True)
        self._heart.start()
        threading.Thread(target=self._watch_store, name="watchdog", daemon=True).start()
        if self._roster.node[rank].device != "cpu":
            threading.Thread(target=self._watch_device, name="device watch", daemon=True).start()

    def progress(self) -> None:
        self._progress += 1

    def begin_collective(self, event: Any) -> None:
        """Count a collective. `event` completes when the GPU comes to it, and is None on a CPU."""
        self._issued += 1
        if event is None:
            self._reached = self._issued
        else:
            self._events.append((self._issued, event))

    @contextlib.contextmanager
    def computing(self) -> Iterator[None]:
        """Count the use of the processor as progress, for work such as compiling that cannot report any."""
        done = threading.Event()

        def watch() -> None:
            period = min(5.0, self._stall / 4)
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
            error = with_status(error.exit_status, f"{self._name([self._rank])}: {error}")
        self._trouble = error
        while True:  # the threads have deadlines
            time.sleep(60)

    def close(self) -> None:
        """Stop watching. Rank 0 waits for the others to do so, since the store may go with it."""
        self._closing.set()
        self._heart.join(self.silence)
        deadline = time.monotonic() + self.silence
        try:
            left = self._store.add("left", 1)
            while self._rank == 0 and left < self._roster.size and time.monotonic() < deadline:
                time.sleep(0.01)
                left = self._store.add("left", 0)
        except RuntimeError:
            pass  # the run is complete, whoever has gone

    def _host_of(self, rank: int) -> str:
        """Return a rank's host. Rank 0's and this rank's are known without the store, which may be gone."""
        if rank in self._roster.node:
            return self._roster.node[rank].host
        return host_of(self._store, rank) if rank else self._roster.root_host

    def _name(self, ranks: Sequence[int]) -> str:
        return name_ranks(ranks, self._host_of)

    def _silent(self, rank: int) -> RunError:
        return RunError(f"{self._name([rank])} gave no sign of life for {self.silence:g} s (timeout.silence)")

    def _beat(self) -> None:
        self._ticks += 1
        beat = Heartbeat(self._ticks, self._reached, busy=not self.waiting and self._reached == self._issued)
        self._store.set(heartbeat_key(self._rank), json.dumps(beat))
        self._unanswered = 0

    def _keep_beating(self) -> None:
        store, neighbour = self._store, (self._rank + 1) % self._roster.size
        silent = stalled = reported = 0
        heard = b""
        try:
            while not self._closing.wait(self._period):
                self._beat()
                beat, progress = store.get(heartbeat_key(neighbour)), self._progress
                new_total = store.add("progress", progress - reported)
                silent = silent + 1 if beat == heard else 0
                stalled = stalled + 1 if new_total == self.total_progress else 0
                heard, reported, self.total_progress = beat, progress, new_total

                if own_trouble := self._own_trouble():
                    self._publish(own_trouble)
                elif silent * self._period >= self.silence:
                    self._publish(self._silent(neighbour))
                elif (self._trouble or stalled * self._period >= self._stall) and store.add("inquiry", 1) == 1:
                    self._publish(self._find_cause())
                if store.check(["verdict"]):
                    self._end(with_status(*json.loads(store.get("verdict"))))
        except RuntimeError:
            if not self._closing.is_set():
                self._end(self._own_trouble() or RunError(f"{self._name([0])} died, or can no longer be reached"))

    def _watch_store(self) -> None:
        """End the rank if the heartbeat thread is blocked, since a request to a frozen store never returns."""
        while not self._closing.wait(self._period):
            self._unanswered += 1
            if self._unanswered * self._period > self.silence + self._period:
                self._end(self._own_trouble() or self._silent(0))

    def _watch_device(self) -> None:
        """Follow the GPU through the collectives. A broken driver may block here, so this has a thread to itself."""
        with contextlib.suppress(RuntimeError):  # after a device error the count stands still, which is the truth
            while not self._closing.wait(0.5):
                while self._events and has_completed(self._events[0][1]):
                    self._reached = self._events.popleft()[0]

    def _own_trouble(self) -> MlhpcError | None:
        return None if isinstance(self._trouble, LostContact) else self._trouble

    def _find_cause(self) -> MlhpcError:
        """Watch every rank's heartbeat for a few ticks, to name those that are dead or stuck. One rank does this."""
        keys = [heartbeat_key(rank) for rank in range(self._roster.size)]
        before = self._store.multi_get(keys)
        for _ in range(_FEWEST_TICKS + 1):
            time.sleep(self._period)
            self._beat()
        after = self._store.multi_get(keys)
        if dead := [rank for rank, beat in enumerate(after) if beat == before[rank]]:
            return RunError(f"{self._name(dead)} died, or can no longer be reached")
        if self._trouble is not None:
            return RunError(
                f"all ranks are alive, but a collective failed on {self._name([self._rank])}: {self._trouble}"
            )
        stuck = stuck_ranks([Heartbeat(*json.loads(beat)) for beat in after])
        where = f"stuck: {self._name(stuck)}" if stuck else "all ranks are waiting for the network"
        return RunError(f"no progress for {self._stall:g} s (timeout.stall); {where}")

    def _publish(self, error: MlhpcError) -> None:
        self._store.compare_set("verdict", "", json.dumps([error.exit_status, str(error)]))

    def _end(self, error: MlhpcError) -> NoReturn:
        self._ending.acquire()
        # Recording the failure may hang on the very file system that caused it.
        recorder = threading.Thread(target=self.on_failure, args=(error,), daemon=True)
        recorder.start()
        recorder.join(10)
        # Launchers kill all ranks once one has exited: give the others time to read the verdict and record it.
        time.sleep(3 * self._period)
        leave(error, self._rank)
