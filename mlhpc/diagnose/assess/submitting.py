"""From a login node: the assessment as a job of its own, and the wait for it."""

import os
import subprocess
import time
from pathlib import Path

from mlhpc.diagnose.assess.starting import Say
from mlhpc.errors import RunError
from mlhpc.launch.backends import script
from mlhpc.launch.config.layout import Layout, Machine
from mlhpc.launch.config.request import Request
from mlhpc.launch.modes import submitting
from mlhpc.launch.supervisor import outcome
from mlhpc.utils import process

_ENDED = ("CANCELLED", "COMPLETED", "FAILED", "TIMEOUT", "NODE_FAIL", "OUT_OF_MEMORY", "BOOT_FAIL", "DEADLINE")


def _state(job: str) -> str | None:
    """Empty once the job has gone; None if Slurm does not say."""
    plain = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    try:
        words = ["squeue", "--noheader", f"--jobs={job}", "--format=%T"]
        done = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, text=True, env=plain, timeout=20)
    except (OSError, subprocess.SubprocessError):
        return None
    if done.returncode and "Invalid job id" not in done.stderr:
        return None
    return "" if done.stdout.strip() in _ENDED else done.stdout.strip()


def submit_and_wait(request: Request, machine: Machine, layout: Layout, answer: Path, say: Say) -> None:
    """Until the job has written `answer`. Slurm is asked ever more seldom; the file is looked for all along."""
    summary = f"an assessment of {request.description.name} with {layout.ranks} rank(s) on {layout.width} node(s)"
    text = script.render(request, machine, layout, ["assess", request.description.name], summary)
    request.out.mkdir(parents=True, exist_ok=True)
    job = submitting.send(text, request.out, request, say)
    say(f"job {job}: {summary}. It goes on if you stop waiting, and writes {answer}")

    def answered() -> bool:
        time.sleep(0.5)
        return answer in answer.parent.iterdir()  # a listing makes NFS forget that the file was absent

    pause, patience, last_seen = 5.0, request.settings.timeout.stall, time.monotonic()
    while not process.comes_true(answered, min(pause, patience)):
        state, pause = _state(job), min(1.5 * pause, 60)
        if state == "" and not process.comes_true(answered, 3):
            output = request.out / f"slurm-{job}.out"
            ours, last = outcome.last_words(output)
            raise RunError(f"job {job} ended without an assessment: {ours or last or f'there is nothing in {output}'}")
        if state == "RUNNING":  # then it holds deadlines of its own
            last_seen = time.monotonic()
        elif state != "" and time.monotonic() - last_seen > patience:
            raise RunError(
                f"job {job} has not run for {patience:g} s (timeout.stall); it stays queued, and will write {answer}"
            )
