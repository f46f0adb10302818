"""CPU time to load one sample of the official size, up to the normalised float32 batch, from the page cache.

Each contender runs on one thread, in a process of its own, and they take turns. The baselines do what the reference
does; CosmoFlow's and OpenCatalyst's need the `perf` extra. `baseline_kept_memory` has our allocator setting.
"""

import dataclasses
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from perf import contenders, harness
from perf.contenders import Workload

SHAPES = {"cosmoflow": (1, 8), "deepcam": (1, 6), "oc20": (8, 100)}  # samples in a batch, and batches


def _ours(case: Workload) -> Callable[[], None]:
    from mlhpc.benchmarks.cosmoflow.model import normalised

    benchmark, source = contenders.plugged(case)
    if case.benchmark == "oc20":  # whole batches, as for a GPU
        benchmark.hardware = dataclasses.replace(benchmark.hardware, threads=1000)
    finish: Any = {"cosmoflow": lambda batch: normalised(batch["x"], True), "oc20": len}.get(case.benchmark)

    def load() -> None:
        for indices in case.indices():
            (finish or benchmark.normalised)(benchmark.collate([source.read(index) for index in indices]))

    return load


def _baseline(case: Workload) -> Callable[[], None]:
    if case.benchmark == "cosmoflow":
        from perf.baselines import cosmoflow

        cosmoflow.use_threads(1)
        paths = sorted(case.root.glob("train/*.tfrecord"))
        work, items = len, cosmoflow.dataset(paths, (128, 128, 128, 4))
    elif case.benchmark == "deepcam":
        from perf.baselines import deepcam

        work, items = deepcam.loader(case.root), sorted(case.root.glob("train/*.h5"))
    else:
        import lmdb

        from perf.baselines import oc20

        database = lmdb.open(str(min(case.root.glob("train/*.lmdb"))), subdir=False, readonly=True, lock=False)
        work, items = (
            lambda indices: oc20.load([database.begin().get(b"%d" % index) for index in indices]),
            case.indices(),
        )

    def load() -> None:
        for item in items:
            work(item)

    return load


def _cpu_milliseconds(case: Workload, contender: str) -> float:
    if contender == "baseline_kept_memory":
        from mlhpc.core.distributed.allocator import keep_freed_memory

        keep_freed_memory()
    load = _baseline(case) if contender.startswith("baseline") else _ours(case)
    load()
    began = time.process_time()
    load()
    load()
    return 1000 * (time.process_time() - began) / (2 * case.size * case.batches)


def _compare(benchmark: str, official: Path, packed: Path, rounds: int) -> dict[str, Any]:
    size, batches = SHAPES[benchmark]
    runs: dict[str, list[float]] = {"baseline": [], "official": [], "packed": [], "baseline_kept_memory": []}
    for _ in range(rounds):
        for name, found in runs.items():
            case = Workload(benchmark, packed if name == "packed" else official, size, batches, 1)
            found.append(harness.in_fresh_process(_cpu_milliseconds, case, name, OMP_NUM_THREADS="1"))
    times = {name: harness.spread(found) for name, found in runs.items()}
    ratios = {f"speedup_{name}": times["baseline"]["median"] / times[name]["median"] for name in ("official", "packed")}
    return {**ratios, "cpu_ms_per_sample": times}


def main(argv: Sequence[str]) -> None:
    harness.compare_formats(__doc__, argv, "loaders", SHAPES, _compare)
