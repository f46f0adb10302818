"""Which processor cores a rank may use, and its share of them. A set of cores is a bit mask."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path


def physical_core(cpu: int) -> int:
    """Return the number of the first hardware thread on this CPU's core, which stands for the core."""
    try:
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text()
        return int(siblings.replace("-", ",").split(",")[0])
    except (OSError, ValueError):
        return cpu


def allowed(pid: int = 0) -> set[int]:
    """Return the CPUs that a process may run on; by default this one."""
    return os.sched_getaffinity(pid) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def mask(numbers: Iterable[int]) -> int:
    return sum(1 << number for number in set(numbers))


def allowed_cores(pid: int = 0) -> int:
    """Return the mask of the physical cores that a process may run on; by default this one."""
    return mask(map(physical_core, allowed(pid)))


def quota(root: Path = Path("/sys/fs/cgroup")) -> float | None:
    """Return the cores' worth of time that a container is allowed, where it has a limit (cgroup v2, then v1)."""
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            runtime, period = map(int, " ".join((root / name).read_text() for name in names).split())
        except (OSError, ValueError):
            continue
        if runtime > 0:
            return runtime / period
    return None


def share(own: int, node: Sequence[int], limit: float | None = None) -> int:
    """Return how many cores a rank gets, when each core is split among the node's ranks that may run on it."""
    cores = [1 << bit for bit in range(own.bit_length()) if own >> bit & 1]
    count = sum(1 / sum(bool(other & core) for other in node) for core in cores)
    if limit is not None:
        count = min(count, limit / len(node))
    return max(1, int(count + 1e-6))


def equal_part(index: int, parts: int) -> set[int]:
    """Return the CPUs of one of `parts` equal sets of this process's physical cores; none if the cores are too few."""
    by_core: dict[int, set[int]] = {}
    for cpu in sorted(allowed()):
        by_core.setdefault(physical_core(cpu), set()).add(cpu)
    each = len(by_core) // parts
    return set().union(*list(by_core.values())[index * each : (index + 1) * each])


def available() -> int:
    """Return how many cores this process has if it is alone on the node."""
    own = allowed_cores()
    return share(own, [own], quota())
