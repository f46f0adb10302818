"""How closely the start barrier starts many instances, and what the supervisor costs, with a stand-in for training.

python -m perf launch gate          256 instances on a test cluster of 16 Slurm nodes; needs root and Slurm
python -m perf launch supervisor    up to 1,000 local instances at once
"""

import argparse
import contextlib
import json
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil

from tests.support import cluster

_INSTANCE_BYTES = 20e6  # an agent and a stand-in
_STAND_IN = shlex.join([sys.executable, str(Path(__file__).with_name("launch_stand_in.py"))])


def _command(out: Path, instances: int, *words: str) -> list[str]:
    patient = ["launch.quorum=1", "timeout.start=900", "device=cpu", f"site.wrapper={_STAND_IN}"]
    start = [sys.executable, "-m", "mlhpc", "launch", "throughput", "cosmoflow"]
    return [*start, f"out={out}", f"launch.instances={instances}", *patient, *words]


def _figures(out: Path) -> dict[str, Any]:
    document = json.loads((out / "launch.json").read_text())
    starts = [run["run_start"] for run in document["instances"] if run["status"] == "success"]
    return {
        "instances": len(document["instances"]),
        "through the gate": document["gate"]["ready"],
        "succeeded": len(starts),
        "seconds to the gate": round(document["gate"]["time"] - document["supervisors"][0]["began"], 1),
        "spread of starts, s": round(max(starts) - min(starts), 3),
    }


def gate(instances: int, nodes: int, single_step: bool) -> dict[str, Any]:
    with cluster.running(nodes) as slurm:
        out = slurm.home / "launch"
        words = ["site=slurm", f"site.single_step={single_step}", "site.env.STAND_IN_SECONDS=5"]
        job = json.loads(slurm.run(*_command(out, instances, *words), "--json"))["jobs"][0]
        while slurm.has_job(job):
            time.sleep(3)
        return {"single step": single_step, **_figures(out)}


def supervisor(instances: int) -> dict[str, Any]:
    """Measure the supervisor's own time and peak memory, with the score and the check but not its children."""
    with tempfile.TemporaryDirectory() as folder:
        out, words = Path(folder, "launch"), [f"site.ranks_per_node={instances}", "site.env.STAND_IN_SECONDS=5"]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with psutil.Popen(_command(out, instances, *words), **quiet) as process:
            peak = 0
            while process.status() != psutil.STATUS_ZOMBIE:
                with contextlib.suppress(IndexError):
                    peak = int(Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0])
                time.sleep(0.05)
            seconds = sum(process.cpu_times()[:2])
        return {**_figures(out), "supervisor CPU s": round(seconds, 2), "supervisor MB": round(peak * 1024 / 1e6)}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", nargs="?", choices=("gate", "supervisor"), help="by default both")
    parser.add_argument("--instances", type=int, nargs="+", help="by default 256, and 125 250 500 1000")
    parser.add_argument("--nodes", type=int, default=16)
    args = parser.parse_args(argv)
    if args.part != "supervisor":
        if obstacle := cluster.obstacle():
            print(f"the gate is not measured: {obstacle}")
        for count in [] if obstacle else args.instances or [256]:
            for single_step in (False, True):
                print(json.dumps(gate(count, args.nodes, single_step)), flush=True)
    if args.part != "gate":
        for count in args.instances or [125, 250, 500, 1000]:
            if count * _INSTANCE_BYTES > psutil.virtual_memory().available:
                print(f"{count} instances are not measured: they need {count * _INSTANCE_BYTES / 1e9:.0f} GB")
            else:
                print(json.dumps(supervisor(count)), flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
