"""What the measurements share: fresh processes, scratch data, and their reports."""

import argparse
import contextlib
import json
import math
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")
BENCHMARKS = ("cosmoflow", "deepcam", "oc20")
MLHPC = [sys.executable, "-m", "mlhpc"]


def parser(text: str | None, benchmarks: bool = True, names: Sequence[str] = BENCHMARKS) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=text, formatter_class=argparse.RawDescriptionHelpFormatter)
    made.add_argument("--json", action="store_true", help="print one JSON document")
    if benchmarks:
        made.add_argument("--only", nargs="+", choices=names, default=names, metavar="BENCH")
    return made


def add_frames(made: argparse.ArgumentParser) -> None:
    real = Path(os.environ.get("MLHPC_SHARED", Path(__file__).resolve().parents[2] / "shared")) / "real" / "oc20"
    made.add_argument(
        "--frames",
        type=Path,
        default=real if real.is_dir() else None,
        help="raw OC20 frames, in train/ and val/; by default the shared folder's, or else generated ones",
    )


def _quietly(function: Callable[..., T], environment: dict[str, str], *arguments: Any) -> T:
    os.dup2(2, 1)
    os.environ.update(environment)
    return function(*arguments)


def in_fresh_process(function: Callable[..., T], *arguments: Any, **environment: str) -> T:
    """Call a function in a new process, with a fresh allocator and threads. Its module must import no framework."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_quietly, function, environment, *arguments).result()


def peak_bytes() -> int:
    """Return the peak memory of this process alone. `ru_maxrss` would include its parent's."""
    status = Path("/proc/self/status").read_text()
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])


def mlhpc(*words: object, start: Sequence[object] = ()) -> dict[str, Any]:
    done = subprocess.run([*map(str, (*start, *MLHPC, *words)), "--json"], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout)


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="mlhpc-perf-") as folder:
        yield Path(folder)


def full_size_data(benchmark: str, root: Path, count: int, frames: Path | None) -> Path:
    """Generate samples of the official size, in the official format."""
    if benchmark == "oc20" and frames:
        mlhpc("data", "convert", benchmark, frames, root)
    else:
        mlhpc("data", "generate", benchmark, root, f"train={count}", "validation=1", "--official-size")
    return root


def spread(values: Sequence[float]) -> dict[str, float]:
    return {"median": statistics.median(values), "min": min(values), "max": max(values)}


def cores() -> int:
    from mlhpc.cluster.cpus import available

    return available()


def _lines(document: dict[str, Any], indent: str = "") -> Iterator[str]:
    def shown(value: Any) -> str:
        if isinstance(value, dict):
            return "  ".join(f"{key} {shown(item)}" for key, item in value.items())
        if isinstance(value, list):
            return " ".join(map(shown, value))
        return f"{value:.4g}" if isinstance(value, float) else str(value)

    for key, value in document.items():
        if isinstance(value, dict) and (len(value) > 4 or any(isinstance(item, dict) for item in value.values())):
            yield f"{indent}{key}"
            yield from _lines(value, indent + "  ")
        else:
            yield f"{indent}{key}: {shown(value)}"


def report(document: dict[str, Any], as_json: bool) -> None:
    from mlhpc.cluster.node import processor_name

    document = {"processor": processor_name(), "cores": cores(), **document}
    print(json.dumps(document, indent=2) if as_json else "\n".join(_lines(document)))


def compare_formats(
    text: str | None,
    argv: Sequence[str],
    name: str,
    shapes: dict[str, tuple[int, int]],
    compare: Callable[[str, Path, Path, int], dict[str, Any]],
) -> None:
    """Report `compare` for each benchmark's official and packed data, of `shapes`' batch size and number of batches."""
    made = parser(text)
    add_frames(made)
    made.add_argument("--rounds", type=int, default=3)
    args, results = made.parse_args(argv), {}
    for benchmark in args.only:
        with scratch() as folder:
            official = full_size_data(benchmark, folder / "official", math.prod(shapes[benchmark]), args.frames)
            mlhpc("data", "convert", benchmark, official, folder / "packed")
            results[benchmark] = compare(benchmark, official, folder / "packed", args.rounds)
    report({"oc20_frames": "real" if args.frames else "generated", name: results}, args.json)
