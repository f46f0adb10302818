"""The GPU check, for one card: the tests marked `gpu`, then steps at the official sizes beside the baselines.

Keras on `tensorflow-cpu` is no baseline for a GPU, so CosmoFlow has none here.
"""

import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mlhpc.utils.files import write_json
from perf import harness
from perf.compute import steps
from perf.contenders import Workload

SHAPES = {"cosmoflow": (1, 8), "deepcam": (2, 3), "oc20": (8, 8)}  # samples in a batch, and batches
BEST_PUBLISHED = {"cosmoflow": 224, "deepcam": 82, "oc20": 375}  # training samples/s per H100


def _card() -> str | None:
    import torch

    return torch.cuda.get_device_name() if torch.cuda.is_available() else None


def _rates(benchmark: str, frames: Path | None) -> dict[str, Any]:
    contenders = {"ours": [], "ours_graphs": ["gpu.graphs=true"], "ours_fp32": []}
    size, batches = SHAPES[benchmark]
    found: dict[str, Any] = {"batch_size": size, "best_published_h100": BEST_PUBLISHED[benchmark]}
    with harness.scratch() as folder:
        case = Workload(
            benchmark, harness.full_size_data(benchmark, folder, size * batches, frames), size, batches, 4, "cuda"
        )
        for name, pairs in (contenders if benchmark == "cosmoflow" else {**contenders, "baseline": []}).items():
            try:
                seconds, peak = harness.in_fresh_process(steps.timed, case, name, pairs)
                found[name] = {"samples_per_second": 1 / seconds, "peak_gb": peak / 1e9}
            except RuntimeError as error:  # one path that fails must not cost the others' figures
                found[name] = {"error": str(error)}
    return found


def main(argv: Sequence[str]) -> int:
    parser = harness.parser(__doc__)
    harness.add_frames(parser)
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"))
    args = parser.parse_args(argv)
    card = harness.in_fresh_process(_card)
    if card is None:
        parser.error("no GPU is visible")
    tests = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "-n", str(min(4, harness.cores()))]
    passed = subprocess.run(tests, cwd=Path(__file__).parents[2], stdout=sys.stderr).returncode == 0
    document: dict[str, Any] = {"gpu": card, "tests_passed": passed, "steps": {}}
    for benchmark in args.only:
        document["steps"][benchmark] = _rates(benchmark, args.frames)
        write_json(args.out, document)
    harness.report(document, args.json)
    return 0 if passed and "'error'" not in str(document["steps"]) else 1
