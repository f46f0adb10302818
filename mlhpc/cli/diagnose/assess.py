"""`mlhpc assess`."""

import argparse

from mlhpc.cli.launch.launching import add_settings, read_request, say
from mlhpc.cli.output import Output

EXAMPLE = "mlhpc assess cosmoflow site=slurm launch.ranks=8 preset=rcp-64 data.dir=/data/cosmoflow"


def arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser, "assess")
    parser.epilog = (
        "The settings are those of `mlhpc launch tts`. Without launch.ranks, the run has a rank for each GPU, or else\n"
        f"for each node, at hand.\n\n{parser.epilog}"
    )


def run(args: argparse.Namespace, output: Output) -> int:
    from mlhpc.diagnose.assess import starting, verdict

    document = starting.assess(read_request(args, "assess"), say)
    output.answer(document, verdict.as_text(document))
    return 0
