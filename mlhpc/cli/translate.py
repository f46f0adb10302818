"""`mlhpc translate`."""

import argparse
import sys
from pathlib import Path
from typing import Any

from mlhpc.cli.output import Output
from mlhpc.core.config import registry, yaml_text
from mlhpc.core.translate.from_log import Log
from mlhpc.core.translate.tables import Translation, Translator
from mlhpc.errors import InputError

EXAMPLE = """mlhpc translate deepcam -- python train.py --local_batch_size 2 --optimizer LAMB > run.yaml
  mlhpc translate cosmoflow --from-log result_0.txt > borrowed.yaml"""


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--json] BENCH -- ARGS...\n       %(prog)s [--json] [BENCH] --from-log FILE"
    parser.add_argument(
        "benchmark",
        metavar="BENCH",
        nargs="?",
        help="a benchmark of `mlhpc list`. ARGS are the reference's arguments, or its whole command",
    )
    parser.add_argument("--from-log", metavar="FILE", type=Path, help="take the hyperparameters of anyone's MLLOG")
    parser.set_defaults(foreign=[])


def _begin(name: str) -> tuple[Translation, Translator]:
    description = registry.find(name)
    if description.translator is None:
        raise InputError(f"{name} has no reference program to translate from; `mlhpc list {name}` shows its settings")
    return Translation(description), description.translator()


def _from_log(name: str | None, path: Path) -> Translation:
    from mlhpc.formats import logs

    if path.is_dir():
        raise InputError(f"{path} is a folder; name one log, such as a result_0.txt or an mllog.txt")
    records, faults = logs.read(path)
    if not records:
        raise InputError(f"{path}: {faults[0].message if path.exists() else 'there is no such file'}")
    log = Log(path, ((record.key, record.value, record.metadata) for record in records))
    logged = log.get("submission_benchmark")
    if logged is not None and logged not in registry.names():
        raise InputError(f"{path} is a log of {logged}, and mlhpc trains only {', '.join(registry.names())}")
    if name is None and logged is None:
        raise InputError(f"{path} does not name its benchmark; give BENCH")
    translation, translator = _begin(name or logged)
    if logged not in (None, translation.description.name, translation.description.base):
        raise InputError(f"{path} is a log of {logged}, not of {name}")
    translator.log(translation, log)
    if faults:
        translation.warnings.append(f"{len(faults)} damaged record(s) were passed over, from line {faults[0].line}")
    return translation


def _from_words(name: str | None, words: list[str]) -> Translation:
    if name is None:
        raise InputError(f"name a benchmark, before the `--`: {', '.join(registry.names())}")
    translation, translator = _begin(name)
    translator.command(translation, words)
    if not any(key.startswith("data.") and key.endswith("dir") and "stage" not in key for key in translation.values):
        translation.warnings.append("no data is named, so a run would generate some; set data.dir")
    return translation


def _notes(translation: Translation) -> list[str]:
    names: dict[str, list[str]] = {}
    for name, reason in translation.no_effect.items():
        names.setdefault(reason, []).append(name)
    return [
        *(f"no effect: {', '.join(names[reason])}: {reason}" for reason in names),
        *(f"warning: {warning}" for warning in translation.warnings),
    ]


def run(args: argparse.Namespace, output: Output) -> int:
    if args.from_log is None:
        translation = _from_words(args.benchmark, args.foreign)
    elif args.foreign:
        raise InputError("give either --from-log or a command line; KEY=VALUE words of `mlhpc train` add to the file")
    else:
        translation = _from_log(args.benchmark, args.from_log)
    config = translation.document()
    document: dict[str, Any] = {
        "config": config,
        "no_effect": [{"name": name, "reason": reason} for name, reason in translation.no_effect.items()],
        "warnings": translation.warnings,
    }
    for note in _notes(translation):
        print(note, file=sys.stderr)
    output.answer(document, yaml_text.dump(config, in_ascii=True).rstrip())
    return 0
