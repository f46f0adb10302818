"""The time that `mlhpc report` takes and the size of its page, beside `mlhpc score` on the same logs.

    python -m perf report hpc_results_v1.0/Fujitsu+RIKEN/results/fugaku_82944xA64FX_tensorflow_closed/weak/cosmoflow

Each time is of a whole command, start-up included. The limits for these 648 logs are 15 s and 3 MB.
"""

import argparse
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from mlhpc.cluster import node
from mlhpc.submission.reading import discover
from perf import harness


def _seconds(*words: object) -> float:
    began = time.perf_counter()
    done = subprocess.run([sys.executable, "-m", "mlhpc", *map(str, words)], capture_output=True, text=True)
    if done.returncode > 1:
        sys.exit(done.stderr)
    return time.perf_counter() - began


def _photograph(page: Path, picture: Path) -> None:
    """Take a screenshot of the page, from its top to the first charts."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        tab = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        tab.set_viewport_size({"width": 1000, "height": 1600})
        tab.goto(page.as_uri())
        bottom = tab.locator(".legend").first.evaluate("legend => legend.getBoundingClientRect().bottom")
        tab.screenshot(path=picture, clip={"x": 0, "y": 0, "width": 1000, "height": bottom + 10})


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path", type=Path, help="a results folder or repository")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--picture", type=Path, help="save the top of the page, as in docs/report.png")
    args = parser.parse_args(argv)
    with harness.scratch() as scratch:
        page = scratch / "report.html"
        rounds = [
            (_seconds("report", args.path, "--out", page), _seconds("score", args.path)) for _ in range(args.repeats)
        ]
        size = page.stat().st_size
        if args.picture:
            _photograph(page, args.picture)
    logs = sum(len(folder.logs) + len(folder.pruned) for folder in discover.find(args.path))
    times, ratio = [report for report, _ in rounds], statistics.median(report / score for report, score in rounds)
    print(node.hardware()["host_processor_model_name"])
    print(
        f"{logs} logs: {size / 1e6:.2f} MB in {statistics.median(times):.1f} s ({min(times):.1f} to {max(times):.1f}),"
        f" {ratio:.1f} times as long as `mlhpc score`"
    )
