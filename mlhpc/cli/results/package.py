"""`mlhpc package`."""

import argparse
import dataclasses
from pathlib import Path

from mlhpc.cli.output import Output
from mlhpc.cli.results import submissions
from mlhpc.errors import InputError
from mlhpc.formats import versions
from mlhpc.rules import DIVISIONS
from mlhpc.submission.findings import findings_text
from mlhpc.submission.packaging import package, withhold
from mlhpc.submission.scoring import tables
from mlhpc.submission.scoring.result import UNVERIFIED
from mlhpc.utils.text import printable, table

EXAMPLE = """mlhpc package runs/tts runs/night --system system.json --out submission
  mlhpc package runs/mine --division research --template > entry.yaml
  mlhpc package runs/mine --division research --metadata entry.yaml --out bundles"""
_RESEARCH = "research"


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", metavar="DIR", type=Path, nargs="*", help="launches, results folders or trees of them")
    parser.add_argument("--out", metavar="DIR", type=Path, help="write the package into a new folder in DIR")
    parser.add_argument("--division", choices=[*DIVISIONS, _RESEARCH], help="by default the logs' division")
    parser.add_argument("--system", metavar="FILE", type=Path, help="a description from `mlhpc system`")
    parser.add_argument("--code", metavar="DIR", type=Path, help="the code that ran, if it is not mlhpc")
    parser.add_argument("--rcp-bypass", action="store_true", help="ask for an audit of a failed convergence test")
    submissions.add_metric(parser)
    submissions.add_rules(parser)
    group = parser.add_argument_group("--division research, which takes single runs too, or none for a class report")
    choice = group.add_mutually_exclusive_group()
    choice.add_argument("--metadata", metavar="FILE", type=Path, help="title, authors, write-up and so on, in YAML")
    choice.add_argument("--template", action="store_true", help="print a metadata file to fill in, and write nothing")


def _refuse_flags(args: argparse.Namespace, names: list[str], cause: str) -> None:
    for name in names:
        if getattr(args, name):
            raise InputError(f"--{name.replace('_', '-')} {cause}")


def _bundle(args: argparse.Namespace, output: Output) -> int:
    from mlhpc.submission.packaging import research

    _refuse_flags(args, ["system", "code", "rcp_bypass"], "is not for research; the metadata names hardware and code")
    if args.template:
        text = research.template(args.paths, args.metric, args.rules)
        output.answer({"format": versions.ANSWER.version, "template": text}, text)
        return 0
    if args.metadata is None:
        raise InputError(
            "--division research needs --metadata FILE; get one to fill in with"
            " `mlhpc package [DIR...] --division research --template > entry.yaml`"
        )
    bundle, notes = research.package(args.paths, args.metadata, args.out, metric=args.metric, rule_set=args.rules)
    results = [{"name": member.name, **dataclasses.asdict(member.outcome)} for member in bundle.members]
    columns = {name: name for name in ("name", "benchmark", "metric", "quality")}
    columns |= {"seconds to target": "seconds", "joules": "energy_joules", "peak bytes": "peak_host_memory_bytes"}
    rows = [[result[key] for key in columns.values()] for result in results]
    blocks = [
        "\n".join(f"warning: left out: {printable(note)}" for note in notes),
        f"{table(list(columns), rows)}\n\n{UNVERIFIED}" if rows else "",
        withhold.as_text(bundle.withheld),
        f"Wrote and checked {bundle.root}.",
    ]
    document: dict[str, object] = {"format": versions.ANSWER.version, "notice": UNVERIFIED, "package": str(bundle.root)}
    document |= {"division": _RESEARCH, "metadata": dataclasses.asdict(bundle.metadata), "results": results}
    document |= {"left_out": notes, "withheld": bundle.withheld}
    output.answer(document, "\n\n".join(filter(None, blocks)))
    return 0


@submissions.naming_files()
def run(args: argparse.Namespace, output: Output) -> int:
    if args.division != _RESEARCH:
        _refuse_flags(args, ["metadata", "template"], "is for the research division; add --division research")
    if args.out is None and not args.template:
        raise InputError("add --out DIR, the folder to write the package in")
    submissions.mind_launches(args.paths, is_final=not args.template)
    if args.division == _RESEARCH:
        return _bundle(args, output)
    if not args.paths:
        raise InputError("name the launches or results folders to package")
    try:
        built = package.package(
            args.paths,
            args.out,
            system_file=args.system,
            metric=args.metric,
            rule_set=args.rules,
            code=args.code,
            rcp_bypass=args.rcp_bypass,
            division=args.division,
        )
    except package.Refused as refusal:
        raise InputError("\n".join(["no package was written", *findings_text(refusal.findings)])) from None
    findings = [*built.notes, *(found for result in built.results for found in result.findings)]
    notes = [note.document() for note in built.notes]
    document = {"package": str(built.root), "notes": notes, "withheld": built.withheld}
    blocks = [
        "\n".join(findings_text(findings)),
        tables.scores_text(built.results),
        withhold.as_text(built.withheld),
        f"Wrote and checked {built.root}.",
    ]
    output.answer({**tables.document(built.results), **document}, "\n\n".join(filter(None, blocks)))
    return 0
