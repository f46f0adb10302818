"""What a sample costs on its way from a packed file in the page cache to a tensor in the training process.

CPU time and page faults are summed over all processes, in the steady state. The baseline is torch's `DataLoader` with
the same reader, checksum included. `dataloader_pinning` also copies each batch into a reused buffer, as torch's pinning
thread does for a GPU; the ring needs no such copy. `read_alone` is the reader filling a reused buffer, with no loader.
"""

import contextlib
import itertools
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from perf import contenders, harness
from perf.contenders import Workload

SHAPES = {"cosmoflow": (1, 16), "deepcam": (2, 4), "oc20": (16, 40)}  # samples in a batch, and batches in a pass
CONTENDERS = ("dataloader", "dataloader_pinning", "ring", "read_alone")
_PASSES, _WORKERS = 3, 2
Pass = Callable[[], Iterator[Any]]


def _usage(pids: list[int]) -> tuple[float, int]:
    """Return the CPU seconds and the page faults of these processes."""
    seconds = sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)  # the clock that clock_getcpuclockid names
    rows = [Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in pids]
    return seconds, sum(int(row[7]) + int(row[9]) for row in rows)


def _ring(benchmark: Any, source: Any, case: Workload, stack: contextlib.ExitStack) -> Pass:
    from mlhpc.cluster.memory import spare_bytes
    from mlhpc.core.data.loading import loader
    from mlhpc.core.data.sampler import Shard

    ring = stack.enter_context(contextlib.closing(loader.Loader(benchmark, {source: case.size}, spare_bytes())))
    return lambda: ring.batches(loader.Pass(source, Shard.of(range(case.size * case.batches), case.size)))


def _dataloader(benchmark: Any, source: Any, case: Workload, pinning: bool) -> Pass:
    import torch

    class Samples(torch.utils.data.Dataset):
        def __getitem__(self, index: int) -> Any:
            return source.read(index)

    options = {"num_workers": _WORKERS, "persistent_workers": True, "multiprocessing_context": "fork"}
    batches = torch.utils.data.DataLoader(
        Samples(), batch_sampler=case.indices(), collate_fn=benchmark.collate, **options
    )
    buffer = torch.zeros(2**27, dtype=torch.uint8)

    def pinned() -> Iterator[Any]:
        for batch in batches:
            for tensor in batch.values():
                buffer[: tensor.nbytes].copy_(tensor.view(-1).view(torch.uint8))
            yield batch

    return pinned if pinning else lambda: iter(batches)


def _read_alone(benchmark: Any, source: Any, case: Workload) -> Pass:
    if source.spec is None:
        return lambda: (benchmark.collate(list(map(source.read, indices))) for indices in case.indices())
    buffers = itertools.cycle([source.read(0) for _ in range(4)])  # more than the processor's caches hold
    return lambda: (source.read_into(index, next(buffers)) for index in range(case.size * case.batches))


def _measure(case: Workload, contender: str) -> dict[str, float]:
    import torch

    from mlhpc.core.config.settings import Batching
    from mlhpc.core.distributed.collectives import Group
    from mlhpc.core.distributed.device import Hardware

    # As on a GPU: the allocator is glibc's default, and a batch is not cut up for a processor's cache.
    description, settings, data = contenders.opened(case.benchmark, case.root)
    hardware = Hardware(torch.device("cpu"), threads=2**20, workers=_WORKERS)
    benchmark = description.benchmark()(settings, data.facts, Batching(1, case.size, 1), hardware, Group())
    with contextlib.ExitStack() as stack:
        if contender == "ring":
            one_pass = _ring(benchmark, data.train, case, stack)
        elif contender == "read_alone":
            one_pass = _read_alone(benchmark, data.train, case)
        else:
            one_pass = _dataloader(benchmark, data.train, case, pinning=contender == "dataloader_pinning")
        for _ in one_pass():
            pass
        pids = [os.getpid(), *(child.pid for child in multiprocessing.active_children())]
        (seconds, faults), receiving = _usage(pids), time.process_time()
        for _ in range(_PASSES):
            for _ in one_pass():
                pass
        receiving, (seconds_after, faults_after) = time.process_time() - receiving, _usage(pids)
    batches = _PASSES * case.batches
    return {
        "cpu_ms_per_sample": 1000 * (seconds_after - seconds) / (batches * case.size),
        "page_faults_per_sample": (faults_after - faults) / (batches * case.size),
        "training_process_cpu_ms_per_batch": 1000 * receiving / batches,
    }


def _compare(benchmark: str, official: Path, packed: Path, rounds: int) -> dict[str, Any]:
    size, batches = SHAPES[benchmark]
    case = Workload(benchmark, packed, size, batches, 1)
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in CONTENDERS}
    for _ in range(rounds):
        for name, found in runs.items():
            found.append(harness.in_fresh_process(_measure, case, name, OMP_NUM_THREADS="1"))
    figures = {
        name: {key: harness.spread([run[key] for run in found]) for key in found[0]} for name, found in runs.items()
    }
    cost = {name: figures[name]["cpu_ms_per_sample"]["median"] for name in CONTENDERS}
    return {**{f"ring_over_{name}": cost["ring"] / cost[name] for name in CONTENDERS if name != "ring"}, **figures}


def main(argv: Sequence[str]) -> None:
    harness.compare_formats(__doc__, argv, "pipeline", SHAPES, _compare)
