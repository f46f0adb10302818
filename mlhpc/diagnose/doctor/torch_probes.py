"""The probes that need torch: devices, a product of matrices with a known answer, and all-reduces."""

import collections
import functools
import json
import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from mlhpc.cluster.node import processor_name
from mlhpc.core.distributed import rendezvous
from mlhpc.core.distributed.device import is_gpu, visible_gpu_type
from mlhpc.core.distributed.roster import Route, store_address
from mlhpc.diagnose.doctor.node_probes import Answer, timed_sums

_CPU_SIDE, _GPU_SIDE = 384, 4096
_stores: list[dist.TCPStore] = []


def devices(wanted: str) -> Answer:
    kind = visible_gpu_type(wanted) or "cpu"
    module = getattr(torch, kind)
    gpus = [] if kind == "cpu" else [module.get_device_properties(index) for index in range(module.device_count())]
    return {
        "processor": processor_name(),
        "type": kind,
        "runtime": torch.version.cuda or torch.version.hip or getattr(torch.version, "xpu", None),
        "gpus": [{"name": gpu.name, "id": str(getattr(gpu, "uuid", "")) or None} for gpu in gpus],
    }


def _device(gpu: int | None) -> torch.device:
    if gpu is None:
        return torch.device("cpu")
    kind = visible_gpu_type("auto") or "cpu"
    getattr(torch, kind).set_device(gpu)
    return torch.device(kind, gpu)


@functools.cache
def _problem(device: torch.device) -> tuple[Tensor, Tensor, Tensor, bool]:
    """Return two factors of -1, 0 and 1, their product (exact in any order of summing), and whether it is right."""
    side, random = _GPU_SIDE if is_gpu(device) else _CPU_SIDE, torch.Generator().manual_seed(0)
    left, right = (torch.randint(-1, 2, (side, side), generator=random) for _ in range(2))
    kind = (
        torch.float32 if device.type == "cpu" else torch.float16
    )  # tensor cores; exact to 2048, and sums stay far below
    factors = left.to(device, kind), right.to(device, kind)
    product = torch.mm(*factors)
    # Freivalds' check, in whole numbers on the host: it shares no arithmetic with the product.
    vector, found = torch.randint(1, 1000, (side,), generator=random), product.cpu()
    expected = (left * (right * vector).sum(1)).sum(1)
    return (
        *factors,
        product,
        bool((found == found.round()).all()) and torch.equal((found.long() * vector).sum(1), expected),
    )


def _multiply(gpu: int | None, seconds: float) -> Answer:
    torch.set_num_threads(1)
    left, right, expected, correct = _problem(_device(gpu))
    product, count = torch.empty_like(expected), 0
    began, used = time.perf_counter(), time.thread_time()
    while (elapsed := time.perf_counter() - began) < seconds or not count:
        correct &= torch.equal(torch.mm(left, right, out=product), expected)  # also waits for a GPU
        count += 1
    share = 1.0 if gpu is not None else (time.thread_time() - used) / elapsed
    return {"flops": 2 * len(left) ** 3 * count / elapsed, "share": share, "correct": correct}


def compute(gpus: list[int], threads: int, seconds: float) -> Answer:
    """Measure the slowest GPU, or else an average thread. `share` is the part of the time for which it ran."""
    lanes: list[int | None] = list(gpus) or [None] * threads
    for gpu in set(lanes):
        _problem(_device(gpu))
    with ThreadPoolExecutor(len(lanes)) as pool:
        results = list(pool.map(_multiply, lanes, [seconds] * len(lanes)))
    rates = [result["flops"] for result in results]
    return {
        "flops": min(rates) if gpus else sum(rates) / len(rates),
        "share": sum(result["share"] for result in results) / len(results),
        "correct": all(result["correct"] for result in results),
    }


def open_store() -> Answer:
    """Open the one store that serves all the groups that this rank leads."""
    if not _stores:
        _stores.append(dist.TCPStore("localhost", 0, is_master=True, wait_for_workers=False))
    return {"host": socket.gethostname(), "port": _stores[0].port}


def _own_ip(store: dist.Store, route: Route, rank: int, size: int) -> str:
    """Return the address that training would give Gloo. A rank on the store's node learns it from the others."""
    store.set(f"route/{rank}", json.dumps(route))
    routes = (Route(*json.loads(store.get(f"route/{other}"))) for other in range(size))
    return rendezvous.reachable_ip(route, store_address(routes) if route.is_loopback else None)


def all_reduce(
    host: str, port: int, name: str, rank: int, size: int, backend: str, gpu: int | None, most: int, seconds: float
) -> Answer:
    os.environ.setdefault("TORCH_NCCL_BLOCKING_WAIT", "1")  # an error for us to report, and not an abort
    device, timeout = _device(gpu), timedelta(seconds=seconds)
    host = "localhost" if host == socket.gethostname() else host
    store = dist.PrefixStore(name, dist.TCPStore(host, port, timeout=timeout, wait_for_workers=False))
    with rendezvous.gloo_bound_to(_own_ip(store, rendezvous.find_route(host, port), rank, size)):
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)

    # Torch 2.4 deadlocks in ending a group while one of Gloo's threads has the last reference to a tensor.
    latest: collections.deque[torch.Tensor] = collections.deque(maxlen=4)

    def agree(flag: bool) -> bool:
        latest.append(votes := torch.tensor(float(flag), device=device))
        dist.all_reduce(votes)
        return bool(votes.item())

    def summed(count: int) -> tuple[float, bool]:
        latest.append(tensor := torch.ones(count, device=device))
        agree(False)
        began = time.perf_counter()
        dist.all_reduce(tensor)
        tensor[0].item()
        return time.perf_counter() - began, bool((tensor == size).all())

    try:
        return timed_sums(summed, agree, most)
    finally:
        dist.destroy_process_group()


PROBES = {probe.__name__: probe for probe in (devices, compute, open_store, all_reduce)}
