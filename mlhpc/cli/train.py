"""`mlhpc train`."""

import argparse
import shlex
from typing import Any

from mlhpc.cli import options
from mlhpc.cli.output import Output
from mlhpc.formats.reasons import StopReason

EXAMPLE = "mpiexec -n 8 mlhpc train cosmoflow preset=rcp-64 data.dir=/data/cosmoflow out=runs/first"
arguments = options.add_settings


def _summary(result: dict[str, Any], metric: str) -> str:
    quality = "not validated" if result["eval_metric"] is None else f"{metric} {result['eval_metric']:.4g}"
    again = shlex.join(["mlhpc", "train", result["benchmark"], f"out={result['out']}", "resume=true"])
    ranks = f" on {result['ranks']} ranks" if result["ranks"] > 1 else ""
    return (
        f"{result['status']}{'' if result['official'] else ' (unofficial)'}: {result['reason']}\n"
        f"{quality} (target {result['target']:g}) after {result['epochs']} epoch(s) and {result['seconds']:.1f} s\n"
        f"results in {result['out']}"
    ) + (f"\nto continue{ranks}: {again}" if result["stop_reason"] == StopReason.SIGNAL else "")


def run(args: argparse.Namespace, output: Output) -> int:
    description, settings = options.read_settings(args)
    from mlhpc.core.training.run import train

    train(
        description, settings, lambda result: output.answer(result, _summary(result, description.rules.target.metric))
    )
    return 0
