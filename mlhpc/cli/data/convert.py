"""`mlhpc data convert`."""

import argparse
import re
from pathlib import Path

from mlhpc.cli import options
from mlhpc.cli.output import Output
from mlhpc.core.config import registry
from mlhpc.core.data.conversion import Conversion

EXAMPLE = "mpiexec -n 16 mlhpc data convert deepcam /data/All-Hist /data/deepcam-packed --file-size 8GB"


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d*\.?\d+) ?(?:([kmgt])(i?))?b?", text.lower())
    size = match and int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))
    if not size:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 500MB or 4GiB")
    return size


def arguments(parser: argparse.ArgumentParser) -> None:
    usual, add = Conversion(), parser.add_argument
    options.add_benchmark(parser)
    add("source", metavar="SRC", type=Path, help="raw or official data; it is never altered")
    add("root", metavar="DST", type=Path, help="an empty folder, or that of an unfinished conversion")
    add("--to", choices=("official", "packed"), help="by default official for raw data, and packed for official data")
    options.add_workers(parser)
    add("--file-size", metavar="SIZE", type=_size, default=usual.file_bytes, help="size of a packed file (4GiB)")
    stripes = options.bounded(int, 0, 2000)
    add("--stripes", metavar="N", type=stripes, default=usual.stripes, help="Lustre stripe count (8; 0: unchanged)")
    add(
        "--side",
        metavar="N",
        type=options.bounded(int, 1, 320),
        default=usual.side,
        help="side of the cubes cut from raw volumes (128)",
    )
    add("--no-gzip", action="store_true", help="write those cubes uncompressed")
    add(
        "--validation-share",
        metavar="SHARE",
        type=options.bounded(float, 0, 1),
        default=usual.validation_share,
        help="share of the raw volumes for validation, unless SRC has train/ and validation/ (a ninth)",
    )


def run(args: argparse.Namespace, output: Output) -> int:
    description = registry.find(args.benchmark)
    chosen = Conversion(args.to, args.file_size, args.stripes, args.side, not args.no_gzip, args.validation_share)
    from mlhpc.data_prep.convert import convert

    if summary := convert(description, args.source, args.root, chosen, args.workers):
        done = f"{summary['jobs_done_now']:,} of {summary['jobs']:,} pieces written, in {summary['seconds']:.1f} s"
        output.answer(summary, f"{summary['dir']} holds the data in the {summary['to']} format; {done}")
    return 0
