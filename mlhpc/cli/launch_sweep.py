"""`mlhpc launch sweep`."""

import argparse

from mlhpc.cli import launching
from mlhpc.cli.output import Output
from mlhpc.launch.settings import TTS

EXAMPLE = "mlhpc launch sweep cosmoflow global_batch_size=4 batch_size=auto launch.ranks=1,2,4"
arguments = launching.arguments


def run(args: argparse.Namespace, output: Output) -> int:
    return launching.run(args, output, TTS, is_sweep=True)
