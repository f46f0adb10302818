"""`mlhpc launch run`."""

import argparse

from mlhpc.cli import options, train
from mlhpc.cli.launch.launching import say
from mlhpc.cli.output import Output
from mlhpc.core.config import registry
from mlhpc.launch.config.request import load
from mlhpc.launch.config.settings import RUN
from mlhpc.launch.modes import single

EXAMPLE = "mlhpc launch run cosmoflow site=our-site.yaml data.dir=/data/cosmoflow launch.ranks=64 out=runs/one"
arguments = options.add_settings


def run(args: argparse.Namespace, output: Output) -> int:
    description = registry.find(args.benchmark)
    result = single.train(load(description, RUN, args.config, args.pairs), say)
    output.answer(result.document(), train.summary(result, description.rules.target.metric))
    return 0 if result.signal is None else 128 + result.signal
