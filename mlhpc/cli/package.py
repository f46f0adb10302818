"""`mlhpc package`."""

import argparse
from pathlib import Path

from mlhpc.cli import submissions
from mlhpc.cli.output import Output
from mlhpc.errors import InputError
from mlhpc.submission import packaging

EXAMPLE = "mlhpc package runs/tts runs/night --system system.json --out submission"


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", metavar="DIR", type=Path, nargs="+", help="launches, results folders or trees of them")
    parser.add_argument("--out", metavar="DIR", type=Path, required=True, help="the tree is built in DIR/<submitter>")
    parser.add_argument("--system", metavar="FILE", type=Path, help="a description from `mlhpc system`")
    parser.add_argument("--code", metavar="DIR", type=Path, help="the code that ran, where it is not this suite's")
    parser.add_argument("--rcp-bypass", action="store_true", help="ask for an audit of a failed convergence test")
    submissions.add_metric(parser)
    submissions.add_rules(parser)


@submissions.naming_files()
def run(args: argparse.Namespace, output: Output) -> int:
    try:
        built = packaging.package(
            args.paths,
            args.out,
            system_file=args.system,
            metric=args.metric,
            rule_set=args.rules,
            code=args.code,
            rcp_bypass=args.rcp_bypass,
        )
    except packaging.Refused as refusal:
        raise InputError("\n".join(["no package was written", *submissions.findings_text(refusal.findings)])) from None
    findings = [*built.notes, *(found for result in built.results for found in result.findings)]
    document = {"package": str(built.root), "notes": [note.document() for note in built.notes]}
    blocks = [
        "\n".join(submissions.findings_text(findings)),
        submissions.scores_text(built.results),
        f"Wrote and checked {built.root}.",
    ]
    output.answer({**submissions.document(built.results), **document}, "\n\n".join(filter(None, blocks)))
    return 0
