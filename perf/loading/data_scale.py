"""How start-up grows with the number of files and ranks, and a conversion's memory with the data.

Start-up is the time from the command to `run_start`, on a folder of hard links to a few small samples.
"""

import contextlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil

from perf import contenders, harness


def _linked(root: Path, count: int, side: int = 32) -> Path:
    harness.mlhpc("data", "generate", "cosmoflow", root, "train=16", "validation=4", f"side={side}")
    originals = sorted(root.glob("train/*"))
    for number in range(count - len(originals)):
        os.link(originals[number % 16], root / "train" / f"21688988_univ_ics_2019-03_a{number:08}_000.tfrecord")
    return root


def _peak_megabytes(*words: object) -> float:
    """Return the peak memory of the command's largest process."""
    process, peak = psutil.Popen(list(map(str, words)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL), 0
    while process.poll() is None:
        with contextlib.suppress(psutil.Error, OSError, IndexError):
            for member in [process, *process.children(recursive=True)]:
                peak = max(peak, int(Path(f"/proc/{member.pid}/status").read_text().partition("VmHWM:")[2].split()[0]))
        time.sleep(0.1)
    if process.returncode:
        sys.exit(f"failed: {' '.join(map(str, words))}")
    return peak / 1000


def _start(root: Path, out: Path, *pairs: str, ranks: int = 1) -> dict[str, float]:
    start = [Path(sys.executable).with_name("mpiexec"), "-n", ranks] if ranks > 1 else []
    words = [
        "train",
        "cosmoflow",
        f"data.dir={root}",
        f"out={out}",
        "max_steps=1",
        "batch_size=1",
        "checkpoint.every=never",
    ]
    began = time.time()
    peak = _peak_megabytes(*start, *harness.MLHPC, *words, *pairs)
    record = next(line for line in (out / "mllog.txt").read_text().splitlines() if '"run_start"' in line)
    return {"seconds": json.loads(record.partition(" ")[2])["time_ms"] / 1000 - began, "peak_mb": peak}


def main(argv: Sequence[str]) -> None:
    parser = harness.parser(__doc__, benchmarks=False)
    parser.add_argument("--files", type=int, default=500_000)
    args = parser.parse_args(argv)
    found: dict[str, Any] = {"files": args.files}
    with harness.scratch() as folder:
        few, many = _linked(folder / "few", 16), _linked(folder / "many", args.files)
        began = time.perf_counter()
        contenders.opened("cosmoflow", many)
        found["list_and_probe_seconds"] = time.perf_counter() - began
        found["start_up"] = {
            "16 files": _start(few, folder / "a"),
            "all files, without the flush": _start(many, folder / "b", "cache.flush=false"),
            "all files": _start(many, folder / "c"),
            **{
                f"{ranks} ranks": _start(many, folder / str(ranks), "cache.flush=false", ranks=ranks)
                for ranks in (2, 4)
            },
        }
        found["conversion_peak_mb"] = {}
        for count in (100, 1000):
            words = [
                "data",
                "convert",
                "cosmoflow",
                _linked(folder / f"source-{count}", count, 64),
                folder / f"packed-{count}",
            ]
            found["conversion_peak_mb"][f"{count} samples"] = _peak_megabytes(*harness.MLHPC, *words)
    harness.report({"data_scale": found}, args.json)
