"""`mlhpc data generate`."""

import argparse
from pathlib import Path

from mlhpc.cli import options
from mlhpc.cli.output import Output
from mlhpc.core.config import loader, registry
from mlhpc.errors import InputError

EXAMPLE = "mlhpc data generate cosmoflow /scratch/load-test train=4096 validation=512 --official-size"
_SECTION = "data.generate."


def arguments(parser: argparse.ArgumentParser) -> None:
    options.add_benchmark(parser)
    parser.add_argument("dir", metavar="DIR", type=Path, help="an empty folder, or that of an unfinished generation")
    parser.add_argument(
        "pairs",
        metavar="KEY=VALUE",
        nargs="*",
        default=[],
        help="train and validation (counts), seed, and the size: "
        "side, height and width, atoms, or residues, rows and templates",
    )
    parser.add_argument("--official-size", action="store_true", help="samples as large as the official ones")
    options.add_workers(parser)


def run(args: argparse.Namespace, output: Output) -> int:
    description = registry.find(args.benchmark)
    official = description.settings().data.generate.OFFICIAL_SIZE if args.official_size else {}
    pairs = [
        *(f"{key}={value}" for key, value in official.items()),
        *(pair.removeprefix(_SECTION) for pair in args.pairs),
    ]
    known = list(vars(description.settings().data.generate))
    for pair in pairs:
        if pair.partition("=")[0] not in known:
            raise InputError(f"{pair!r} is not a setting of generated data; give KEY=VALUE for {', '.join(known)}")
    recipe = loader.load(description, None, [_SECTION + pair for pair in pairs]).data.generate
    from mlhpc.data_prep.generate import generate

    if summary := generate(description, args.dir, recipe, args.workers):
        output.answer(summary, f"{summary['dir']} holds {recipe.train:,} and {recipe.validation:,} generated samples")
    return 0
