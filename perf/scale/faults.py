"""Plants faults, and says whether `mlhpc assess` names each first, and none of them in a healthy run.

Each is planted from outside, as it would occur:

  loader     the data lies on a disk of its own (a loop device) that a control group limits to 1 MB/s
  threads    OMP_NUM_THREADS is four times the cores
  slow-rank  a busy process shares the cores of the second of two ranks
  link       on the test Slurm cluster, tc limits one node's link to 400 Mbit/s

The loader and the cluster need root. Run it on an otherwise idle machine with two cores or more.
"""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from mlhpc.cluster.cpus import equal_part
from mlhpc.diagnose.assess import measurements
from perf import harness
from tests.support import cluster

Start = tuple[Sequence[object], Sequence[object]]  # the words before `mlhpc assess BENCH`, and those after it
_DISK_BYTES_PER_SECOND = 1_000_000


class Unavailable(Exception):
    """The fault cannot be planted on this machine."""


def _run(*words: object) -> str:
    try:
        return subprocess.run(list(map(str, words)), capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError) as error:
        raise Unavailable(f"{words[0]}: {getattr(error, 'stderr', error)}".strip()) from None


@contextlib.contextmanager
def _as_given(benchmark: str, folder: Path, *words: str) -> Iterator[Start]:
    yield (), words


@contextlib.contextmanager
def _slow_disk(benchmark: str, folder: Path) -> Iterator[Start]:
    image, disk, groups = folder / "disk.img", folder / "disk", Path("/sys/fs/cgroup")
    old = (groups / "blkio").is_dir()  # version 1 of control groups
    group = (groups / "blkio" if old else groups) / f"mlhpc-faults-{os.getpid()}"
    disk.mkdir()
    _run("mkfs.ext4", "-q", image, "1G")
    with contextlib.ExitStack() as stack:
        _run("mount", "-o", "loop", image, disk)
        stack.callback(_run, "umount", disk)
        harness.mlhpc("data", "generate", benchmark, disk / "data")
        device = f"{os.major(disk.stat().st_dev)}:{os.minor(disk.stat().st_dev)}"
        try:
            group.mkdir()
            stack.callback(group.rmdir)
            limit = group / ("blkio.throttle.read_bps_device" if old else "io.max")
            limit.write_text(f"{device} {'' if old else 'rbps='}{_DISK_BYTES_PER_SECOND}")
        except OSError as error:
            raise Unavailable(f"cannot limit a disk: {error}") from None
        yield ("sh", "-c", 'echo $$ >"$0" && exec "$@"', group / "cgroup.procs"), (f"data.dir={disk / 'data'}",)


@contextlib.contextmanager
def _many_threads(benchmark: str, folder: Path) -> Iterator[Start]:
    yield ("env", f"OMP_NUM_THREADS={4 * harness.cores()}"), ()


@contextlib.contextmanager
def _busy_neighbour(benchmark: str, folder: Path) -> Iterator[Start]:
    with contextlib.ExitStack() as stack:
        for cpu in equal_part(1, 2):
            # In a session of its own, as a rank is: Linux may divide a processor among sessions first.
            words = ["taskset", "-c", str(cpu), sys.executable, "-c", "while True: pass"]
            stack.callback(stack.enter_context(subprocess.Popen(words, start_new_session=True)).kill)
        yield (), ("launch.ranks=2",)


@contextlib.contextmanager
def _two_nodes(benchmark: str, folder: Path, rate: str | None = None) -> Iterator[Start]:
    if obstacle := cluster.obstacle():
        raise Unavailable(obstacle)
    with cluster.running(2) as slurm:
        if rate:
            tc = shutil.which("tc", path=f"{os.environ['PATH']}:/usr/sbin:/sbin") or "tc"
            bucket = ("root", "tbf", "rate", rate, "burst", "256kb", "latency", "50ms")
            _run(*slurm.login, tc, "qdisc", "add", "dev", "to-n2", *bucket)
            _run(*slurm.login, tc, "-netns", "n2", "qdisc", "add", "dev", "eth0", *bucket)
        yield slurm.login, ("site=slurm", "site.nodes=2", f"threads={max(1, harness.cores() // 2)}")


# Name: the cause that must come first (None: no fault may be named), how to plant it, and with what.
CASES: dict[str, tuple[str | None, Any, tuple[str, ...]]] = {
    "healthy": (None, _as_given, ()),
    "loader": ("slow_storage", _slow_disk, ()),
    "threads": ("too_many_threads", _many_threads, ()),
    "healthy-ranks": (None, _as_given, ("launch.ranks=2",)),
    "slow-rank": ("slow_rank", _busy_neighbour, ()),
    "healthy-nodes": (None, _two_nodes, ()),
    "link": ("slow_link", _two_nodes, ("400mbit",)),
}


def _try(name: str, benchmark: str, record: Path | None) -> dict[str, Any]:
    expected, plant, arguments = CASES[name]
    with harness.scratch() as folder, plant(benchmark, folder, *arguments) as (start, words):
        began = time.monotonic()
        document = harness.mlhpc("assess", benchmark, "device=cpu", f"out={folder / 'out'}", *words, start=start)
        seconds = time.monotonic() - began
        if record:
            record.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(folder / "out" / measurements.FILE, record / f"{name}.json")
    faults = [cause["cause"] for cause in document["causes"] if cause["fault"]]
    return {
        "right": next(iter(faults), None) == expected,
        "causes": [cause["cause"] for cause in document["causes"]],
        "scores": {key: topic["score"] for key, topic in document["topics"].items() if topic["score"] is not None},
        "seconds": seconds,
    }


def main(words: list[str]) -> int:
    parser = harness.parser(__doc__, benchmarks=False)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES), metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--benchmark", default="cosmoflow", metavar="BENCH")
    parser.add_argument("--record", type=Path, metavar="DIR", help="keep the measurements, as the tests have them")
    args = parser.parse_args(words)
    os.environ.pop("OMP_NUM_THREADS", None)
    results = {}
    for name in args.only:
        try:
            results[name] = _try(name, args.benchmark, args.record)
        except Unavailable as error:
            results[name] = {"skipped": str(error)}
        print(name, json.dumps(results[name]), file=sys.stderr)
    harness.report({"benchmark": args.benchmark, **results}, args.json)
    return 0 if all(result.get("right", True) for result in results.values()) else 1
