"""A node's energy counters: RAPL, Cray's pm_counters and NVML. Finding and reading them never raises."""

import contextlib
import ctypes
import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

SYSFS = Path("/sys")
NVML_LIBRARY = "libnvidia-ml.so.1"
CRAY, RAPL_PACKAGE, RAPL_DRAM, NVML = SOURCES = ("cray-node", "rapl-package", "rapl-dram", "nvml-gpu")


@dataclass(frozen=True)
class Counter:
    source: str
    part: str  # equal for all processes of the node that read this counter
    read: Callable[[], int | None]  # None if it cannot be read just now
    joules_per_tick: float
    wraps_at: int | None = None


def _words(path: Path) -> list[str]:
    try:
        return path.read_bytes().decode("latin-1").split()
    except OSError:
        return []


def _ticks(path: Path) -> int | None:
    """Read the number that a counter's file begins with. Cray's files go on with a unit, and may add a time."""
    words = _words(path)
    return int(words[0]) if words and words[0].isdecimal() else None


def _rapl() -> list[Counter]:
    """Return the counters of the processor packages and of their memory, which a package's counter leaves out.

    `core` and `uncore` are parts of a package, `psys` contains it, and intel-rapl-mmio repeats it. AMD's zones have
    Intel's name too.
    """
    found = []
    for zone in sorted((SYSFS / "class" / "powercap").glob("intel-rapl:*")):
        name = "".join(_words(zone / "name"))
        if source := {"package": RAPL_PACKAGE, "dram": RAPL_DRAM}.get(name.partition("-")[0]):
            read = functools.partial(_ticks, zone / "energy_uj")
            found.append(Counter(source, zone.name, read, 1e-6, _ticks(zone / "max_energy_range_uj")))
    return found


def of_node() -> list[Counter]:
    """Return the node's counters, even unreadable ones, so that one socket of two is not taken for the node."""
    whole = SYSFS / "cray" / "pm_counters" / "energy"  # cpu_energy, memory_energy and accel*_energy are parts of it
    found = [Counter(CRAY, CRAY, functools.partial(_ticks, whole), 1.0)] if _words(whole) else []
    with contextlib.suppress(OSError):
        found += _rapl()
    return found


def of_gpu(uuid: str) -> list[Counter]:
    """Return an NVIDIA GPU's counter (Volta and later). NVML ignores CUDA_VISIBLE_DEVICES, so this goes by UUID."""
    name, device = "GPU-" + uuid.removeprefix("GPU-"), ctypes.c_void_p()
    try:
        nvml = ctypes.CDLL(NVML_LIBRARY)
        total = nvml.nvmlDeviceGetTotalEnergyConsumption
        if nvml.nvmlInit_v2() or nvml.nvmlDeviceGetHandleByUUID(name.encode(), ctypes.byref(device)):
            return []
    except (OSError, AttributeError):
        return []

    def read() -> int | None:
        millijoules = ctypes.c_ulonglong()
        return None if total(device, ctypes.byref(millijoules)) else millijoules.value

    return [Counter(NVML, name, read, 1e-3)]
