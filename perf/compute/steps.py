"""A training step at the official sample size: ours, in float32 and in the default precision, beside the baseline.

Each contender runs in a process of its own, they take turns, and all have the same threads. A round is one pass over
the same batches, after untimed steps. `baseline_kept_memory` is the baseline with our allocator setting.
OpenCatalyst also runs with `compile=true`. CosmoFlow's baseline needs the `perf` extra.
"""

import importlib.util
import sys
import time
from collections.abc import Sequence
from typing import Any

from perf import contenders, harness
from perf.contenders import Workload

# Samples in a batch, and batches in a round. Frames differ in size, so OpenCatalyst takes several.
SHAPES = {"cosmoflow": (1, 6), "deepcam": (1, 1), "oc20": (4, 4)}
_SETTINGS = {
    "ours_fp32": ["precision=fp32"],
    "compiled_fp32": ["precision=fp32", "compile=true"],
    "compiled": ["compile=true"],
}
_UNTIMED = {"cosmoflow": 4, "deepcam": 1, "oc20": 1}  # steps; the heap grows in the first few
# Per sample, of the network as it is written; for OpenCatalyst, of its 192-wide layers on the mean frame.
NOMINAL_GFLOP = {"cosmoflow": 192, "deepcam": 1965}
_OC20_MFLOP_PER_EDGE = 12 * (192 * 192 + 3 * (9 * 192 * 192 + 2 * 64 * 192)) / 1e6


def timed(case: Workload, contender: str, pairs: Sequence[str], second_pass: bool = False) -> tuple[float, int]:
    """Return the seconds per sample and the peak memory. With `second_pass`, every batch has an untimed step first."""
    if contender == "baseline_kept_memory":
        from mlhpc.core.distributed.allocator import keep_freed_memory

        keep_freed_memory()
    if contender.startswith("baseline"):
        step = contenders.baseline(case)
    else:
        step = contenders.ours(case, [*pairs, *_SETTINGS.get(contender, [])])

    def now() -> float:
        if case.device == "cuda":
            sys.modules["torch"].cuda.synchronize()
        return time.perf_counter()

    for number in range(case.batches if second_pass or case.device == "cuda" else _UNTIMED[case.benchmark]):
        step(number % case.batches)
    began = now()
    for number in range(case.batches):
        step(number)
    seconds = (now() - began) / (case.size * case.batches)
    return seconds, sys.modules["torch"].cuda.max_memory_allocated() if case.device == "cuda" else harness.peak_bytes()


def machine_peak(threads: int) -> tuple[float, str]:
    """Return the best float32 GFLOP/s of a large matrix product, by BLAS or by oneDNN, and the default precision."""
    import torch

    from mlhpc.core.config.settings import Settings
    from mlhpc.core.distributed import device

    precision = device.configure(Settings(threads=threads, device="cpu"), 0, threads).precision
    a, b = torch.randn(2, 2048, 2048)
    image, kernel = a.view(1, 2048, 1, 2048).permute(0, 3, 1, 2), b.view(2048, 2048, 1, 1)
    times = []
    for product in [lambda: a @ b, lambda: torch.conv2d(image, kernel)] * 6:
        began = time.perf_counter()
        product()
        times.append(time.perf_counter() - began)
    return 2 * 2048**3 / min(times) / 1e9, precision


def _nominal_gflop(case: Workload) -> float:
    if case.benchmark in NOMINAL_GFLOP:
        return NOMINAL_GFLOP[case.benchmark]
    source = contenders.opened(case.benchmark, case.root)[2].train
    edges = [len(source.read(index)["cell_offsets"]) for indices in case.indices() for index in indices]
    return _OC20_MFLOP_PER_EDGE * sum(edges) / len(edges) / 1000


def compare(case: Workload, names: Sequence[str], rounds: int, pairs: Sequence[str]) -> dict[str, Any]:
    runs: dict[str, list[tuple[float, int]]] = {name: [] for name in names}
    for number in range(rounds):
        for name in names:
            runs[name].append(harness.in_fresh_process(timed, case, name, pairs))
            print(f"{case.benchmark}, round {number + 1}, {name}: {runs[name][-1][0]:.4g} s", file=sys.stderr)
    runs.setdefault("ours", runs["ours_fp32"])
    if "compiled_fp32" in runs:
        runs.setdefault("compiled", runs["compiled_fp32"])
    seconds = {name: harness.spread([run[0] for run in found]) for name, found in runs.items()}
    memory = {name: max(run[1] for run in found) / 1e9 for name, found in runs.items()}

    def ratio(slow: str, fast: str) -> float | None:
        return seconds[slow]["median"] / seconds[fast]["median"] if {slow, fast} <= seconds.keys() else None

    return {
        "speedup": ratio("baseline", "ours"),
        "speedup_fp32": ratio("baseline", "ours_fp32"),
        "speedup_fp32_over_kept_memory": ratio("baseline_kept_memory", "ours_fp32"),
        "default_over_fp32": ratio("ours_fp32", "ours"),
        "speedup_compiled": ratio("baseline", "compiled"),
        "compiled_over_eager_fp32": ratio("ours_fp32", "compiled_fp32"),
        "memory_ratio": memory["ours_fp32"] / memory["baseline"] if "baseline" in memory else None,
        "batch_size": case.size,
        "samples_per_second": 1 / seconds["ours"]["median"],
        "seconds_per_sample": seconds,
        "peak_gb": memory,
    }


def main(argv: Sequence[str]) -> None:
    parser = harness.parser(__doc__)
    harness.add_frames(parser)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=harness.cores())
    parser.add_argument("--no-baseline", action="store_true", help="time only our own steps")
    parser.add_argument("pairs", nargs="*", metavar="KEY=VALUE", help="settings for our steps")
    args = parser.parse_args(argv)
    peak, precision = harness.in_fresh_process(machine_peak, args.threads)
    results = {}
    for benchmark in args.only:
        names = ["ours_fp32", "compiled_fp32"] if benchmark == "oc20" else ["ours_fp32"]
        if precision != "fp32":
            names += [name.removesuffix("_fp32") for name in names]
        if benchmark == "cosmoflow" and not importlib.util.find_spec("tensorflow"):
            print("cosmoflow has no baseline without TensorFlow: pip install '.[perf]'", file=sys.stderr)
        elif not args.no_baseline:
            names = ["baseline", *names, "baseline_kept_memory"]
        size, batches = SHAPES[benchmark]
        with harness.scratch() as folder:
            root = harness.full_size_data(benchmark, folder, size * batches, args.frames)
            case = Workload(benchmark, root, size, batches, args.threads)
            results[benchmark] = found = compare(case, names, args.rounds, args.pairs)
            found["share_of_peak_fp32"] = (
                _nominal_gflop(case) / found["seconds_per_sample"]["ours_fp32"]["median"] / peak
            )
    document = {"threads": args.threads, "default_precision": precision, "matmul_peak_gflops": peak}
    harness.report({**document, "oc20_frames": "real" if args.frames else "generated", "steps": results}, args.json)
