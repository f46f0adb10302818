"""A plan as a Slurm job, and what its folder is left with if the job is refused."""

import contextlib
import os
from pathlib import Path

from mlhpc.cluster import slurm
from mlhpc.errors import InputError, MlhpcError
from mlhpc.formats import launch_record
from mlhpc.launch.config.request import Request
from mlhpc.launch.modes.plan import Plan, Say, in_folder
from mlhpc.utils import files


def send(text: str, out: Path, request: Request, say: Say) -> str:
    """Submit a script, and keep a copy in the launch's folder."""
    arguments = []
    # A backslash in a file's name switches Slurm's patterns off.
    if "\\" not in str(out) and not any(word.startswith(("-o", "--output")) for word in request.site.sbatch_args):
        arguments.append(f"--output={str(out).replace('%', '%%')}/slurm-%j.out")
    job, warnings = slurm.submit(text, arguments)
    if warnings:
        say(warnings)
    files.write_text(out / f"job-{job}.sbatch", text)
    return job


def withdraw(file: Path) -> None:
    """The only file of a job that Slurm has refused, so that the same out serves the corrected command."""
    file.unlink()
    with contextlib.suppress(OSError):
        file.parent.rmdir()


def submit(plan: Plan, say: Say) -> tuple[Path, str]:
    """The launch's folder and the job's id."""
    plan, is_new = in_folder(plan, say, in_job=False)
    out = plan.request.out
    try:
        job = send(plan.script(), out, plan.request, say)
    except InputError:
        if is_new:
            withdraw(out / launch_record.LAUNCH_FILE)
        raise
    with launch_record.editing(out) as document:
        document["jobs"].append(job)
    return out, job


def record_refusal(out: Path, error: MlhpcError) -> None:
    """Leave word for `mlhpc status` that a submitted job has ended before its first run."""
    job = os.environ.get("SLURM_ARRAY_JOB_ID") or slurm.job_id()
    with contextlib.suppress(OSError, MlhpcError):
        if job and launch_record.exists(out) and job in launch_record.read(out)["jobs"]:
            with launch_record.editing(out) as document:
                document["refusal"] = {"job": job, "reason": str(error)}
