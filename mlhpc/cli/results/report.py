"""`mlhpc report`."""

import argparse
from pathlib import Path

from mlhpc.cli.output import Output
from mlhpc.cli.results import submissions
from mlhpc.formats import versions
from mlhpc.utils.text import printable

EXAMPLE = "mlhpc report runs/before runs/after --out comparison.html"


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths",
        metavar="PATH",
        type=Path,
        nargs="+",
        help="a log; the folder of a run, launch, sweep, bench, assessment or feed; or a results folder or repository",
    )
    parser.add_argument("--out", metavar="FILE", type=Path, default=Path("report.html"), help="default: %(default)s")
    submissions.add_metric(parser)
    submissions.add_rules(parser)


@submissions.naming_files()
def run(args: argparse.Namespace, output: Output) -> int:
    from mlhpc.report import results as report  # --help does without Jinja

    report.check_destination(args.out)
    material = report.sources.gather(args.paths, args.metric, args.rules)
    report.save(material, args.out)
    answer = {"format": versions.ANSWER.version, "out": str(args.out), **material.document()}
    output.answer(answer, printable(f"wrote {args.out}"))
    return 0
