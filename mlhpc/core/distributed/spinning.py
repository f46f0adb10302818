"""Stops OpenMP's idle threads from spinning while other processes want the same cores.

Spinning between operators makes a run that has its cores to itself up to twice as fast, and two runs that share them
ten times slower, so no fixed OMP_WAIT_POLICY suits both. The policy cannot be changed once the library has loaded. But
GNU OpenMP spins only briefly whenever a process has more OpenMP threads than CPUs, so a team of threads that does
nothing turns spinning off for as long as it exists. The run's own thread count, and so its numbers, stay the same.
"""

import contextlib
import ctypes
import os
import threading
from collections.abc import Iterator
from pathlib import Path

import torch

from mlhpc.cluster import cpus

_SAMPLE_SECONDS = 0.25
_CROWDED = 0.4  # this process's threads that are waiting for a core, on average
# Spinning is tried again after a while. A short first pause keeps a passing disturbance cheap.
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.5, 16.0


def _seconds_kept_waiting() -> float:
    """Return how long this process's threads have been ready to run without a core, or 0 if that is unknown."""
    nanoseconds = 0
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with contextlib.suppress(OSError):
            nanoseconds += int(path.read_bytes().split()[1])
    return nanoseconds / 1e9


def _keep_idle_team(size: int, done: threading.Event, seconds: float) -> None:
    """Make a team of OpenMP threads, which sleeps until the thread that calls this has ended."""
    libraries = ctypes.CDLL(torch._C.__file__)  # finds the OpenMP that torch is linked with
    with contextlib.suppress(AttributeError):  # a torch without it
        libraries.GOMP_parallel(libraries.free, None, size, 0)  # each member calls free(NULL)
    done.wait(seconds)


def _watch(team_size: int, done: threading.Event) -> None:
    pause, before = _FIRST_PAUSE_SECONDS, _seconds_kept_waiting()
    while not done.wait(_SAMPLE_SECONDS):
        now = _seconds_kept_waiting()
        if now - before < _CROWDED * _SAMPLE_SECONDS:
            pause, before = _FIRST_PAUSE_SECONDS, now
            continue
        owner = threading.Thread(target=_keep_idle_team, args=(team_size, done, pause), name="idle team", daemon=True)
        owner.start()
        owner.join()
        pause, before = min(4 * pause, _LONGEST_PAUSE_SECONDS), _seconds_kept_waiting()


@contextlib.contextmanager
def only_on_free_cores(threads: int) -> Iterator[None]:
    """Let this many compute threads spin only while they have their cores. A policy that the user has set stands."""
    if threads == 1 or "OMP_WAIT_POLICY" in os.environ or "GOMP_SPINCOUNT" in os.environ:
        yield
        return
    done, team_size = threading.Event(), len(cpus.allowed()) + 1
    watcher = threading.Thread(target=_watch, args=(team_size, done), name="core watch", daemon=True)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
