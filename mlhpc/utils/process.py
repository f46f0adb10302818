"""Keeps hold of child processes, so that none outlives a launch."""

import contextlib
import ctypes
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable

from mlhpc.utils import signals

STOP_SIGNALS = (*signals.STOP_SIGNALS, signal.SIGHUP)
_PARENT_DEATH_SIGNAL, _CHILD_SUBREAPER = 1, 36
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None


def on_parent_death(number: int) -> Callable[[], None]:
    """Return a `preexec_fn` that has Linux send the child this signal when its parent dies."""
    parent = os.getpid()

    def arrange() -> None:
        if _prctl:
            _prctl(_PARENT_DEATH_SIGNAL, int(number))
        if os.getppid() != parent:
            os._exit(1)

    return arrange


def adopt_orphans() -> None:
    """Make this process the parent of whatever its children leave behind."""
    if _prctl:
        _prctl(_CHILD_SUBREAPER, 1)


def ended_within(child: subprocess.Popen[bytes], seconds: float) -> bool:
    """Wait for the child to end, without `Popen.wait`'s twenty wake-ups a second where the system allows."""
    if child.poll() is not None:
        return True
    try:
        handle = os.pidfd_open(child.pid)
    except (AttributeError, OSError):
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(seconds)
    else:
        select.select([handle], [], [], seconds)
        os.close(handle)
    return child.poll() is not None


def kill_descendants(pid: int) -> None:
    try:
        while pid == os.getpid() and os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:  # the usual case, which saves an agent the import and reading all of /proc
        return
    import psutil

    killed: set[psutil.Process] = set()
    with contextlib.suppress(psutil.Error):
        # Parents come first, so none reports its child's death. One may start another child after the listing.
        while found := [child for child in psutil.Process(pid).children(recursive=True) if child not in killed]:
            killed.update(found)
            for process in found:
                with contextlib.suppress(psutil.Error):
                    process.kill()


def ending(status: int) -> str:
    """Describe how a process ended, given its return code."""
    if status >= 0:
        return f"exited with status {status}"
    name = next((known.name for known in signal.Signals if known == -status), f"signal {-status}")
    return f"was killed by {name}"


def comes_true(condition: Callable[[], bool], seconds: float) -> bool:
    """Poll the condition until it holds or the time is up, and return whether it holds."""
    deadline = time.monotonic() + seconds
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return met
