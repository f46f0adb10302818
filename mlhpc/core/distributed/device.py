"""Settling `auto` for the device, the number format, the backend, the threads and the loaders."""

import contextlib
import os
import platform
from dataclasses import dataclass
from pathlib import Path

import torch

from mlhpc.cluster.kernel_caches import cache_variables
from mlhpc.core.config.settings import Settings
from mlhpc.core.distributed.allocator import keep_freed_memory
from mlhpc.errors import InputError

_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    precision: str = "fp32"
    backend: str = "gloo"
    threads: int = 1
    workers: int = 0
    graphs: bool = False
    side_stream: bool = False

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def autocast(self) -> contextlib.AbstractContextManager[object]:
        if self.precision not in _AUTOCAST:
            return contextlib.nullcontext()
        return torch.autocast(self.device.type, _AUTOCAST[self.precision])


def autocast_type(device: torch.device) -> torch.dtype | None:
    """What autocast would compute in at this point; None if it is off."""
    is_on = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_on else None


def full_precision(device: torch.device) -> contextlib.AbstractContextManager[object]:
    return torch.autocast(device.type, enabled=False) if autocast_type(device) else contextlib.nullcontext()


def cpu_fact(name: str) -> str:
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        for line in lines:
            key, _, value = line.partition(":")
            if key.strip() == name:
                return value.strip()
    return ""


def processor_name() -> str:
    return cpu_fact("model name") or platform.processor() or platform.machine()


def cpu_precision(flags: str) -> str:
    """A processor without bfloat16 instructions emulates them, many times slower than float32."""
    return "bf16" if {"amx_bf16", "avx512_bf16"} & set(flags.split()) else "fp32"


def device_type(settings: Settings) -> str:
    """Refuses what this machine cannot do. Called before the ranks meet."""
    if torch.backends.cuda.is_built():
        for name, folder in cache_variables().items():
            os.environ.setdefault(name, folder)
    has_gpu = settings.device != "cpu" and torch.cuda.is_available()
    if settings.device == "cuda" and not has_gpu:
        cause = (
            "no GPU is visible" if torch.backends.cuda.is_built() else f"torch {torch.__version__} has no GPU support"
        )
        raise InputError(f"device=cuda, but {cause}; run on a GPU node with a GPU build of torch, or set device=cpu")
    if settings.gpu.graphs and has_gpu and (settings.backend not in ("auto", "nccl") or settings.precision == "fp16"):
        raise InputError("gpu.graphs needs backend=nccl, and a precision other than fp16")
    if settings.backend == "nccl" and not has_gpu:
        raise InputError("backend=nccl needs GPUs, and this run is on CPUs; use backend=gloo or backend=mpi")
    return "cuda" if has_gpu else "cpu"


def _asked_threads() -> int | None:
    asked = os.environ.get("OMP_NUM_THREADS", "")
    if asked == "1" and "TORCHELASTIC_RUN_ID" in os.environ:
        return None  # torchrun's default, not the user's wish
    return int(asked) if asked.isdecimal() and int(asked) > 0 else None


def configure(settings: Settings, local_rank: int, cores: int) -> Hardware:
    """Choose for this rank, and set torch up accordingly."""
    workers = settings.data.workers
    if device_type(settings) == "cuda":
        # With one GPU per task, each rank sees only its own.
        device = torch.device("cuda", local_rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32 = settings.gpu.tf32 or settings.precision != "fp32"
        torch.backends.cuda.matmul.allow_tf32 = settings.gpu.tf32  # what autocast leaves in float32 needs its digits
        has_bf16 = torch.version.hip is not None or torch.cuda.get_device_capability(device)[0] >= 8
        precision, backend = "bf16" if has_bf16 else "fp16", "nccl"
        workers = min(max(cores - 1, 1), 12) if workers is None else workers
        threads = max(1, cores - workers)
    else:
        device, precision, backend = torch.device("cpu"), cpu_precision(cpu_fact("flags")), "gloo"
        # Loading takes a few percent of a CPU step, so a loader pays only where it takes no larger share of the cores.
        workers = min(cores // 8, 2) if workers is None else workers
        threads = cores
        keep_freed_memory()
    threads = settings.threads or _asked_threads() or threads
    torch.set_num_threads(threads)
    precision = precision if settings.precision == "auto" else settings.precision
    backend, on_gpu = backend if settings.backend == "auto" else settings.backend, device.type == "cuda"
    extras = on_gpu and settings.gpu.graphs, on_gpu and settings.gpu.side_stream
    return Hardware(device, precision, backend, threads, workers, *extras)
