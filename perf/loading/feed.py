"""`mlhpc feed` on storage that is throttled to a known rate, beside the arithmetic answer.

The storage is an ext4 image on a loop device, and a new control group limits the reads from that device. Needs root
and cgroup v1's blkio controller. Exits 1 if an answer is more than 15% off.
"""

import contextlib
import math
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from perf import harness

TOLERANCE = 0.15
_FILES = 800


class ThrottledFeed(NamedTuple):
    benchmark: str
    supply: float  # samples a second that the limit lets through
    demand: float  # of one accelerator
    packed: bool = False
    ranks: int = 1


# The rates are low enough for two cores to decode, so that the storage is the limit.
CASES = {
    "cosmoflow-slow": ThrottledFeed("cosmoflow", 31, 10),
    "cosmoflow": ThrottledFeed("cosmoflow", 73, 10),
    "cosmoflow-packed": ThrottledFeed("cosmoflow", 45, 10, packed=True),
    "cosmoflow-2-ranks": ThrottledFeed("cosmoflow", 60, 10, ranks=2),
    "deepcam": ThrottledFeed("deepcam", 48, 10),
}
_SHAPES = {"cosmoflow": ["side=48"], "deepcam": ["height=64", "width=96"]}


def _run(*words: object) -> str:
    path = f"{os.environ['PATH']}:/usr/sbin:/sbin"
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, env={**os.environ, "PATH": path})
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout.strip()


def _own_group() -> Path:
    rows = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    own = next((path for _, controllers, path in rows if controllers == "blkio"), None)
    if own is None or os.geteuid():
        sys.exit("throttling needs root, and the blkio controller of cgroup v1")
    return Path("/sys/fs/cgroup/blkio", own.lstrip("/"))


@contextlib.contextmanager
def disk(folder: Path) -> Iterator[tuple[Path, Path]]:
    """Provide a mounted file system and an empty control group."""
    image, mount, group = folder / "disk.img", folder / "disk", _own_group() / folder.name
    mount.mkdir()
    _run("mkfs.ext4", "-q", "-b", 4096, image, "3G")
    with contextlib.ExitStack() as stack:
        _run("mount", "-o", "loop,noatime", image, mount)
        stack.callback(_run, "umount", "--lazy", mount)
        group.mkdir()
        stack.callback(group.rmdir)
        yield mount, group


def dataset(case: ThrottledFeed, mount: Path) -> Path:
    """Write a few generated samples, each into many files."""
    root, packed = mount / case.benchmark, mount / f"{case.benchmark}-packed"
    if not root.exists():
        harness.mlhpc("data", "generate", case.benchmark, root, "train=4", "validation=1", *_SHAPES[case.benchmark])
        made = sorted((root / "train").iterdir())
        for number in range(len(made), _FILES):
            origin = made[number % len(made)]
            shutil.copyfile(origin, origin.with_name(f"{origin.stem}-{number}{origin.suffix}"))
    if case.packed and not packed.exists():
        harness.mlhpc("data", "convert", case.benchmark, root, packed)
    return packed if case.packed else root


def measure(case: ThrottledFeed, mount: Path, group: Path, out: Path) -> dict[str, Any]:
    root, device = dataset(case, mount), mount.stat().st_dev
    sizes = [path.stat().st_size for path in (root / "train").iterdir()] if (root / "train").is_dir() else []
    sizes = sizes or [path.stat().st_size for path in root.glob("train*")]
    limit = round(case.supply * sum(sizes) / _FILES)
    (group / "blkio.throttle.read_bps_device").write_text(f"{os.major(device)}:{os.minor(device)} {limit}")
    start: list[object] = ["sh", "-c", 'echo $$ > "$0" && exec "$@"', group / "cgroup.procs"]
    if case.ranks > 1:
        start += [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={case.ranks}"]
        start += ["--no-python"]
    settings = [f"data.dir={root}", f"out={out}", f"feed.samples_per_second={case.demand}", "batch_size=1"]
    found = harness.mlhpc("feed", case.benchmark, *settings, start=start)
    exact = case.supply / (case.demand * found["required_utilisation"])
    expected = math.floor(exact / case.ranks) * case.ranks
    saturated = min((trial for trial in found["trials"] if not trial["holds"]), key=lambda t: t["accelerators"])
    return {
        "limit_MB_per_second": limit / 1e6,
        "measured_MB_per_second": saturated["bytes_per_second"] / 1e6,
        "arithmetic": exact,
        "expected": expected,
        "found": found["accelerators"],
        "error": found["accelerators"] / expected - 1,
        "limited_by": found["limited_by"],
        "trials": [trial["accelerators"] for trial in found["trials"]],
    }


def main(argv: Sequence[str]) -> int:
    parser = harness.parser(__doc__, benchmarks=False)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES), metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--pace", type=float, default=1.0, help="a factor on all rates; 0.1 suits a busy machine")
    args = parser.parse_args(argv)
    cases = {name: CASES[name] for name in args.only}
    cases = {name: c._replace(supply=c.supply * args.pace, demand=c.demand * args.pace) for name, c in cases.items()}
    with harness.scratch() as folder, disk(folder) as (mount, group):
        results = {name: measure(case, mount, group, folder / name) for name, case in cases.items()}
    harness.report(results, args.json)
    return int(any(abs(result["error"]) > TOLERANCE for result in results.values()))
