"""`mlhpc launch run`."""

import argparse

from mlhpc.cli import train
from mlhpc.cli.launch.launching import add_settings, read_request, say
from mlhpc.cli.output import Output
from mlhpc.launch.config.settings import RUN
from mlhpc.launch.modes import single

EXAMPLE = "mlhpc launch run cosmoflow site=our-site.yaml data.dir=/data/cosmoflow launch.ranks=64 out=runs/one"


def arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser, RUN)


def run(args: argparse.Namespace, output: Output) -> int:
    request = read_request(args, RUN)
    result = single.train(request, say)
    output.answer(result.document(), train.summary(result, request.description.rules.target.metric))
    return 0 if result.signal is None else 128 + result.signal
