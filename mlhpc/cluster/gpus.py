"""Giving a rank its own GPUs and cores on a node that instances share."""

import os
from collections.abc import Mapping

from mlhpc.cluster import cpus


def visible_gpus(environment: Mapping[str, str]) -> list[str] | None:
    """The devices that the environment allows, as torch would be told them. None if it sets no limit."""
    for name in ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"):
        if name in environment:
            devices = [word for word in environment[name].split(",") if word not in ("", "-1", "NoDevFiles")]
            # ROCr acts below HIP, which numbers what it leaves from 0.
            return list(map(str, range(len(devices)))) if name.startswith("ROCR") else devices
    return None


def gpu_variables(environment: Mapping[str, str], first: int, count: int) -> dict[str, str]:
    """Show a run only its own devices. HIP reads CUDA's variable too, unless its own is set."""
    devices = (visible_gpus(environment) or list(map(str, range(first + count))))[first : first + count]
    if len(devices) < count:
        raise ValueError(f"it needs GPUs {first} to {first + count - 1}, and fewer are visible (site.gpus_per_node)")
    names = ["CUDA_VISIBLE_DEVICES", *({"HIP_VISIBLE_DEVICES"} & environment.keys())]
    return dict.fromkeys(names, ",".join(devices))


def cpus_of(seat: int, seats: int) -> set[int]:
    """An equal part of this process's physical cores, with all their threads. Empty if there are too few."""
    by_core: dict[int, set[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        by_core.setdefault(cpus.physical_core(cpu), set()).add(cpu)
    each = len(by_core) // seats
    return set().union(*list(by_core.values())[seat * each : (seat + 1) * each])
