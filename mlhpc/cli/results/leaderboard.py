"""`mlhpc leaderboard`."""

import argparse
from pathlib import Path

from mlhpc.cli.output import Output
from mlhpc.cli.results import submissions
from mlhpc.utils.text import counted, printable

EXAMPLE = "mlhpc leaderboard bundles hpc_results_v3.0 --out site"


def arguments(parser: argparse.ArgumentParser) -> None:
    places = "research bundles (also zipped), runs, launches, results repositories, or folders that hold them"
    parser.add_argument("paths", metavar="PATH", type=Path, nargs="+", help=places)
    parser.add_argument("--out", metavar="DIR", type=Path, required=True, help="the site opens at DIR/index.html")
    parser.add_argument("--title", metavar="TEXT", default="Leaderboard", help="the site's heading")
    submissions.add_metric(parser)
    submissions.add_rules(parser)


@submissions.naming_files()
def run(args: argparse.Namespace, output: Output) -> int:
    from mlhpc.report.leaderboard import site

    built = site.build(args.paths, args.out, args.title, args.metric, args.rules)
    lines = [f"warning: left out {fault['source']}: {fault['reason']}" for fault in built["left_out"]]
    entries, boards = counted(len(built["entries"]), "entry", "entries"), counted(len(built["boards"]), "board")
    lines.append(f"Wrote {built['index']}, with {entries} on {boards}.")
    output.answer(built, "\n".join(map(printable, lines)))
    return 0
