"""The arguments that every command on one benchmark shares."""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mlhpc.cli.output import Output
from mlhpc.cluster import rank_env
from mlhpc.core.config import loader, registry, schema, yaml_text
from mlhpc.core.config.registry import Description
from mlhpc.core.config.settings import Settings


def add_benchmark(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("benchmark", metavar="BENCH", help="deepcam, cosmoflow, oc20, openfold or an installed plug-in")


def read_settings(args: argparse.Namespace) -> tuple[Description, Settings]:
    description = registry.find(args.benchmark)
    return description, loader.load(description, args.config, args.pairs)


def _run_settings(args: argparse.Namespace) -> dict[str, Any]:
    return schema.plain(read_settings(args)[1])


def add_settings(
    parser: argparse.ArgumentParser, resolve: Callable[[argparse.Namespace], dict[str, Any]] = _run_settings
) -> None:
    """Add the benchmark and its settings. `resolve` returns all that the command reads from them, for `--cfg`."""

    def print_settings(args: argparse.Namespace, output: Output) -> int:
        document = loader.document(args.benchmark, resolve(args))
        if rank_env.discover().rank == 0:
            output.answer(document, yaml_text.dump(document, in_ascii=sys.stdout.encoding != "utf-8").rstrip("\n"))
        return 0

    add_benchmark(parser)
    parser.add_argument(
        "--config", metavar="FILE", type=Path, action="append", help="a YAML file of settings; several merge in order"
    )
    parser.add_argument(
        "--cfg",
        dest="instead",
        action="store_const",
        const=print_settings,
        help="print the resolved settings as YAML, and run nothing",
    )
    parser.add_argument("pairs", metavar="KEY=VALUE", nargs="*", default=[], help="see `mlhpc list BENCH`")


def bounded(kind: Callable[[str], float], low: float, high: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not low <= kind(text) <= high:
            raise argparse.ArgumentTypeError(f"must be from {low} to {high}, not {text}")
        return kind(text)

    return number


def add_workers(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workers", metavar="N", type=bounded(int, 1, 4096), help="processes; by default one per core")
