"""An assessment from its request to its document. Its ranks start as those of a launch do."""

import contextlib
import os
import shutil
import tempfile
from pathlib import Path

from mlhpc.diagnose.assess import measurements, verdict
from mlhpc.diagnose.assess.measurements import Measurements
from mlhpc.formats import versions
from mlhpc.formats.control import RunFiles
from mlhpc.launch.backends import Backend
from mlhpc.launch.config.request import Request
from mlhpc.launch.config.settings import Say
from mlhpc.launch.modes import single
from mlhpc.launch.modes.plan import Plan
from mlhpc.utils import files, variables


def _probe(backend: Backend, config: Path) -> list[str]:
    name, kind = backend.request.description.name, backend.request.site.kind
    command = backend.rank_command("mlhpc.diagnose.assess.probe", name, kind, str(config))
    # An agent would lower this variable to the rank's share, and so hide what it does to `mlhpc train`.
    threads = variables.expand_all(backend.request.site.env, os.environ).get("OMP_NUM_THREADS")
    return ["env", f"OMP_NUM_THREADS={threads}", *command] if threads else command


def _measure(plan: Plan) -> Measurements:
    """Run the experiments. Of what the ranks write, only their output is kept."""
    out = plan.request.out
    scratch = Path(tempfile.mkdtemp(prefix=".experiments-", dir=out))
    try:
        single.run(plan, _probe, scratch / measurements.FILE)
        return measurements.read(scratch / measurements.FILE)
    finally:
        with contextlib.suppress(OSError):
            if (output := RunFiles(scratch).output).stat().st_size:
                with output.open("rb") as own, RunFiles(out).output.open("ab") as kept:  # `out` may have one already
                    shutil.copyfileobj(own, kept)
        shutil.rmtree(scratch, ignore_errors=True)


def assess(request: Request, say: Say) -> verdict.Document:
    plan = single.plan(single.in_free_folder(request, verdict.FILE, "assessment", say), say)
    name, out = request.description.name, plan.request.out
    summary = f"an assessment of {single.describe(plan)}"
    if request.site.needs_job:
        single.submit_and_wait(plan, ["assess", name], summary, out / verdict.FILE, say)
        return versions.ASSESSMENT.read(out / verdict.FILE)
    with files.answering(out / verdict.FILE):
        say(summary)
        found = _measure(plan)
        found.write(out / measurements.FILE)
        document = verdict.assess(found, out)
        files.write_json(out / verdict.FILE, document)
    return document
