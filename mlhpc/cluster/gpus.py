"""Which GPUs a rank may use, and which CPUs lie near them."""

import contextlib
from collections.abc import Mapping
from pathlib import Path

PCI_DEVICES = Path("/sys/bus/pci/devices")
NVIDIA_GPUS = Path("/proc/driver/nvidia/gpus")


def visible_gpus(environment: Mapping[str, str]) -> list[str] | None:
    """Return the devices that the environment allows, as torch would be told them, or None if it sets no limit."""
    for name in ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ZE_AFFINITY_MASK"):
        if name in environment:
            devices = [word for word in environment[name].split(",") if word not in ("", "-1", "NoDevFiles")]
            # ROCr acts below HIP, which numbers what it leaves from 0.
            return list(map(str, range(len(devices)))) if name.startswith("ROCR") else devices
    return None


def gpu_variables(environment: Mapping[str, str], first: int, count: int) -> dict[str, str]:
    """Return the variables that show a run only its own devices. HIP reads CUDA's, unless its own is set."""
    devices = (visible_gpus(environment) or list(map(str, range(first + count))))[first : first + count]
    if len(devices) < count:
        raise ValueError(f"it needs GPUs {first} to {first + count - 1}, and fewer are visible (site.gpus_per_node)")
    names = ["CUDA_VISIBLE_DEVICES", "ZE_AFFINITY_MASK", *({"HIP_VISIBLE_DEVICES"} & environment.keys())]
    return dict.fromkeys(names, ",".join(devices))


def nvidia_address(uuid: str) -> str:
    """Return the PCI address of the NVIDIA GPU with this UUID, which older versions of torch do not give, or ""."""
    for path in NVIDIA_GPUS.glob("*/information"):
        with contextlib.suppress(OSError):
            if f"GPU-{uuid}" in path.read_text().split():
                return path.parent.name
    return ""


def local_cpus(address: str) -> int:
    """Return the mask of the CPUs on the NUMA node of the PCI device at this address, or 0 if it is unknown."""
    try:
        return int((PCI_DEVICES / address / "local_cpus").read_text().replace(",", ""), 16)
    except (OSError, ValueError):
        return 0
