"""`mlhpc score`."""

import argparse
from pathlib import Path

from mlhpc.cli.output import Output
from mlhpc.cli.results import submissions
from mlhpc.errors import InputError
from mlhpc.submission import score
from mlhpc.submission.findings import findings_text
from mlhpc.submission.scoring import tables
from mlhpc.submission.scoring.result import UNVERIFIED

EXAMPLE = "mlhpc score hpc_results_v3.0 --csv scores.csv"


def arguments(parser: argparse.ArgumentParser) -> None:
    # Required, but in `--csv PATH` argparse hands it to the option.
    parser.add_argument(
        "path", metavar="PATH", nargs="?", type=Path, help="a log, a results folder or a results repository"
    )
    submissions.add_metric(parser)
    submissions.add_rules(parser)
    parser.add_argument("--csv", metavar="FILE", nargs="?", const="-", help="print a row per result, or write FILE")


def _path_and_csv(args: argparse.Namespace) -> tuple[Path, str | None]:
    if args.path is not None:
        return args.path, args.csv
    if args.csv in (None, "-") or (args.csv.lower().endswith(".csv") and not Path(args.csv).is_dir()):
        raise InputError(f"PATH is missing; give a log, a results folder or a results repository, as in `{EXAMPLE}`")
    return Path(args.csv), "-"


@submissions.naming_files()
def run(args: argparse.Namespace, output: Output) -> int:
    path, sheet = _path_and_csv(args)
    if args.json and sheet == "-":
        raise InputError("--json and --csv cannot both be printed; give --csv a file")
    submissions.mind_launches([path])
    results = score(path, args.metric, args.rules)
    findings = findings_text((found for result in results for found in result.findings), remedies=False)
    if sheet == "-":
        text = tables.csv_text(results).removesuffix("\n")
        print(*findings, UNVERIFIED, sep="\n")  # to standard error
    else:
        if sheet is not None:
            tables.write_csv(Path(sheet), results)
        text = "\n\n".join(filter(None, ["\n".join(findings), tables.scores_text(results, estimates=True)]))
    document = tables.document(results)
    output.answer(document, text)
    return 0 if document["passed"] else 1
