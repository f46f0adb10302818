"""`mlhpc evaluate`."""

import argparse

from mlhpc.cli import options
from mlhpc.cli.output import Output

EXAMPLE = "mlhpc evaluate oc20 weights=runs/first/checkpoint.pt data.dir=/data/oc20"
arguments = options.add_settings


def run(args: argparse.Namespace, output: Output) -> int:
    description, settings = options.read_settings(args)
    from mlhpc.core.training.evaluate import evaluate

    figures = evaluate(description, settings)
    if figures is not None:
        text = (
            f"{description.rules.target.metric} {figures['eval_metric']:.6g} (target {figures['target']:g}), "
            f"loss {figures['eval_loss']:.6g}, on {figures['eval_samples']:,} samples"
        )
        if not figures["official"]:
            text += f"\nunofficial: {'; '.join(figures['unofficial_because'])}"
        output.answer(figures, text)
    return 0
