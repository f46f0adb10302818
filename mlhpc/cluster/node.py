"""The facts that this node reports of itself, for results, the doctor and the system description."""

import contextlib
import csv
import platform
import re
from collections import Counter
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

import psutil

from mlhpc import __version__
from mlhpc.cluster import cpus
from mlhpc.utils.programs import lines_of
from mlhpc.utils.values import count, number

LIBRARIES = ("torch", "numpy", "mlperf-logging", "mpi4py")
_SYS = Path("/sys")
_NVIDIA_QUERY = "--query-gpu=name,memory.total,clocks.max.sm,pcie.link.gen.max,pcie.link.width.max"


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text(errors="replace").strip()
    return ""


def cpu_fact(name: str) -> str:
    """Return a field of the first processor in /proc/cpuinfo, or "" if there is none."""
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        for line in lines:
            key, _, value = line.partition(":")
            if key.strip() == name:
                return value.strip()
    return ""


def processor_name() -> str:
    return cpu_fact("model name") or platform.processor() or platform.machine()


def machine_id() -> str:
    """Identify the hardware. Containers have host names of their own, and yet may share their processors."""
    return _read(Path("/proc/sys/kernel/random/boot_id")) or platform.node()


def core_count() -> int | None:
    """Count the physical cores of the node or the container, which are those that its first process may use."""
    with contextlib.suppress(OSError):
        return cpus.allowed_cores(pid=1).bit_count()
    return None


def has_gpu_driver() -> bool:
    return Path("/dev/nvidiactl").exists() or Path("/dev/kfd").exists()


def gpu_driver_version() -> str | None:
    found = re.search(r"\s(\d{3,}\.[\d.]+)\s", _read(Path("/proc/driver/nvidia/version")))
    return found[1] if found else None


def versions(*packages: str) -> dict[str, str]:
    """Return the versions of mlhpc, Python, and those of `packages` that are installed."""
    found = {"mlhpc": __version__, "python": platform.python_version()}
    for name in packages:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def _counted(things: Iterable[str]) -> str:
    return ", ".join(f"{number}x {thing}" for thing, number in sorted(Counter(things).items()))


def _processors() -> dict[str, str]:
    facts: dict[str, str] = {}
    for line in lines_of("lscpu"):
        name, _, value = line.partition(":")
        facts.setdefault(name.removesuffix(" cache"), value.strip())
    megahertz = number(facts.get("CPU max MHz"))
    return {
        "host_processors_per_node": str(count(facts.get("Socket(s)")) or ""),
        "host_processor_model_name": facts.get("Model name", ""),
        "host_processor_core_count": str(count(facts.get("Core(s) per socket")) or ""),
        "host_processor_vcpu_count": str(psutil.cpu_count() or ""),
        "host_processor_frequency": f"up to {megahertz:.0f} MHz" if megahertz else "",
        "host_processor_caches": "; ".join(f"{n} {facts[n]}" for n in ("L1d", "L1i", "L2", "L3") if n in facts),
    }


def _storage() -> dict[str, str]:
    disks = [disk for disk in _SYS.glob("block/*") if (disk / "device").exists() and count(_read(disk / "size"))]
    kinds = {"NVMe SSD" if disk.name.startswith("nvme") else _disk_kind(disk) for disk in disks}
    return {
        "host_storage_type": "" if "" in kinds else ", ".join(sorted(kinds)),
        "host_storage_capacity": _counted(f"{int(_read(disk / 'size')) * 512 / 1e9:.0f} GB" for disk in disks),
    }


def _disk_kind(disk: Path) -> str:
    """Return "SSD", "HDD", or "" for a virtual disk, which says that it spins whatever lies behind it."""
    rotational = _read(disk / "queue" / "rotational")
    return {"0": "SSD", "1": "HDD"}.get(rotational, "") if disk.name.startswith("sd") else ""


def _network() -> str:
    fabric = [
        f"{_read(port / 'link_layer')} {_read(port / 'rate')}"
        for port in _SYS.glob("class/infiniband/*/ports/*")
        if "ACTIVE" in _read(port / "state")
    ]
    cards = (card for card in _SYS.glob("class/net/*") if (card / "device").exists())
    speeds = (count(_read(card / "speed")) for card in cards)
    return _counted(fabric or (f"Ethernet {speed / 1000:g} Gb/s" for speed in speeds if speed))


def _nvidia() -> dict[str, str]:
    gpus = [line.split(", ") for line in lines_of("nvidia-smi", _NVIDIA_QUERY, "--format=csv,noheader")]
    gpus = [["" if value.startswith("[") else value for value in gpu] for gpu in gpus if len(gpu) == 5]  # "[N/A]"
    if not gpus:
        return {}
    _, memory, clock, generation, width = gpus[0]
    return {
        "accelerators_per_node": str(len(gpus)),
        "accelerator_model_name": ", ".join(sorted({gpu[0] for gpu in gpus})),
        "accelerator_memory_capacity": memory,
        "accelerator_frequency": clock,
        "accelerator_host_interconnect": f"PCIe {generation}.0 x{width}" if generation and width else "",
    }


def _amd() -> dict[str, str]:
    rows = csv.DictReader(line for line in lines_of("rocm-smi", "--showproductname", "--csv") if "," in line)
    names = [next((row[key] for key in row if str(key).lower() == "card series"), None) or "" for row in rows]
    if not names:
        return {}
    return {"accelerators_per_node": str(len(names)), "accelerator_model_name": ", ".join(sorted(set(names)))}


def hardware() -> dict[str, str]:
    """Return the hardware fields of a system description. A field is blank where the node does not say."""
    return {
        **_processors(),
        "host_memory_capacity": f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
        **_storage(),
        "host_networking": _network(),
        # A driver without its tool still shows that there are accelerators, though not how many.
        **(_nvidia() or _amd() or {"accelerators_per_node": "" if has_gpu_driver() else "0"}),
    }


def software() -> dict[str, str | dict[str, str]]:
    stack = versions(*LIBRARIES, "nvidia-nccl-cu12", "nvidia-nccl-cu13") | {"kernel": platform.release()}
    system = platform.system()
    with contextlib.suppress(OSError):
        system = platform.freedesktop_os_release()["PRETTY_NAME"]
    torch = stack.pop("torch", None)
    return {
        "framework": f"PyTorch {torch}" if torch else "",
        "other_software_stack": stack,
        "operating_system": system,
    }
