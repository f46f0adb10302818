"""`mlhpc list`."""

import argparse
import dataclasses
import json
from typing import Any

from mlhpc.cli.output import Output
from mlhpc.core import config, registry, schema
from mlhpc.core.registry import Description

EXAMPLE = "mlhpc list deepcam"
_BATCH_KEYS = ("batch_size", "global_batch_size", "hparams.gradient_accumulation_frequency")


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("benchmark", metavar="BENCH", nargs="?", help="also show every setting of this benchmark")


def _settings(description: Description) -> list[dict[str, Any]]:
    defaults = schema.flat(config.load(description))
    return [
        {
            "key": key,
            "default": defaults.get(key),
            "meaning": field.metadata["text"],
            "allowed": ", ".join(field.metadata["limits"].choices) or str(field.metadata["limits"]) or None,
        }
        for key, kind, field in schema.walk(description.settings)
        if not dataclasses.is_dataclass(kind)
    ]


def _entry(description: Description) -> dict[str, Any]:
    rules = description.rules
    return {
        "name": description.name,
        "summary": description.summary,
        "metric": rules.target.metric,
        "target": rules.target.value,
        "higher_is_better": rules.target.higher_is_better,
        "runs": rules.runs,
        "train_samples": rules.train_samples,
        "eval_samples": rules.eval_samples,
        "presets": description.preset_names,
        "tunable": [*_BATCH_KEYS, *(f"hparams.{name}" for name in description.tunable)],
    }


def run(args: argparse.Namespace, output: Output) -> int:
    entries, lines = [], []
    for description in map(registry.find, [args.benchmark] if args.benchmark else registry.names()):
        entries.append(_entry(description))
        lines += [
            f"{description.name}: {description.summary}",
            f"  target   {description.rules.target}, in {description.rules.runs} runs",
            f"  presets  {' '.join(description.preset_names)}",
            f"  tunable in the closed division: {' '.join(entries[-1]['tunable'])}",
            "",
        ]
        if args.benchmark:
            entries[-1]["settings"] = _settings(description)
            lines.append("settings, with their values in the mini preset:")
            for item in entries[-1]["settings"]:
                value = item["default"] if isinstance(item["default"], str) else json.dumps(item["default"])
                allowed = f" ({item['allowed']})" if item["allowed"] else ""
                lines.append(f"  {item['key'] + '=' + value:<48} {item['meaning']}{allowed}")
    output.answer({"benchmarks": entries}, "\n".join(lines).rstrip())
    return 0
