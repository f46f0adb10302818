"""`mlhpc assess`."""

import argparse

from mlhpc.cli import options
from mlhpc.cli.launch.launching import say
from mlhpc.cli.output import Output
from mlhpc.core.config import registry
from mlhpc.launch.config.request import load

EXAMPLE = "mlhpc assess cosmoflow site=slurm launch.ranks=8 preset=rcp-64 data.dir=/data/cosmoflow"


def arguments(parser: argparse.ArgumentParser) -> None:
    options.add_settings(parser)
    parser.epilog = (
        "The settings are those of `mlhpc launch tts`. Without launch.ranks, the run has a rank for each GPU, or else\n"
        f"for each node, at hand.\n\n{parser.epilog}"
    )


def run(args: argparse.Namespace, output: Output) -> int:
    from mlhpc.diagnose.assess import starting, verdict

    document = starting.assess(load(registry.find(args.benchmark), "assess", args.config, args.pairs), say)
    output.answer(document, verdict.as_text(document))
    return 0
