"""`mlhpc assess`."""

import argparse
import itertools
import sys
from pathlib import Path

from mlhpc.cli import options
from mlhpc.cli.output import Output
from mlhpc.cluster import slurm
from mlhpc.core.config import registry
from mlhpc.formats import versions
from mlhpc.launch.config import request as requests
from mlhpc.launch.config.request import Request
from mlhpc.utils import files

EXAMPLE = "mlhpc assess cosmoflow site=slurm launch.ranks=8 preset=rcp-64 data.dir=/data/cosmoflow"


def arguments(parser: argparse.ArgumentParser) -> None:
    options.add_settings(parser)
    parser.epilog = (
        "The settings are those of `mlhpc launch tts`. Without launch.ranks, the run has a rank for each GPU, or else\n"
        f"for each node, at hand.\n\n{parser.epilog}"
    )


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _in_free_folder(request: Request, marks: list[str]) -> Request:
    """An earlier assessment stays as it is."""
    folders = itertools.chain([request.out], (Path(f"{request.out}-{n}") for n in itertools.count(2)))
    out = next(folder for folder in folders if not any(any(folder.glob(mark)) for mark in marks))
    if out != request.out:
        _say(f"{request.out} holds an earlier assessment, so this one goes to {out}")
    return request.with_values(out=str(out))


def run(args: argparse.Namespace, output: Output) -> int:
    from mlhpc.diagnose.assess import measurements, starting, submitting, verdict

    request = requests.load(registry.find(args.benchmark), "assess", args.config, args.pairs)
    for_script = request.site.kind == "slurm" and slurm.job_id() is None
    request = _in_free_folder(request, [verdict.FILE, *["job-*.sbatch"] * for_script])
    request, machine, layout = starting.plan(request, for_script, _say)
    answer = request.out / verdict.FILE
    if for_script:
        submitting.submit_and_wait(request, machine, layout, answer, _say)
        document = versions.ASSESSMENT.read(answer)
    else:
        found = starting.measure(request, machine, layout, _say)
        found.write(request.out / measurements.FILE)
        document = verdict.assess(found, request.out)
        files.write_json(answer, document)
    output.answer(document, verdict.as_text(document))
    return 0
