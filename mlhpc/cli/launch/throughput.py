"""`mlhpc launch throughput`."""

import argparse

from mlhpc.cli.launch import launching
from mlhpc.cli.output import Output
from mlhpc.launch.config.settings import THROUGHPUT

EXAMPLE = "mlhpc launch throughput cosmoflow site=slurm launch.instances=64 launch.ranks=16 --dry-run"


def arguments(parser: argparse.ArgumentParser) -> None:
    launching.arguments(parser, THROUGHPUT)


def run(args: argparse.Namespace, output: Output) -> int:
    return launching.run(args, output, THROUGHPUT)
