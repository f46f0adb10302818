"""`mlhpc launch tts`."""

import argparse

from mlhpc.cli.launch import launching
from mlhpc.cli.output import Output
from mlhpc.launch.config.settings import TTS

EXAMPLE = "mlhpc launch tts cosmoflow site=our-site.yaml preset=rcp-512 data.dir=/data/cosmoflow launch.ranks=512"


def arguments(parser: argparse.ArgumentParser) -> None:
    launching.arguments(parser, TTS)


def run(args: argparse.Namespace, output: Output) -> int:
    return launching.run(args, output, TTS)
