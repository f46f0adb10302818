"""`mlhpc feed`."""

import argparse
import dataclasses
import sys
from typing import Any

from mlhpc.cli import options
from mlhpc.cli.output import Output
from mlhpc.core.config import registry, schema
from mlhpc.diagnose.feed import settings
from mlhpc.utils.text import byte_size

EXAMPLE = "srun --ntasks-per-node=1 mlhpc feed cosmoflow data.dir=/data/cosmoflow feed.accelerator=a100"
_LIMITS = {
    "storage": "the storage is the limit; try more data.workers, the packed format, or staging",
    "processor": "the cores were full, so the storage may give more; use more nodes, or the packed format",
    "data": "the data has too few samples to try more",
    "memory": "the memory holds no more loaders; use more nodes",
    "search": "no more were tried",
}


def _all_settings(args: argparse.Namespace) -> dict[str, Any]:
    run_settings, feed, _ = settings.load(registry.find(args.benchmark), args.config, args.pairs)
    return {**schema.plain(run_settings), "feed": schema.plain(feed)}


def arguments(parser: argparse.ArgumentParser) -> None:
    options.add_settings(parser, _all_settings)
    rows = (f"  {f'feed.{field.name}':<25}{field.metadata['text']}" for field in dataclasses.fields(settings.Feed))
    parser.epilog = "settings, beside the benchmark's:\n" + "\n".join(rows) + f"\n\n{parser.epilog}"


def _summary(result: dict[str, Any]) -> str:
    rate = result["batch_size"] / result["step_seconds"]
    kind = f"{result['accelerator'].upper() + ', ' if result['accelerator'] else ''}{rate:,.4g} samples/s each"
    count = result["accelerators"] or min(trial["accelerators"] for trial in result["trials"])
    bound = "at least " if all(trial["holds"] for trial in result["trials"]) else ""
    verdict = f"keeps {bound}{count}" if result["accelerators"] else f"cannot keep {count}"
    origin = ", on generated data" if result["data"]["generated"] else ""
    return (
        f"{result['data']['dir']} {verdict} accelerator(s) ({kind}) {result['required_utilisation']:.0%} busy\n"
        f"utilisation {result['utilisation']:.1%}, {result['samples_per_second']:,.0f} samples/s, "
        f"{byte_size(result['bytes_per_second'])}/s on {result['nodes']} node(s){origin}\n"
        f"{_LIMITS[result['limited_by']]}\nresults in {result['out']}"
    )


def run(args: argparse.Namespace, output: Output) -> int:
    description = registry.find(args.benchmark)
    asked = settings.load(description, args.config, args.pairs)
    from mlhpc.diagnose.feed.measuring import measure

    if result := measure(description, *asked):
        for warning in result["warnings"]:
            print(f"warning: {warning}", file=sys.stderr)
        output.answer(result, _summary(result))
    return 0
