"""`mlhpc bench`."""

import argparse
from pathlib import Path

from mlhpc.cli import options
from mlhpc.cli.launch.launching import add_settings, read_request, say
from mlhpc.cli.output import Output
from mlhpc.core.config import schema
from mlhpc.errors import InputError, RunError
from mlhpc.formats import versions
from mlhpc.launch.config.settings import BENCH, Bench

EXAMPLE = "mlhpc bench cosmoflow site=slurm launch.ranks=4,16,64 --baseline last-month/bench.json"
_TOLERANCE = 0.05


def arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser, BENCH)
    parser.add_argument("--baseline", metavar="FILE", type=Path, help="an earlier bench.json; exit with 1 if slower")
    parser.add_argument(
        "--tolerance",
        metavar="SHARE",
        type=options.bounded(float, 0, 0.99),
        help=f"by how much a size may be slower than the baseline; by default {_TOLERANCE}",
    )
    parser.add_argument("--tune", metavar="FILE", type=Path, help="find the fastest settings, and write them there")
    parser.add_argument("--dry-run", action="store_true", help="check all, and print the batch script or the sizes")
    listing = "\n".join(f"  {key:<20}{entry.metadata['text']}" for key, _, entry in schema.walk(Bench, "bench."))
    parser.epilog = f"settings, beside those of `mlhpc launch tts`:\n{listing}\n\n{parser.epilog}"


def run(args: argparse.Namespace, output: Output) -> int:
    from mlhpc.diagnose.bench import text
    from mlhpc.diagnose.bench.baseline import Baseline
    from mlhpc.diagnose.bench.running import BenchRun

    if args.tolerance is not None and args.baseline is None:
        raise InputError("--tolerance is for a comparison; add --baseline FILE")
    baseline = args.baseline and Baseline.read(args.baseline, _TOLERANCE if args.tolerance is None else args.tolerance)
    bench = BenchRun(read_request(args, BENCH), baseline, args.tune, say)
    if args.dry_run:
        script = bench.script()
        output.answer(versions.ANSWER.stamped({"out": str(bench.request.out), "script": script}), script)
        return 0
    if (document := bench.run()) is None:
        return 0
    output.answer(document, text.as_text(document))
    comparison = document["baseline"]
    if comparison and comparison["refused"]:
        raise InputError(comparison["refused"])
    if document["failures"]:
        raise RunError("; ".join(f"with launch.ranks={one['ranks']}: {one['reason']}" for one in document["failures"]))
    return 0 if comparison is None or comparison["passed"] else 1
