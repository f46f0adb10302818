"""The arguments that every command on one benchmark shares."""

import argparse
import os
from pathlib import Path

from mlhpc.core import config, registry
from mlhpc.core.registry import Description
from mlhpc.core.settings import Settings


def add_benchmark(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("benchmark", metavar="BENCH", help="deepcam, cosmoflow, oc20 or an installed plug-in")


def add_settings(parser: argparse.ArgumentParser) -> None:
    add_benchmark(parser)
    parser.add_argument("--config", metavar="FILE", type=Path, help="a YAML file of settings")
    parser.add_argument("pairs", metavar="KEY=VALUE", nargs="*", default=[], help="see `mlhpc list BENCH`")


def read_settings(args: argparse.Namespace) -> tuple[Description, Settings]:
    # Before torch is imported: its warnings about a lost peer would bury our one line on the cause.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    description = registry.find(args.benchmark)
    return description, config.load(description, args.config, args.pairs)
