"""`mlhpc score` beside MLCommons' package checker and summariser, and as the number of logs grows.

    python -m perf scoring hpc_results_v1.0/Fujitsu+RIKEN/results/fugaku_82944xA64FX_tensorflow_closed/weak/cosmoflow

Every figure is of a whole command, start-up included, on a scratch tree that holds only this result.
"""

import argparse
import json
import re
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from mlhpc.cluster import node
from mlhpc.submission.reading import discover, folders


class Cost(NamedTuple):
    wall: float
    cpu: float
    output: str


def _cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _timed(scratch: Path, *words: object) -> Cost:
    began, cpu = time.perf_counter(), _cpu_seconds()
    done = subprocess.run([sys.executable, "-m", *map(str, words)], cwd=scratch, capture_output=True, text=True)
    if done.returncode > 1 or "Traceback" in done.stderr:
        sys.exit(f"{words[0]} failed:\n{done.stderr[-2000:]}")
    return Cost(time.perf_counter() - began, _cpu_seconds() - cpu, done.stdout)


def side_by_side(folder: folders.Folder, scratch: Path, repeats: int) -> None:
    assert folder.organisation and folder.system_file
    root = scratch / "submitter"
    shutil.copytree(folder.path, root / folder.location.relative_to(folder.organisation))
    (root / "systems").mkdir()
    shutil.copy(folder.system_file, root / "systems")
    commands = {
        "mlhpc score": ("mlhpc", "score", root, "--rules", folder.rule_set),
        "mlhpc check": ("mlhpc", "check", root, "--rules", folder.rule_set),
        "package checker": ("mlperf_logging.package_checker", root, "hpc", folder.rule_set),
        "summariser": ("mlperf_logging.result_summarizer", root, "hpc", folder.rule_set),
    }
    rounds = [{name: _timed(scratch, *words) for name, words in commands.items()} for _ in range(repeats)]
    print(f"{len(folder.logs) + len(folder.pruned)} logs; medians of {repeats} rounds, the commands taking turns")
    for clock in ("wall", "cpu"):
        seconds = {name: [getattr(costs[name], clock) for costs in rounds] for name in commands}
        ours, checker, summariser = (seconds[name] for name in ("mlhpc score", "package checker", "summariser"))
        shares = [a / (b + c) for a, b, c in zip(ours, checker, summariser, strict=True)]
        times = ", ".join(f"{name} {statistics.median(values):.2f} s" for name, values in seconds.items())
        print(f"{clock}: {times}; share {statistics.median(shares):.3f} ({min(shares):.3f} to {max(shares):.3f})")


def growth(folder: folders.Folder, scratch: Path, sizes: list[int]) -> None:
    """Time the scoring of ever more copies of the folder's logs, each with a seed of its own."""
    texts, many, written = [(folder.path / name).read_bytes() for name in folder.logs], scratch / "many", 0
    many.mkdir()
    for size in sorted(sizes):
        for index in range(written, size):
            text = re.sub(rb'("seed", "value": )"?\d+"?', rb"\g<1>%d" % (index + 1), texts[index % len(texts)])
            (many / f"result_{index}.txt").write_bytes(text)
        written = size
        cost = _timed(scratch, "mlhpc", "score", many, "--metric", "throughput", "--rules", folder.rule_set, "--json")
        scored = json.loads(cost.output)["results"][0]["M_scored"]
        print(
            f"{scored} logs scored: wall {cost.wall:.2f} s, cpu {cost.cpu:.2f} s, {1000 * cost.cpu / size:.2f} ms a log"
        )


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="a throughput result within a submission tree")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--sizes", type=int, nargs="*", default=[1250, 2500, 5000, 10000])
    args = parser.parse_args(argv)
    folder = discover.find(args.folder)[0]
    if folder.organisation is None:
        parser.error(f"{args.folder} is not results/<system>/weak/<benchmark> of a submission tree")
    print(node.hardware()["host_processor_model_name"])
    with tempfile.TemporaryDirectory() as scratch:
        if args.repeats:
            side_by_side(folder, Path(scratch), args.repeats)
        growth(folder, Path(scratch), args.sizes)
