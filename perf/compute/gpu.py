"""The GPU check, for one card: the tests marked `gpu`, then `mlhpc bench --tune` on each benchmark.

All of it ends within --minutes. The tests may take half, and the benchmarks share what they leave. The tests cover
OpenFold too, but tuning it takes minutes for each trial, so ask for that with --only openfold --minutes 30.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mlhpc.utils import process
from mlhpc.utils.files import write_json
from perf import harness

_START_SECONDS = 5  # of a command, before its own bench.minutes begin
_MOST_TESTS_AT_ONCE = 12  # each takes a few GB of the card


def _card() -> str | None:
    import torch

    from mlhpc.core.distributed.device import Hardware, visible_gpu_type

    return Hardware(torch.device(visible_gpu_type("auto") or "cpu")).gpu_name


def _tests(seconds: float) -> str:
    """Run the tests, and show each verdict as it comes. They spend their time starting and compiling, on the host."""
    words = [sys.executable, "-m", "pytest", "-v", "-m", "gpu and not exhaustive"]
    words += ["-n", str(min(_MOST_TESTS_AT_ONCE, harness.cores()))]
    environment = {**os.environ, "MLHPC_TEST_NO_FORK": "1"}  # no GPU's driver survives a fork
    with subprocess.Popen(words, cwd=Path(__file__).parents[2], env=environment, stdout=sys.stderr) as tests:
        if process.ended_within(tests, seconds):
            return "failed" if tests.returncode else "passed"
        process.kill_descendants(tests.pid)
        tests.kill()
    return f"unfinished after {seconds:.0f} s"


def tuned(benchmark: str, seconds: float, out: Path) -> dict[str, Any]:
    """Tune one benchmark at the official sample size. A failure is reported, so that it costs no other's figures."""
    words = [benchmark, f"--tune={out / f'{benchmark}.yaml'}", f"out={out / benchmark}", "--json"]
    words.append(f"bench.minutes={max(seconds - _START_SECONDS, 1) / 60}")
    done = subprocess.run([*harness.MLHPC, "bench", *words], capture_output=True, text=True)
    if done.returncode:
        return {"error": done.stderr.strip().rpartition("\n")[2]}
    document = json.loads(done.stdout)
    (size,) = document["sizes"]
    kept = ("samples_per_second", "published_h100_samples_per_second", "peak_device_memory_bytes")
    trials = {f"trial {number}": trial for number, trial in enumerate(document["trials"], 1)}
    winner = {key: document["tuned"][key] for key in ("settings", "speed_up", "untried")}
    return {key: size[key] for key in kept} | winner | trials


def main(argv: Sequence[str]) -> int:
    parser = harness.parser(__doc__, names=(*harness.BENCHMARKS, "openfold"))
    parser.set_defaults(only=harness.BENCHMARKS)
    parser.add_argument("--minutes", type=float, default=8)
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"))
    args = parser.parse_args(argv)
    deadline = time.monotonic() + 60 * args.minutes
    card = harness.in_fresh_process(_card)
    if card is None:
        parser.error("no GPU is visible")
    document: dict[str, Any] = {"gpu": card, "tests": _tests(30 * args.minutes), "tuned": {}}
    for done, benchmark in enumerate(args.only):
        share = (deadline - time.monotonic()) / (len(args.only) - done)
        with harness.scratch() as folder:
            document["tuned"][benchmark] = tuned(benchmark, share, folder)
        write_json(args.out, document)
    harness.report(document, args.json)
    has_failed = any("error" in found for found in document["tuned"].values())
    return 0 if document["tests"] == "passed" and not has_failed else 1
