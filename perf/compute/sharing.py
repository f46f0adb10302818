"""Two runs that share a machine's cores without knowing of each other, beside one that has them to itself.

Each figure is the samples per second of a run's last epoch. `spinning` and `sleeping` fix OpenMP's wait, as its own
default and as OMP_WAIT_POLICY=passive do; `default` is ours, which spins only while the cores are free.

alone_over_spinning   the default's rate over that of spinning, for one run; 1 means that it costs nothing
share_of_alone        the mean rate of the two runs over that of one alone; 0.5 is a fair share
"""

import json
import os
import statistics
import subprocess
from collections.abc import Sequence

from perf import harness

_POLICIES = {"default": {}, "spinning": {"GOMP_SPINCOUNT": "300000"}, "sleeping": {"OMP_WAIT_POLICY": "passive"}}
_UNSET = ("OMP_NUM_THREADS", "OMP_WAIT_POLICY", "GOMP_SPINCOUNT")


def _rate(benchmark: str, policy: str, runs: int, samples: int) -> float:
    environment = {name: value for name, value in os.environ.items() if name not in _UNSET} | _POLICIES[policy]
    words = [*harness.MLHPC, "train", benchmark, "max_epochs=2", "target=1e-9", "seed=1", "checkpoint.every=never"]
    words += [f"data.generate.train={samples}", "data.generate.validation=4"]
    with harness.scratch() as scratch:
        folders = [scratch / str(number) for number in range(runs)]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        for process in [subprocess.Popen([*words, f"out={out}"], env=environment, **quiet) for out in folders]:
            process.wait()
        epochs = [json.loads((out / "metrics.jsonl").read_text().splitlines()[-1]) for out in folders]
    return statistics.mean(epoch["samples_per_second"] for epoch in epochs)


def main(words: Sequence[str]) -> None:
    parser = harness.parser(__doc__, benchmarks=False)
    parser.add_argument("--benchmark", choices=("oc20", "cosmoflow"), default="oc20")
    parser.add_argument("--samples", type=int, default=96, help="in an epoch")
    parser.add_argument("--rounds", type=int, default=3, help="of the lone runs, whose medians are compared")
    args = parser.parse_args(words)
    rounds = [
        {policy: _rate(args.benchmark, policy, 1, args.samples) for policy in _POLICIES} for _ in range(args.rounds)
    ]
    alone = {policy: statistics.median(rates[policy] for rates in rounds) for policy in _POLICIES}
    samples = {"spinning": max(8, args.samples // 8)}  # such a pair would take minutes
    pair = {policy: _rate(args.benchmark, policy, 2, samples.get(policy, args.samples)) for policy in _POLICIES}
    figures = {
        "alone": alone,
        "each of two": pair,
        "alone_over_spinning": alone["default"] / alone["spinning"],
        "share_of_alone": pair["default"] / alone["default"],
    }
    harness.report(figures, args.json)
