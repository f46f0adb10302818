"""How long `mlhpc bench` takes with no data, and its rate over that of a whole second epoch of `mlhpc train`.

Both have the reference preset and generated samples of the official size. An epoch has the steps that were timed.
"""

import json
import time
from collections.abc import Sequence
from typing import Any

from perf import harness


def _compared(benchmark: str, most_steps: int | None) -> dict[str, Any]:
    with harness.scratch() as folder:
        began = time.monotonic()
        (size,) = harness.mlhpc("bench", benchmark, f"out={folder / 'bench'}")["sizes"]
        wall_seconds = time.monotonic() - began
        words = [f"{key}={value}" for key, value in size["settings"].items() if key.startswith("data.generate.")]
        steps = min(size["steps"], most_steps or size["steps"])
        words += [f"data.generate.train={steps * size['batch_size']}", "data.generate.validation=1"]
        words += ["preset=reference", "submission.division=open", "seed=1", "max_epochs=2", "checkpoint.every=never"]
        harness.mlhpc("train", benchmark, f"out={folder / 'train'}", *words)
        epoch = json.loads((folder / "train" / "metrics.jsonl").read_text().splitlines()[-1])
    return {
        "wall_seconds": wall_seconds,
        **{key: size[key] for key in ("steps", "samples_per_second", "noise")},
        "epoch_steps": steps,
        "epoch_samples_per_second": epoch["samples_per_second"],
        "bench_over_epoch": size["samples_per_second"] / epoch["samples_per_second"],
    }


def main(argv: Sequence[str]) -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--epoch-steps", type=int, help="the most steps in an epoch")
    args = parser.parse_args(argv)
    harness.report({benchmark: _compared(benchmark, args.epoch_steps) for benchmark in args.only}, args.json)
