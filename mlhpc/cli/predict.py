"""`mlhpc predict`."""

import argparse
import os
import re
from pathlib import Path

from mlhpc.cli.output import Output
from mlhpc.cluster import cpus, rank_env
from mlhpc.core.config import loader
from mlhpc.errors import InputError
from mlhpc.utils.text import counted

EXAMPLE = "mlhpc predict runs/first /data/oc20/val/data.0000.lmdb relaxed.extxyz --out predictions"


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("weights", metavar="RUN", type=Path, help="a run, or a checkpoint of ours or of the reference")
    parser.add_argument(
        "inputs",
        metavar="INPUT",
        nargs="+",
        help="a file, a folder of files, or a data set's root for its validation split; or a setting, as KEY=VALUE",
    )
    parser.add_argument("--out", metavar="DIR", type=Path, required=True, help="where to write; no file is overwritten")
    parser.add_argument("--benchmark", metavar="BENCH", help="needed only if the checkpoint does not name it")
    parser.add_argument("--config", metavar="FILE", type=Path, action="append", help="a YAML file of settings")


def run(args: argparse.Namespace, output: Output) -> int:
    pairs = [word for word in args.inputs if re.match(r"\+{0,2}[\w.]+=", word) and not os.path.exists(word)]
    inputs = [Path(word) for word in args.inputs if word not in pairs]
    if not inputs:
        raise InputError(f"name at least one input, as in `{EXAMPLE}`")
    import torch

    from mlhpc.core.distributed import spinning
    from mlhpc.core.inference import loading, predicting

    description = loading.identify(args.weights, args.benchmark)
    settings = loader.load_for_prediction(description, args.weights, args.config, pairs)
    threads = settings.threads or rank_env.requested_threads() or cpus.available()
    torch.set_num_threads(threads)
    with spinning.only_on_free_cores(threads):
        written = predicting.predict(description, settings, inputs, args.out)
    text = f"predicted {counted(written['samples'], 'sample')}; wrote {counted(len(written['files']), 'file')}"
    output.answer(written, f"{text} to {args.out}")
    return 0
