"""The processors that a rank really has: not shared with other ranks, nor taken by other work."""

import contextlib
import socket
import time
from collections.abc import Iterator

import psutil

from mlhpc.cluster import cpus
from mlhpc.cluster.node import machine_id
from mlhpc.core.distributed.world import World
from mlhpc.diagnose.assess.measurements import CpuShare


class Affinity:
    def __init__(self, world: World) -> None:
        self._group, host, mask = world.group, socket.gethostname(), cpus.allowed_cores()
        allowed = cpus.allowed()
        machine = machine_id()
        everyone = world.group.all_gather_object([machine, mask, cpus.mask(allowed)])
        near = [rank for rank, (where, _, _) in enumerate(everyone) if where == machine]
        self._masks: dict[int, int] = {rank: everyone[rank][2] for rank in near}
        self._parts = {cpu: 1 / sum(mask >> cpu & 1 for mask in self._masks.values()) for cpu in allowed}
        own = cpus.share(mask, [everyone[rank][1] for rank in near])
        share = min(sum(self._parts.values()), (cpus.quota() or float("inf")) / len(world.node))
        self.seat = CpuShare(host, world.hardware.threads, world.hardware.workers, min(own, world.cores), share)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Measure how much of this rank's processors other work uses while the block runs."""
        self._group.barrier()
        before, began, used = psutil.cpu_times(percpu=True), time.perf_counter(), time.process_time()
        yield
        after = psutil.cpu_times(percpu=True)
        loads = self._group.all_gather_object((time.process_time() - used) / (time.perf_counter() - began))
        if len(after) <= max(self._parts):  # some are off line, so the rows are not numbered as the CPUs are
            return
        free = 0.0
        for cpu, part in self._parts.items():
            spent = {name: value - getattr(before[cpu], name) for name, value in after[cpu]._asdict().items()}
            if sum(spent.values()) <= 0:  # a sandbox that keeps no accounts
                return
            ours = sum(loads[rank] / mask.bit_count() for rank, mask in self._masks.items() if mask >> cpu & 1)
            free += part * (ours + (spent["idle"] + spent.get("iowait", 0)) / sum(spent.values()))
        self.seat.free_cpus = free
