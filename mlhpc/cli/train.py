"""`mlhpc train`."""

import argparse
import shlex

from mlhpc.cli import options
from mlhpc.cli.output import Output
from mlhpc.core.config import overrides
from mlhpc.formats.reasons import StopReason
from mlhpc.formats.run_result import RunResult

EXAMPLE = "mpiexec -n 8 mlhpc train cosmoflow preset=rcp-64 data.dir=/data/cosmoflow out=runs/first"


def arguments(parser: argparse.ArgumentParser) -> None:
    options.add_settings(parser)
    # Only for the help: with this flag, `main` hands the words to the other command.
    parser.add_argument("-m", "--multirun", action="store_true", help="start a sweep, as `mlhpc launch sweep` does")
    parser.add_argument("--time-steps", action="store_true", help=argparse.SUPPRESS)  # for the ranks of a rehearsal


def summary(result: RunResult, metric: str) -> str:
    status = result.status if result.official else f"{result.status} (unofficial)"
    quality = "not validated" if result.eval_metric is None else f"{metric} {result.eval_metric:.4g}"
    lines = [
        f"{status}: {result.reason}",
        f"{quality} (target {result.target:g}) after {result.epochs} epoch(s) and {result.seconds:.1f} s",
        f"results in {result.out}",
    ]
    if result.stop_reason is StopReason.SIGNAL:
        ranks = f" on {result.ranks} ranks" if result.ranks > 1 else ""
        command = shlex.join(
            ["mlhpc", "train", result.benchmark, *overrides.words({"out": result.out, "resume": True})]
        )
        lines.append(f"to continue{ranks}: {command}")
    return "\n".join(lines)


def run(args: argparse.Namespace, output: Output) -> int:
    description, settings = options.read_settings(args)
    from mlhpc.core.training.run import train

    metric = description.rules.target.metric

    def announce(result: RunResult) -> None:
        output.answer(result.document(), summary(result, metric))

    result = train(description, settings, announce, args.time_steps)
    return 0 if result.signal is None else 128 + result.signal
