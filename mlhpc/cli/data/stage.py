"""`mlhpc data stage`."""

import argparse
import glob

from mlhpc.cli import options
from mlhpc.cli.output import Output
from mlhpc.errors import InputError

EXAMPLE = "srun mlhpc data stage deepcam data.dir=/data/All-Hist data.stage_dir=/local/scratch"


def arguments(parser: argparse.ArgumentParser) -> None:
    options.add_settings(parser)
    parser.add_argument("--clean", action="store_true", help="remove this node's copies that are not in use")


def run(args: argparse.Namespace, output: Output) -> int:
    description, settings = options.read_settings(args)
    if settings.data.stage_dir is None:
        raise InputError("name the nodes' own folder with data.stage_dir=DIR")
    folder = settings.data.stage_folder()
    if args.clean:
        from mlhpc.cluster import rank_env
        from mlhpc.core.data import shares

        removed, busy = shares.clean(folder, f"{glob.escape(description.name)}-*")
        if rank_env.discover().rank == 0:
            text = f"removed {removed} share(s) from {folder}; {busy} in use"
            output.answer({"dir": str(folder), "removed": removed, "in_use": busy}, text)
        return 0
    from mlhpc.data_prep.stage import stage

    if outcome := stage(description, settings):
        output.answer({"dir": str(folder), **vars(outcome)}, str(outcome))
    return 0
