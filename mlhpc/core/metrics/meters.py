"""A run's energy and memory: measured beside the training by each rank, and brought together once the clock stops."""

import multiprocessing
import threading
from collections.abc import Sequence
from typing import NamedTuple

import torch

from mlhpc.core.distributed.collectives import Group
from mlhpc.core.distributed.device import device_module, is_gpu
from mlhpc.core.metrics import counters, energy, memory
from mlhpc.formats.usage import Usage, largest

PERIOD_SECONDS = 0.5


class Reading(NamedTuple):
    """Of one rank. 0 means none."""

    joules: dict[str, float]  # by source
    host_bytes: int
    device_bytes: int


class Meters:
    """Make them once the loader's processes exist. Of a node's ranks, one `reads_node`; each reads its own GPU."""

    def __init__(self, device: torch.device, reads_node: bool) -> None:
        self.reading: Reading | None = None  # once stopped
        self._gpu = device if is_gpu(device) else None
        self._counters = counters.of_node() if reads_node else []
        if device.type == "cuda" and (
            uuid := getattr(device_module(device).get_device_properties(device), "uuid", None)
        ):
            self._counters += counters.of_gpu(str(uuid))
        if self._gpu is not None:  # the warm-up's peak has the workspaces of every algorithm that cuDNN tried
            device_module(device).reset_peak_memory_stats(device)
        self._workers = [child.pid for child in multiprocessing.active_children() if child.pid]
        self._joules: dict[str, float] = {}
        self._stopping = threading.Event()
        self._sampler = threading.Thread(target=self._keep_sampling, name="meters", daemon=True)

    def start(self) -> None:
        self._energy = energy.EnergyMeter(self._counters)
        self._sampler.start()

    def _keep_sampling(self) -> None:
        while not self._stopping.wait(PERIOD_SECONDS):
            self._energy.sample()
        self._joules = self._energy.stop()

    def stop(self, patience: float = 5.0) -> None:
        """The sampler takes the last readings too, so that a driver that hangs cannot hold up the result."""
        self._stopping.set()
        self._sampler.join(patience)
        on_device = 0 if self._gpu is None else device_module(self._gpu).max_memory_reserved(self._gpu)
        self.reading = Reading(self._joules, memory.peak_bytes(self._workers), on_device)


def gathered(own: Reading, group: Group) -> list[Reading]:
    """Return every rank's reading. Collective: all ranks must call it."""
    return group.all_gather_object(own)


def usage_of(ranks: Sequence[Reading], nodes: int) -> Usage:
    joules, sources = energy.total([rank.joules for rank in ranks], nodes)
    return Usage(joules, sources, largest(r.host_bytes for r in ranks), largest(r.device_bytes for r in ranks))
