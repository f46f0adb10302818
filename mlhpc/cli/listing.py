"""`mlhpc list`."""

import argparse
import dataclasses
import json
from typing import Any

from mlhpc.cli.output import Output
from mlhpc.core.config import loader, registry, schema
from mlhpc.core.config.registry import Description

EXAMPLE = "mlhpc list deepcam"
_BATCH_KEYS = ("batch_size", "global_batch_size", "hparams.gradient_accumulation_frequency")


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("benchmark", metavar="BENCH", nargs="?", help="also show every setting of this benchmark")


def _allowed(limits: schema.Limits) -> str | None:
    return ", ".join(limits.choices) or str(limits) or None


def _settings(description: Description) -> list[dict[str, Any]]:
    defaults = schema.flat(loader.load(description))
    return [
        {
            "key": key,
            "default": defaults.get(key),
            "meaning": field.metadata.get("text", ""),
            "allowed": _allowed(field.metadata.get("limits", schema.Limits())),
        }
        for key, kind, field in schema.walk(description.settings)
        if not dataclasses.is_dataclass(kind)
    ]


def _entry(description: Description) -> dict[str, Any]:
    rules, tunable = description.rules, [*_BATCH_KEYS, *(f"hparams.{name}" for name in description.tunable)]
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
        "tunable": tunable if description.official else [],
        "official": description.official,
        "base": description.base,
    }


def run(args: argparse.Namespace, output: Output) -> int:
    entries, lines = [], []
    descriptions, broken = ([registry.find(args.benchmark)], []) if args.benchmark else registry.survey()
    for description in descriptions:
        entries.append(_entry(description))
        plug_in = f"a plug-in{f' on {description.base}' if description.base else ''}, for the open division"
        closed = f"tunable in the closed division: {' '.join(entries[-1]['tunable'])}"
        lines += [
            f"{description.name}: {description.summary}",
            f"  target   {description.rules.target}, in {description.rules.runs} runs",
            f"  presets  {' '.join(description.preset_names)}",
            f"  {closed if description.official else plug_in}",
            "",
        ]
        if args.benchmark:
            entries[-1]["settings"] = _settings(description)
            lines.append("settings, with their values in the mini preset:")
            for item in entries[-1]["settings"]:
                value = item["default"] if isinstance(item["default"], str) else json.dumps(item["default"])
                allowed = f" ({item['allowed']})" if item["allowed"] else ""
                lines.append(f"  {item['key'] + '=' + value:<48} {item['meaning']}{allowed}")
    lines += [f"warning: {message}" for _, message in broken]
    faults = [{"name": name, "message": message} for name, message in broken]
    output.answer({"benchmarks": entries, "broken": faults}, "\n".join(lines).rstrip())
    return 0
