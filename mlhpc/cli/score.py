"""`mlhpc score`."""

import argparse
from pathlib import Path

from mlhpc.cli import submissions
from mlhpc.cli.output import Output
from mlhpc.core import files
from mlhpc.errors import InputError
from mlhpc.submission import score

EXAMPLE = "mlhpc score hpc_results_v3.0 --csv scores.csv"


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", type=Path, help="a log, a results folder or a results repository")
    submissions.add_metric(parser)
    submissions.add_rules(parser)
    parser.add_argument("--csv", metavar="FILE", nargs="?", const="-", help="a row per result, to FILE or printed")


def _write_csv(path: Path, text: str) -> None:
    if path.exists() and path.suffix.lower() != ".csv":
        raise InputError(f"--csv would replace {path}, which is not a .csv file; name another")
    try:
        files.write_text(path, text)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}; give --csv another file") from None


@submissions.naming_files()
def run(args: argparse.Namespace, output: Output) -> int:
    if args.json and args.csv == "-":
        raise InputError("--json and --csv cannot both be printed; give --csv a file")
    results = score(args.path, args.metric, args.rules)
    findings = submissions.findings_text((found for result in results for found in result.findings), remedies=False)
    if args.csv == "-":
        text = submissions.csv_text(results).removesuffix("\n")
        print(*findings, submissions.UNVERIFIED, sep="\n")  # to standard error
    else:
        if args.csv is not None:
            _write_csv(Path(args.csv), submissions.csv_text(results))
        text = "\n\n".join(filter(None, ["\n".join(findings), submissions.scores_text(results)]))
    document = submissions.document(results)
    output.answer(document, text)
    return 0 if document["passed"] else 1
