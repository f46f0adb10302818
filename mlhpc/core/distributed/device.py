"""Chooses a rank's device, precision, backend, threads and loader workers, and hides which kind of GPU it has."""

import contextlib
import os
import threading
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from mlhpc.cluster.kernel_caches import cache_variables
from mlhpc.cluster.memory import spare_bytes
from mlhpc.cluster.node import cpu_fact
from mlhpc.cluster.rank_env import requested_threads
from mlhpc.core.config.settings import GPU_BACKENDS, Settings
from mlhpc.core.distributed.allocator import keep_freed_memory
from mlhpc.errors import InputError

_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}
Moment = Any  # seconds by the host's clock, or an event on a GPU's stream
Span = tuple[Moment, Moment]
_capture_lock = threading.Lock()


def is_gpu(device: torch.device) -> bool:
    return device.type in GPU_BACKENDS


def device_module(device: torch.device) -> Any:
    """Return `torch.cuda` (which also serves ROCm), `torch.xpu` or `torch.cpu`."""
    return getattr(torch, device.type) if is_gpu(device) else torch.cpu


def synchronize(device: torch.device) -> None:
    """Wait until the device has done all that it was given."""
    device_module(device).synchronize(device)


def moment(device: torch.device) -> Moment:
    """Mark the moment at which the device will have done what it has been given, without waiting for it."""
    if not is_gpu(device):
        return time.perf_counter()
    event = device_module(device).Event(enable_timing=True)
    event.record()
    return event


def has_completed(event: Any) -> bool:
    """Query an event from another thread. This waits out a capture, which ROCm would abandon over such a query."""
    with _capture_lock:
        return event.query()


def seconds_in(spans: Iterable[Span]) -> float:
    """Return the summed length of the spans, once the device has come to their ends."""
    seconds = 0.0
    for began, ended in spans:
        if isinstance(ended, float):
            seconds += ended - began
        else:
            ended.synchronize()
            seconds += began.elapsed_time(ended) / 1000
    return seconds


@dataclass(frozen=True)
class Hardware:
    """What a rank computes with. Code that goes through this class runs on every kind of GPU."""

    device: torch.device
    precision: str = "fp32"
    backend: str = "gloo"
    threads: int = 1
    workers: int = 0
    graphs: bool = False

    @property
    def on_gpu(self) -> bool:
        return is_gpu(self.device)

    @property
    def module(self) -> Any:
        """Return torch's module for the device, which has its streams, events and memory statistics."""
        return device_module(self.device)

    @property
    def gpu_name(self) -> str | None:
        return self.module.get_device_name(self.device) if self.on_gpu else None

    def memory_bytes(self) -> int:
        """Return the GPU's memory, or the part of the host's spare memory that goes with this rank's threads."""
        if is_gpu(self.device):
            return self.module.get_device_properties(self.device).total_memory
        return int(spare_bytes() * min(1, self.threads / (os.cpu_count() or 1)))

    def synchronize(self) -> None:
        synchronize(self.device)

    def record_event(self) -> Any:
        """Return an event that completes with the work now on the current stream, or None on a CPU."""
        if not self.on_gpu:
            return None
        event = self.module.Event()
        event.record()
        return event

    def new_graph(self) -> Any:
        return getattr(self.module, f"{self.device.type.upper()}Graph")()

    @contextlib.contextmanager
    def capturing(self, graph: Any, pool: Any = None) -> Iterator[None]:
        """Record the enclosed work into `graph`. NCCL's threads may go on using the device meanwhile."""
        options = {"capture_error_mode": "thread_local"} if self.device.type == "cuda" else {}
        with _capture_lock, self.module.graph(graph, pool, **options):
            yield

    def autocast(self) -> contextlib.AbstractContextManager[object]:
        if self.precision not in _AUTOCAST:
            return contextlib.nullcontext()
        return torch.autocast(self.device.type, _AUTOCAST[self.precision])


def autocast_type(device: torch.device) -> torch.dtype | None:
    """Return the type that autocast would compute in at this point, or None if it is off."""
    is_on = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_on else None


def full_precision(device: torch.device) -> contextlib.AbstractContextManager[object]:
    return torch.autocast(device.type, enabled=False) if autocast_type(device) else contextlib.nullcontext()


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    """Keep float32 convolutions from cuDNN's default of TensorFloat-32, in a process whose flags are its user's."""
    cudnn: Any = torch.backends.cudnn
    # Where torch has the newer flag, reading the older one fails once a user has set the newer.
    flags, name, off = (
        (cudnn.conv, "fp32_precision", "ieee") if hasattr(cudnn, "conv") else (cudnn, "allow_tf32", False)
    )
    before = getattr(flags, name)
    setattr(flags, name, off)
    try:
        yield
    finally:
        setattr(flags, name, before)


def cpu_precision(flags: str) -> str:
    """Choose bfloat16 only where the processor has it, since its emulation is many times slower than float32."""
    return "bf16" if {"amx_bf16", "avx512_bf16"} & set(flags.split()) else "fp32"


def _is_built_for(kind: str) -> bool:
    return torch.backends.cuda.is_built() if kind == "cuda" else torch.xpu._is_compiled()


def visible_gpu_type(wanted: str) -> str | None:
    """Return the type of GPU that this process can use under `device=wanted`, or None if there is none."""
    kinds = (kind for kind in GPU_BACKENDS if wanted in ("auto", kind))
    return next((kind for kind in kinds if getattr(torch, kind).is_available()), None)


def device_type(settings: Settings) -> str:
    """Return the type of device to compute on, and refuse settings that this node cannot satisfy."""
    if any(map(_is_built_for, GPU_BACKENDS)):
        for name, folder in cache_variables().items():
            os.environ.setdefault(name, folder)
    if torch.version.hip:
        os.environ.setdefault("PYTORCH_MIOPEN_SUGGEST_NHWC", "1")  # or MIOpen is never given channels-last tensors
    kind, wanted = visible_gpu_type(settings.device) or "cpu", settings.device
    if wanted not in ("auto", kind):
        cause = "no GPU is visible" if _is_built_for(wanted) else f"torch {torch.__version__} has no GPU support for it"
        raise InputError(
            f"device={wanted}, but {cause}; run on a GPU node with a GPU build of torch, or set device=cpu"
        )
    usual = GPU_BACKENDS.get(kind, "gloo")
    if settings.backend in GPU_BACKENDS.values() and settings.backend != usual:
        needed = next(name for name, backend in GPU_BACKENDS.items() if backend == settings.backend)
        raise InputError(
            f"backend={settings.backend} needs GPUs (device={needed}), and this run is on {kind}; "
            f"use backend={usual} or backend=mpi"
        )
    if settings.gpu.graphs and kind != "cpu" and settings.backend not in ("auto", usual):
        raise InputError(f"gpu.graphs needs backend={usual}, as no graph can hold a copy through the host")
    if settings.gpu.graphs and kind != "cpu" and not hasattr(getattr(torch, kind), "graph"):
        raise InputError(f"torch {torch.__version__} has no graphs for device={kind}; set gpu.graphs=false")
    return kind


def configure(settings: Settings, local_rank: int, cores: int) -> Hardware:
    """Settle every `auto` for this rank, and set torch up accordingly."""
    workers, kind = settings.data.workers, device_type(settings)
    if kind != "cpu":
        module = getattr(torch, kind)
        device = torch.device(kind, local_rank % module.device_count())  # with one GPU per task, each sees only its own
        module.set_device(device)
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32 = settings.gpu.tf32 or settings.precision != "fp32"
        torch.backends.cuda.matmul.allow_tf32 = settings.gpu.tf32  # what autocast leaves in float32 needs its digits
        has_bf16 = module.is_bf16_supported(including_emulation=False)
        precision, backend = settings.GPU_DEFAULTS.precision if has_bf16 else "fp16", GPU_BACKENDS[kind]
        workers = min(max(cores - 1, 1), 12) if workers is None else workers
        threads = max(1, cores - workers)
    else:
        device, precision, backend = torch.device("cpu"), cpu_precision(cpu_fact("flags")), "gloo"
        # Loading takes a few percent of a CPU step, so a loader pays only where it takes no larger share of the cores.
        workers = min(cores // 8, 2) if workers is None else workers
        threads = cores
        keep_freed_memory()
    threads = settings.threads or requested_threads() or threads
    torch.set_num_threads(threads)
    precision = precision if settings.precision == "auto" else settings.precision
    backend, on_gpu = backend if settings.backend == "auto" else settings.backend, is_gpu(device)
    return Hardware(device, precision, backend, threads, workers, on_gpu and settings.gpu.graphs)
