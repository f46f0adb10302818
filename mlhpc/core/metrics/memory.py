"""The peak host memory of a rank and its loader processes, from the kernel's high-water marks. Nothing is sampled."""

import contextlib
import resource
import sys
from collections.abc import Sequence
from pathlib import Path


def _field(path: str, name: str) -> int:
    """Bytes, from one of the kernel's tables; 0 where there is none."""
    with contextlib.suppress(OSError, IndexError, ValueError):
        return 1024 * int(Path(path).read_bytes().partition(f"\n{name}:".encode())[2].split(None, 1)[0])
    return 0


def _own_peak() -> int:
    """`ru_maxrss` comes second, since it starts from that of the parent process."""
    unit = 1 if sys.platform == "darwin" else 1024
    return _field("/proc/self/status", "VmHWM") or unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _worker_peak(pid: int) -> int:
    """A forked process is mostly its parent's pages. Count those that it has written, and what it has since freed."""
    written = _field(f"/proc/{pid}/smaps_rollup", "Private_Dirty")
    peak, now = (_field(f"/proc/{pid}/status", name) for name in ("VmHWM", "VmRSS"))
    return written + max(0, peak - now) if written and now else 0


def peak_bytes(workers: Sequence[int]) -> int:
    """As if all had peaked at once; 0 if a worker has gone. The kernel walks their pages, so ask off the clock."""
    peaks = [_worker_peak(pid) for pid in workers]
    return _own_peak() + sum(peaks) if all(peaks) else 0
