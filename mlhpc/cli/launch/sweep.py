"""`mlhpc launch sweep`."""

import argparse

from mlhpc.cli.launch import launching
from mlhpc.cli.output import Output
from mlhpc.launch.config.settings import SWEEP

EXAMPLE = "mlhpc launch sweep cosmoflow hparams.lr_schedule.base_lr=0.001,0.004 hparams.momentum=0.8,0.9 seed=1,2"
_SYNTAX = """A setting that is given a list of what it takes is varied, here or in the --config file:
  hparams.dropout=0,0.1 or '[0,0.1]'                 two numbers
  'hparams.optimizer_betas=[[0.9,0.99],[0.8,0.9]]'   two lists; [0.9,0.99] alone is one value
  'max_epochs=range(2,8,2)' or 'choice(2,4,6)'       three numbers
  seed=1,2,3 or launch.runs=3                        three runs at each point
With no such list, launch.ranks=1,2,4 measures strong scaling."""


def arguments(parser: argparse.ArgumentParser) -> None:
    launching.arguments(parser, SWEEP)
    parser.add_argument("-m", "--multirun", action="store_true", help="as in Hydra: with no list at all, make one run")
    parser.description = f"{parser.description}\n\n{_SYNTAX}"


def run(args: argparse.Namespace, output: Output) -> int:
    return launching.run(args, output, SWEEP)
