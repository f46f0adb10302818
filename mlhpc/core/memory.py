"""The peak host memory of a rank and its loader processes."""

import contextlib
import resource
import sys
import time
from collections.abc import Sequence
from pathlib import Path

_BUDGET = 0.002  # of one core


def _field(path: str, name: str) -> int:
    """Bytes, from one of the kernel's tables; 0 where there is none."""
    with contextlib.suppress(OSError, IndexError, ValueError):
        return 1024 * int(Path(path).read_bytes().partition(f"\n{name}:".encode())[2].split(None, 1)[0])
    return 0


def own_peak() -> int:
    """The kernel's high-water mark. `ru_maxrss` comes second, since it starts from that of the parent process."""
    unit = 1 if sys.platform == "darwin" else 1024
    return _field("/proc/self/status", "VmHWM") or unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


class MemoryMeter:
    """A forked worker's resident size is mostly its parent's pages, so only those that it has written count."""

    def __init__(self, workers: Sequence[int]) -> None:
        self._workers, self._most, self._due = workers, 0, 0.0

    def sample(self, last: bool = False) -> None:
        """The kernel walks each worker's pages for this, so large workers are asked less often."""
        if last or time.monotonic() >= self._due:
            began = time.thread_time()
            now = sum(_field(f"/proc/{worker}/smaps_rollup", "Private_Dirty") for worker in self._workers)
            self._most, self._due = max(self._most, now), time.monotonic() + (time.thread_time() - began) / _BUDGET

    def stop(self) -> int:
        self.sample(last=True)
        return own_peak() + self._most
