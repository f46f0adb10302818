"""`mlhpc system`."""

import argparse
import json
from pathlib import Path

from mlhpc.cli.output import Output
from mlhpc.cli.results import submissions
from mlhpc.formats import versions
from mlhpc.submission import system as description

EXAMPLE = "mlhpc system --out system.json --partition gpu submitter=ACME cooling=air"


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("pairs", metavar="FIELD=VALUE", nargs="*", default=[], help="answers of your own")
    parser.add_argument("--out", metavar="FILE", type=Path, help="write to this file; answers already in it are kept")
    parser.add_argument("--partition", metavar="NAME", help="by default this Slurm job, or else the default partition")


@submissions.naming_files()
def run(args: argparse.Namespace, output: Output) -> int:
    if args.out:
        system, note = description.update(args.out, args.pairs, args.partition)
    else:
        system, note = description.survey({}, args.pairs, args.partition)
    blank = description.unanswered(system)
    advice = f"Only a person can fill in: {', '.join(blank)}." if blank else "Every field has the answer it needs."
    summary = f"{note}.\n{advice}"
    document = {"format": versions.ANSWER.version, "system": system, "unanswered": blank, "note": note}
    output.answer(document, f"Wrote {args.out}.\n{summary}" if args.out else json.dumps(system, indent=2))
    if not args.out:
        print(summary)  # to standard error, so that the description can be redirected
    return 0
