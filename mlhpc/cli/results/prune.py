"""`mlhpc prune`."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from mlhpc.cli.output import Output
from mlhpc.cli.results import submissions
from mlhpc.formats import versions
from mlhpc.rules import epoch_unit
from mlhpc.submission.scoring import moving, prune
from mlhpc.submission.scoring.result import UNVERIFIED
from mlhpc.utils.text import printable, table

EXAMPLE = "mlhpc prune runs/night --apply"


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="DIR", type=Path, help="the folder of one throughput result")
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--apply", action="store_true", help="move the logs; without it, nothing changes")
    action.add_argument("--undo", action="store_true", help="take back the latest --apply")
    parser.add_argument("--at-least", metavar="M", type=int, default=0, help="score no fewer models than this")
    parser.add_argument("--rcp-bypass", action="store_true", help="choose without the convergence test")
    parser.add_argument("--metric", choices=["throughput"], help="optional, since only a throughput is pruned")
    submissions.add_rules(parser)


def _listing(moves: Sequence[prune.Move]) -> str:
    return table(["log", "goes to", "because"], moves) if moves else "No log has to move."


@submissions.naming_files()
def run(args: argparse.Namespace, output: Output) -> int:
    if args.undo:
        moves = moving.undo(prune.only_folder(args.path, args.rules).path)
        output.answer({"format": versions.ANSWER.version, "moves": [move._asdict() for move in moves]}, _listing(moves))
        return 0
    submissions.mind_launches([args.path], is_final=args.apply)
    plan = prune.plan(args.path, args.rules, args.at_least, args.rcp_bypass)
    if args.apply:
        moving.apply(plan.result.folder.path, plan.moves)
    document = {"format": versions.ANSWER.version, "applied": args.apply, "notice": UNVERIFIED, **plan.document()}
    gain = plan.options[-1].models_per_minute / plan.options[0].models_per_minute - 1
    unit = epoch_unit(plan.result.benchmark)
    lines = [
        table(["choice", "models", "TTTa min", "models/min", f"mean {unit}", "RCP"], plan.options),
        f"The best changes the models per minute by {gain:+.1%}.",
    ]
    if plan.min_epochs:
        lines.append(f"The convergence test wants {plan.min_epochs:.6g} {unit} on average.")
    if unofficial := plan.result.unofficial_because:
        lines.append(printable(f"Unofficial: {'; '.join(unofficial)}."))
    lines += [UNVERIFIED, "", _listing(plan.moves)]
    if plan.moves:
        lines.append("Moved; --undo takes it back." if args.apply else "Nothing was moved; --apply does that.")
    output.answer(document, "\n".join(lines))
    return 0
