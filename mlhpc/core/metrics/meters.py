"""A run's energy and memory: each rank measures them beside the training, and they are reduced after the clock."""

import multiprocessing
import threading
from typing import NamedTuple

import torch

from mlhpc.core.distributed.collectives import Group
from mlhpc.core.distributed.device import device_module, is_gpu
from mlhpc.core.metrics import counters, energy, memory
from mlhpc.formats.usage import Usage

PERIOD_SECONDS = 0.5


class Reading(NamedTuple):
    """What one rank measured. A peak of 0 is unknown."""

    joules: dict[str, float]  # by source
    host_bytes: int
    device_bytes: int


class Meters:
    """Make these once the loader's processes exist. Each rank reads its own GPU, and one on each node `reads_node`."""

    def __init__(self, device: torch.device, reads_node: bool) -> None:
        self.reading: Reading | None = None  # once stopped
        self._device = device
        self._counters = counters.of_node() if reads_node else []
        if is_gpu(device):
            module = device_module(device)
            module.reset_peak_memory_stats(device)  # the warm-up's peak has the workspaces of all that cuDNN tried
            if uuid := getattr(module.get_device_properties(device), "uuid", None):
                self._counters += counters.of_gpu(str(uuid))
        self._workers = [child.pid for child in multiprocessing.active_children() if child.pid]
        self._joules: dict[str, float] = {}
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._keep_sampling, name="meters", daemon=True)

    def start(self) -> None:
        self._energy = energy.EnergyMeter(self._counters)
        self._thread.start()

    def _keep_sampling(self) -> None:
        while not self._stopping.wait(PERIOD_SECONDS):
            self._energy.sample()
        self._joules = self._energy.stop()

    def stop(self, patience: float = 5.0) -> None:
        """Stop measuring. The thread takes the last readings too, so a driver that hangs cannot hold up the result."""
        self._stopping.set()
        self._thread.join(patience)
        device = self._device
        on_device = device_module(device).max_memory_reserved(device) if is_gpu(device) else 0
        self.reading = Reading(self._joules, memory.peak_bytes(self._workers), on_device)


def reduce_usage(own: Reading, group: Group, nodes: int) -> Usage:
    """Return the energy of all ranks together, and the peaks of the largest. Collective: all ranks must call it."""
    device = group.device if group.size > 1 else "cpu"  # a lone rank also calls this after its GPU has failed
    rows = [[round(own.joules.get(source, 0) * 1e6), source in own.joules] for source in counters.SOURCES]
    sums = group.read(group.all_reduce(torch.tensor(rows, device=device)))
    host, gpu = group.read(group.all_reduce(torch.tensor([own.host_bytes, own.device_bytes], device=device), "max"))
    by_source = {
        source: (micro / 1e6, readers) for source, (micro, readers) in zip(counters.SOURCES, sums, strict=True)
    }
    joules, sources = energy.total(by_source, group.size, nodes)
    return Usage(joules, sources, host or None, gpu or None)
