"""What the loop costs around the bare step, at the official sample size.

epoch     `mlhpc train` on one thread, with a core free for loading, over the bare step's rate on one thread
ranks     two single-threaded ranks, over twice one rank's rate; and over two bare steps that run side by side, which
          share the caches and memory as ranks do, but neither load nor communicate
growth    OpenCatalyst's step on batches of up to ten times the usual

The epochs are short, so the second is timed, as is the bare step's second pass: the first also grows the heap.
"""

import json
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from perf import contenders, harness
from perf.compute import steps
from perf.contenders import Workload

SHAPES = {"cosmoflow": (1, 16), "deepcam": (1, 2), "oc20": (8, 4)}  # samples in a batch, and batches in an epoch


def _epoch(case: Workload, out: Path, ranks: int, *pairs: str) -> dict[str, Any]:
    words = [
        "preset=reference",
        f"data.dir={case.root}",
        f"out={out}",
        "max_epochs=2",
        "checkpoint.every=never",
        "seed=1",
    ]
    words += [
        f"batch_size={case.size}",
        f"data.train_samples={case.size * case.batches}",
        "data.eval_samples=1",
        "threads=1",
    ]
    start = [Path(sys.executable).with_name("mpiexec"), "-n", ranks] if ranks > 1 else []
    harness.mlhpc("train", case.benchmark, *words, *pairs, start=start)
    return json.loads((out / "metrics.jsonl").read_text().splitlines()[-1])


def _bare(case: Workload, copies: int) -> float:
    """Return the total samples per second of this many unconnected processes."""
    with ThreadPoolExecutor(copies) as pool:
        runs = [pool.submit(harness.in_fresh_process, steps.timed, case, "ours", [], True) for _ in range(copies)]
    return sum(1 / run.result()[0] for run in runs)


def _round(case: Workload) -> dict[str, float]:
    with harness.scratch() as folder:
        bare, one = _bare(case, 1), _epoch(case, folder / "one", 1, "data.workers=1")["samples_per_second"]
        pair = _bare(case, 2)
        found = {
            "bare_samples_per_second": bare,
            "epoch_over_bare": one / bare,
            "pair_over_twice_bare": pair / bare / 2,
        }
        for name in ("two_ranks", "balanced")[: 1 + (case.benchmark == "oc20")]:
            two = _epoch(case, folder / name, 2, f"data.balance={name == 'balanced'}")
            found[f"{name}_over_twice_one"] = two["samples_per_second"] / (2 * one)
            found[f"{name}_over_pair"] = two["samples_per_second"] / pair
            found[f"{name}_load_balance"] = two["load_balance"]
    return found


def _growth(case: Workload) -> dict[str, Any]:
    source, found = contenders.opened(case.benchmark, case.root)[2].train, {}
    for size in (8, 24, 80):
        atoms = sum(len(source.read(index)["pos"]) for index in range(size))
        seconds, peak = harness.in_fresh_process(
            steps.timed, case._replace(size=size, batches=1, threads=harness.cores()), "ours", []
        )
        found[f"{size} frames"] = {"atoms": atoms, "ms_per_atom": 1000 * seconds * size / atoms, "peak_gb": peak / 1e9}
    return found


def main(argv: Sequence[str]) -> None:
    parser = harness.parser(__doc__)
    harness.add_frames(parser)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args(argv)
    results: dict[str, dict[str, Any]] = {}
    for benchmark in args.only:
        size, batches = SHAPES[benchmark]
        with harness.scratch() as folder:
            root = harness.full_size_data(
                benchmark, folder / "data", 80 if benchmark == "oc20" else size * batches, args.frames
            )
            case = Workload(benchmark, root, size, batches, 1)
            rounds = [_round(case) for _ in range(args.rounds)]
            results[benchmark] = found = {name: harness.spread([each[name] for each in rounds]) for name in rounds[0]}
            if benchmark == "oc20":
                found["growth"] = _growth(case)
    harness.report({"oc20_frames": "real" if args.frames else "generated", "training": results}, args.json)
