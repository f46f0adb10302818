"""`mlhpc doctor`."""

import argparse
import textwrap
from typing import Any

from mlhpc.cli.output import Output
from mlhpc.utils.text import counted

EXAMPLE = "srun --ntasks-per-node=4 mlhpc doctor data.dir=/data/cosmoflow data.stage_dir=/local/scratch"


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--quick", action="store_true", help="shorter tests, and none of MPI unless backend=mpi")
    parser.add_argument("--nodes", default="", help=argparse.SUPPRESS)  # from a doctor that started this one
    parser.add_argument(
        "pairs",
        metavar="KEY=VALUE",
        nargs="*",
        default=[],
        help="as the run will have them: site, site.*, device, backend, threads, out, data.dir, data.stage_dir; "
        "and the doctor's own timeout.start and timeout.silence",
    )


def _summary(report: dict[str, Any]) -> str:
    lines = []
    for check in report["checks"]:
        status = "FAIL" if check["status"] == "fail" else check["status"]
        parts = [(f"{status:<6}{check['name'].replace('_', ' ')}", check["detail"]), ("      remedy:", check["remedy"])]
        for head, text in parts:
            wrapped = textwrap.wrap(text or "", 97, break_long_words=False, break_on_hyphens=False)
            lines += [f"{'' if number else head:<23}{line}" for number, line in enumerate(wrapped)]
    failed = sum(check["status"] == "fail" for check in report["checks"])
    lines.append(f"\nnot ready: {counted(failed, 'check')} failed" if failed else "\nready: no check failed")
    if report["exclude"]:
        lines.append(f"leave these nodes out: --exclude={','.join(report['exclude'])}")
    return "\n".join(lines)


def run(args: argparse.Namespace, output: Output) -> int:
    from mlhpc.diagnose.doctor.starting import examine

    nodes = [name for name in args.nodes.split(",") if name]
    return examine(args.pairs, args.quick, nodes, lambda report: output.answer(report, _summary(report)), output.error)
