"""`mlhpc check`."""

import argparse
from pathlib import Path

from mlhpc.cli.output import Output
from mlhpc.cli.results import submissions
from mlhpc.submission import Result, check
from mlhpc.submission.findings import findings_text
from mlhpc.submission.scoring import tables
from mlhpc.utils.text import counted, printable

EXAMPLE = "mlhpc check runs/rerun --original runs/first"


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", type=Path, help="a log, a results folder or a submission tree")
    submissions.add_metric(parser)
    submissions.add_rules(parser)
    parser.add_argument(
        "--original", metavar="DIR", type=Path, help="the entry that PATH re-runs with borrowed settings"
    )


def _report(result: Result) -> str:
    folder = result.folder
    lines = [f"{folder.path / folder.logs[0] if folder.is_one_log else folder.path} (rules {folder.rule_set})"]
    if result.rcp:
        factor = f"; factor {result.rcp.factor:.6g}" if result.rcp.factor else ""
        lines.append(f"convergence (RCP): {result.rcp.verdict}: {result.rcp.reason}{factor}")
    if result.checkers:
        lines.append(f"MLCommons' checkers: {', '.join(map(' '.join, result.checkers.items()))}")
    return "\n".join([*map(printable, lines), *findings_text(result.findings)])


@submissions.naming_files()
def run(args: argparse.Namespace, output: Output) -> int:
    submissions.mind_launches([args.path])
    results = check(args.path, args.metric, args.rules, args.original)
    refused = sum(not result.passed for result in results)
    verdict = "Yes: no errors were found."
    if refused:
        verdict = f"No: there are errors in {refused} of {counted(len(results), 'result')}."
    text = "\n\n".join([*map(_report, results), tables.scores_text(results), verdict])
    output.answer(tables.document(results), text)
    return 1 if refused else 0
