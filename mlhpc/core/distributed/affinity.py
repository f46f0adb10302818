"""Keeps a rank, and the loader workers that it forks, on the cores of its GPU's NUMA node."""

import contextlib
import os
from collections.abc import Iterator, Sequence

import psutil
import torch

from mlhpc.cluster import cpus, gpus
from mlhpc.core.distributed.roster import Member

_ENOUGH_CORES = 8  # to feed one GPU


def cpus_near_gpus(kind: str) -> list[int]:
    """Return, for each GPU that this process sees, the mask of the CPUs near it, or 0 where that is unknown."""
    module = getattr(torch, kind)
    masks = []
    for properties in map(module.get_device_properties, range(module.device_count())):
        if hasattr(properties, "pci_bus_id"):
            address = f"{properties.pci_domain_id:04x}:{properties.pci_bus_id:02x}:{properties.pci_device_id:02x}.0"
        else:
            address = gpus.nvidia_address(str(getattr(properties, "uuid", "")))
        masks.append(gpus.local_cpus(address))
    return masks


def choose_cores(node: Sequence[Member], machine_cores: int) -> list[int]:
    """Return the mask of cores for each of a node's ranks, in the order of their local ranks.

    The masks stay as they are if the site has bound the ranks, or if the job has too few cores near one of its GPUs.
    """
    given = [member.cores for member in node]
    is_bound = len(set(given)) > 1 or (len(node) == 1 and given[0].bit_count() < machine_cores)
    if is_bound or not all(member.gpu_cpus for member in node):
        return given
    near = [member.cores & member.gpu_cpus[index % len(member.gpu_cpus)] for index, member in enumerate(node)]
    least = min(_ENOUGH_CORES, cpus.share(given[0], given) // 2)
    if all(mask and cpus.share(mask, near) >= least for mask in near):
        return near
    return given


def _set_affinity(allowed: set[int]) -> None:
    for thread in psutil.Process().threads():  # the GPU's driver has started some already
        with contextlib.suppress(OSError):
            os.sched_setaffinity(thread.id, allowed)


@contextlib.contextmanager
def bound_to(cores: int) -> Iterator[None]:
    """Run this process only on the physical cores in the mask, with all their hardware threads."""
    before = cpus.allowed()
    wanted = {cpu for cpu in before if cores >> cpus.physical_core(cpu) & 1}
    if wanted == before:
        yield
        return
    _set_affinity(wanted)
    try:
        yield
    finally:
        _set_affinity(before)
