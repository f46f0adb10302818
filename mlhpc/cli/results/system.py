"""`mlhpc system`."""

import argparse
import json
from pathlib import Path

from mlhpc.cli.output import Output
from mlhpc.cli.results import submissions
from mlhpc.errors import InputError
from mlhpc.formats import versions
from mlhpc.submission import system as description
from mlhpc.submission.packaging import entries
from mlhpc.submission.packaging.survey import survey
from mlhpc.utils import files

EXAMPLE = "mlhpc system --out system.json --partition gpu submitter=ACME cooling=air"


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("pairs", metavar="FIELD=VALUE", nargs="*", default=[], help="answers of your own")
    parser.add_argument("--out", metavar="FILE", type=Path, help="write to this file; answers already in it are kept")
    parser.add_argument("--partition", metavar="NAME", help="by default this Slurm job, or else the default partition")


@submissions.naming_files()
def run(args: argparse.Namespace, output: Output) -> int:
    if args.out and args.out.is_dir():
        raise InputError(f"{args.out} is a folder; give --out a file, such as {args.out / 'system.json'}")
    earlier = entries.read_description(args.out) if args.out and args.out.exists() and args.out.stat().st_size else {}
    system, note = survey(earlier, args.pairs, args.partition)
    blank = description.unanswered(system)
    advice = f"Only a person can fill in: {', '.join(blank)}." if blank else "Every field has the answer it needs."
    summary = f"{note}.\n{advice}"
    if args.out:
        try:
            args.out.parent.mkdir(parents=True, exist_ok=True)
            files.write_json(args.out, system)
        except OSError as error:
            raise InputError(f"cannot write {args.out}: {error.strerror}; give another --out") from None
    document = {"format": versions.ANSWER.version, "system": system, "unanswered": blank, "note": note}
    output.answer(document, f"Wrote {args.out}.\n{summary}" if args.out else json.dumps(system, indent=2))
    if not args.out:
        print(summary)  # to standard error, so that the description can be redirected
    return 0
