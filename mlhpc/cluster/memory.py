"""Tells how much more host memory this process may take."""

import contextlib
from pathlib import Path

import psutil


def _spare_in_cgroup(folder: Path) -> int:
    """Return a control group's limit less what it holds beside page cache, which the kernel would give up."""
    rows = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
    if "hierarchical_memory_limit" in rows:  # cgroup v1
        return int(rows["hierarchical_memory_limit"]) - int(rows["total_rss"]) - int(rows.get("total_shmem", 0))
    return int((folder / "memory.max").read_text()) - int(rows["anon"]) - int(rows["shmem"])


def spare_bytes(mount: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    """Return the node's available memory, or less where a job or a container has a lower limit."""
    spare = [psutil.virtual_memory().available]
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controller, group = line.split(":", 2)
        if controller in ("", "memory"):
            own = Path(group.lstrip("/"))
            for level in (own, *own.parents):
                with contextlib.suppress(OSError, ValueError, KeyError):  # this level has no limit
                    spare.append(_spare_in_cgroup(mount / controller / level))
    return max(0, min(spare))
