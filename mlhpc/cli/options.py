"""The arguments that every command on one benchmark shares."""

import argparse
from collections.abc import Callable
from pathlib import Path

from mlhpc.core.config import loader, registry
from mlhpc.core.config.registry import Description
from mlhpc.core.config.settings import Settings


def add_benchmark(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("benchmark", metavar="BENCH", help="deepcam, cosmoflow, oc20 or an installed plug-in")


def add_settings(parser: argparse.ArgumentParser) -> None:
    add_benchmark(parser)
    parser.add_argument("--config", metavar="FILE", type=Path, help="a YAML file of settings")
    parser.add_argument("pairs", metavar="KEY=VALUE", nargs="*", default=[], help="see `mlhpc list BENCH`")


def bounded(kind: Callable[[str], float], low: float, high: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not low <= kind(text) <= high:
            raise argparse.ArgumentTypeError(f"must be from {low} to {high}, not {text}")
        return kind(text)

    return number


def add_workers(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workers", metavar="N", type=bounded(int, 1, 4096), help="processes; by default one per core")


def read_settings(args: argparse.Namespace) -> tuple[Description, Settings]:
    description = registry.find(args.benchmark)
    return description, loader.load(description, args.config, args.pairs)
