"""How many processor cores a rank really has."""

import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Member:
    """What each rank tells the others about itself."""

    host: str
    cores: int  # bit mask of the physical cores that it may run on


def physical_core(cpu: int) -> int:
    try:
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text()
        return int(siblings.replace("-", ",").split(",")[0])
    except (OSError, ValueError):
        return cpu


def this_member() -> Member:
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    return Member(socket.gethostname(), sum(1 << core for core in set(map(physical_core, cpus))))


def quota(root: Path = Path("/sys/fs/cgroup")) -> float | None:
    """The cores' worth of time that a container is allowed, where it has a limit (cgroup v2, then v1)."""
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            allowed, period = map(int, " ".join((root / name).read_text() for name in names).split())
        except (OSError, ValueError):
            continue
        if allowed > 0:
            return allowed / period
    return None


def share(mine: Member, node: Sequence[Member], limit: float | None) -> int:
    """Each core is split among the node's ranks that may run on it."""
    cores = [1 << bit for bit in range(mine.cores.bit_length()) if mine.cores >> bit & 1]
    count = sum(1 / sum(bool(member.cores & core) for member in node) for core in cores)
    if limit is not None:
        count = min(count, limit / len(node))
    return max(1, int(count + 1e-6))


def available() -> int:
    """The cores of a process that has the node to itself."""
    member = this_member()
    return share(member, [member], quota())
