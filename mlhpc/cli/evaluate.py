"""`mlhpc evaluate`."""

import argparse

from mlhpc.cli import options
from mlhpc.cli.output import Output
from mlhpc.cluster import rank_env
from mlhpc.core.config import loader, registry, schema
from mlhpc.core.config.settings import Settings

EXAMPLE = "mlhpc evaluate oc20 weights=runs/first data.dir=/data/oc20"


def _read_settings(args: argparse.Namespace) -> Settings:
    return loader.load_for_evaluation(registry.find(args.benchmark), args.config, args.pairs)


def arguments(parser: argparse.ArgumentParser) -> None:
    options.add_settings(parser, lambda args: schema.plain(_read_settings(args)))


def run(args: argparse.Namespace, output: Output) -> int:
    description, settings = registry.find(args.benchmark), _read_settings(args)
    from mlhpc.core.training.evaluate import evaluate

    figures = evaluate(description, settings)
    if rank_env.discover().rank == 0:
        text = (
            f"{description.rules.target.metric} {figures['eval_metric']:.6g} (target {figures['target']:g}), "
            f"loss {figures['eval_loss']:.6g}, on {figures['eval_samples']:,} samples"
        )
        if further := figures["further_metrics"]:
            text += "\n" + ", ".join(f"{name} {value:.4g}" for name, value in further.items())
        if not figures["official"]:
            text += f"\nunofficial: {'; '.join(figures['unofficial_because'])}"
        output.answer(figures, text)
    return 0
