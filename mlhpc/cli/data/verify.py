"""`mlhpc data verify`."""

import argparse
from pathlib import Path

from mlhpc.cli import options
from mlhpc.cli.output import Output
from mlhpc.core.config import registry

EXAMPLE = "mlhpc data verify deepcam /data/All-Hist --official"


def arguments(parser: argparse.ArgumentParser) -> None:
    options.add_benchmark(parser)
    parser.add_argument("dir", metavar="DIR", type=Path, help="the data set's root, in the official or packed format")
    parser.add_argument("--quick", action="store_true", help="check the layout, the counts and the files' headers only")
    parser.add_argument("--official", action="store_true", help="fail unless counts and shapes are the official ones")
    options.add_workers(parser)


def run(args: argparse.Namespace, output: Output) -> int:
    description = registry.find(args.benchmark)
    from mlhpc.data_prep.verify import verify

    report = verify(description, args.dir, args.quick, args.official, args.workers)
    lines = [problem["message"] for problem in report["problems"]]
    counts = " and ".join(f"{count:,} {split}" for split, count in report["samples"].items())
    verdict = f"{len(lines):,} problem(s), {len(report['bad_files']):,} bad file(s)" if lines else "no damage found"
    lines.append(f"{verdict}: {counts} samples, {report['format']} format{', headers only' if args.quick else ''}")
    if report["unofficial_because"]:
        lines.append(f"not the official data set: {'; '.join(report['unofficial_because'])}")
    output.answer(report, "\n".join(lines))
    return 0 if report["ok"] else 1
