"""What `mlhpc prune` would gain on published throughput results, and how long its search takes.

python -m perf pruning hpc_results_v1.0 hpc_results_v2.0 hpc_results_v3.0
"""

import argparse
import random
import time
from collections.abc import Sequence
from pathlib import Path

from mlhpc.errors import InputError
from mlhpc.submission.reading import discover, folders
from mlhpc.submission.scoring import prune
from mlhpc.submission.scoring.subset import PrunableRun, best_subset


def gain(folder: folders.Folder) -> str:
    try:
        options = prune.plan(folder.path).options
    except InputError as error:
        return str(error).removeprefix(f"{folder.path}: ")
    before, after = options[0], options[-1]
    figures = (f"{o.models} in {o.ttta_minutes:.2f} min, {o.models_per_minute:.3f} a minute" for o in (before, after))
    return f"{' -> '.join(figures)} ({after.models_per_minute / before.models_per_minute - 1:+.1%})"


def search_seconds(size: int, limit: float) -> float:
    """Time the search on runs that start within a minute and take ten minutes an epoch, for about 18 epochs."""
    chance = random.Random(0)
    runs = [(chance.uniform(0, 1), round(chance.gauss(18, 1))) for _ in range(size)]
    candidates = [PrunableRun(start, start + epochs * chance.gauss(10, 0.2), epochs) for start, epochs in runs]
    began = time.process_time()
    best_subset(candidates, 10, limit)
    return time.process_time() - began


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("repositories", type=Path, nargs="*")
    for repository in parser.parse_args(argv).repositories:
        for folder in discover.find(repository):
            if folder.metric == "throughput":
                print(f"{folder.path}\n    {gain(folder)}")
    for size in (1000, 10_000):
        loose, tight = (search_seconds(size, limit) for limit in (17.5, 18.2))
        print(f"search of {size} runs: {loose:.2f} CPU s; {tight:.2f} where the convergence test fails on all together")
