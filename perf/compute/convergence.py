"""`mlhpc train BENCH` in float32 over several seeds: epochs, the whole command's time and memory, and the checker."""

import os
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mlhpc.utils.files import read_json
from perf import contenders, harness


def _straight_chain_lddt(sample: dict[str, Any]) -> float:
    import torch

    from mlhpc.benchmarks.openfold.metric import lddt

    batch = {name: torch.from_numpy(sample[name])[None] for name in ("all_atom_positions", "all_atom_mask")}
    atoms = torch.zeros_like(batch["all_atom_positions"])
    atoms[..., 0] = 3.8 * torch.arange(atoms.shape[1])[:, None]  # angstroms between alpha carbons
    return lddt(atoms, batch).chains.item()


def trivial_score(benchmark: str, root: Path) -> float:
    """Return the score of predicting zero, background everywhere, or a straight chain."""
    import numpy as np

    source = contenders.opened(benchmark, root)[2].validation
    samples = [source.read(index) for index in range(source.count)]
    if benchmark == "openfold":
        return float(np.mean([_straight_chain_lddt(sample) for sample in samples]))
    if benchmark == "deepcam":
        return float(
            np.mean(
                [
                    ((sample["labels"] == 0).mean() + sum(kind not in sample["labels"] for kind in (1, 2))) / 3
                    for sample in samples
                ]
            )
        )
    labels = [sample["y"] if benchmark == "cosmoflow" else sample["force"][~sample["fixed"]] for sample in samples]
    return float(np.abs(np.concatenate(labels)).mean())


def _run(benchmark: str, out: Path, pairs: Sequence[str]) -> dict[str, Any]:
    began = time.perf_counter()
    command = [*harness.MLHPC, "train", benchmark, f"out={out}", "precision=fp32", *pairs]
    _, _, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    seconds, result = time.perf_counter() - began, read_json(out / "result.json")
    (out / "checkpoint.pt").unlink()
    checker = [
        "-m",
        "mlperf_logging.compliance_checker",
        "--usage=hpc",
        "--ruleset=3.0.0",
        f"--log_output={os.devnull}",
    ]
    accepted = subprocess.run([sys.executable, *checker, out / "mllog.txt"], capture_output=True).returncode == 0
    figures = {key: result[key] for key in ("status", "epochs", "eval_metric")}
    return {**figures, "seconds": seconds, "peak_gb": usage.ru_maxrss / 1e6, "checker_accepts": accepted}


def main(argv: Sequence[str]) -> None:
    parser = harness.parser(__doc__, names=(*harness.BENCHMARKS, "openfold"))
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("pairs", nargs="*", metavar="KEY=VALUE")
    args, results = parser.parse_args(argv), {}
    for benchmark in args.only:
        with harness.scratch() as folder:
            runs = [
                _run(benchmark, folder / str(seed), [f"seed={seed}", *args.pairs]) for seed in range(1, args.seeds + 1)
            ]
            results[benchmark] = {key: [run[key] for run in runs] for key in runs[0]}
            results[benchmark]["trivial_score"] = trivial_score(benchmark, folder / "1" / "generated-data")
    harness.report({"convergence": results}, args.json)
