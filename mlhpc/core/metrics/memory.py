"""The peak host memory of a rank and its loader processes, from the kernel's high-water marks. Nothing is sampled."""

import contextlib
import resource
import sys
from collections.abc import Sequence
from pathlib import Path


def _field(path: str, name: str) -> int:
    """Return a field of one of the kernel's tables in bytes, or 0 where there is none."""
    with contextlib.suppress(OSError, IndexError, ValueError):
        return 1024 * int(Path(path).read_bytes().partition(f"\n{name}:".encode())[2].split(None, 1)[0])
    return 0


def _own_peak() -> int:
    """Return this process's peak. `ru_maxrss` is the second choice, since it starts from the parent's."""
    unit = 1 if sys.platform == "darwin" else 1024
    return _field("/proc/self/status", "VmHWM") or unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _worker_peak(pid: int) -> int:
    """Count the pages that a forked worker has written, and what it has since freed. The rest are its parent's."""
    written = _field(f"/proc/{pid}/smaps_rollup", "Private_Dirty")
    peak, now = (_field(f"/proc/{pid}/status", name) for name in ("VmHWM", "VmRSS"))
    return written + max(0, peak - now) if written and now else 0


def peak_bytes(workers: Sequence[int]) -> int:
    """Return the sum of all peaks, or 0 if a worker has gone. The kernel walks their pages: call it off the clock."""
    peaks = [_worker_peak(pid) for pid in workers]
    return _own_peak() + sum(peaks) if all(peaks) else 0
