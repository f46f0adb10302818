"""The state of a launch and of its runs, as `mlhpc status` gives it. Only files are read."""

import time
from collections.abc import Sequence
from pathlib import Path

from mlhpc.formats import notes, versions
from mlhpc.formats.control import run_files
from mlhpc.formats.launch_record import RUNNING, Document, Instance, LaunchRecord, SupervisorEntry
from mlhpc.launch.supervisor import outcome, recovery
from mlhpc.launch.supervisor.barrier import STARTING

BY_URGENCY = ("running", "silent", "refused", "requeued", "lost", "killed", "stopped", "submitted", "finished")
ONGOING = ("submitted", "running", "silent", "requeued")
WAITING = ("submitted", "requeued")
DROPPED = "dropped"  # it was waiting for a job that Slurm no longer has
LOST = ("lost", "killed")  # its supervisor fell silent, or is known to have died
_SILENT_SECONDS = 30


def of_run(out: Path, instance: Instance) -> Document:
    row = {**instance.document(), "phase": None, "silent_seconds": None}
    if instance.status == RUNNING:
        beat = notes.read(run_files(out, instance.index).heartbeat)
        row["phase"] = beat.get("phase", STARTING)
        row["silent_seconds"] = max(0, round(time.time() - beat["time"])) if beat else None
        for last in outcome.epochs(out, instance.index)[-1:]:
            row |= {"epochs": last["epoch"], "eval_metric": last["eval_metric"]}
    return row


def _awaits_job(supervisors: Sequence[SupervisorEntry], jobs: Sequence[str]) -> bool:
    """Tell whether the latest job, or some job of the latest array, has yet to start."""
    if not jobs:
        return not supervisors
    begun = {entry.job: entry.of for entry in supervisors if jobs[-1] in (entry.job, entry.array)}
    return len(begun) < max(begun.values(), default=1)


def _state(out: Path, supervisors: Sequence[SupervisorEntry], jobs: Sequence[str], was_refused: bool) -> str:
    if silences := [recovery.silence(out, entry) for entry in supervisors if recovery.is_alive(out, entry)]:
        return "running" if min(silences) < _SILENT_SECONDS else "silent"
    if was_refused:
        return "refused"
    if _awaits_job(supervisors, jobs):
        return "submitted"
    last = supervisors[-1]
    if last.ended is None:
        return "killed" if recovery.was_killed(last) else "lost"
    if last.refused:
        return "refused"
    if last.requeued:
        return "requeued"
    return "stopped" if last.stopped else "finished"


def of_launch(
    out: Path, supervisors: Sequence[SupervisorEntry], jobs: list[str], refusal: Document | None, survivors: int
) -> Document:
    """Return the fields that the status of a single launch and of a grid have in common."""
    was_refused = refusal is not None and [refusal["job"]] == jobs[-1:]
    if not was_refused and supervisors and supervisors[-1].refused:
        refusal = {"job": supervisors[-1].job, "reason": supervisors[-1].refused}
    state = _state(out, supervisors, jobs, was_refused)
    if survivors and state != "running":
        state = "silent"
    found = {"out": str(out), "state": state, "jobs": jobs, "refusal": refusal, "unsupervised": survivors}
    return versions.ANSWER.stamped(found)


def of_record(out: Path, record: LaunchRecord) -> Document:
    return of_launch(out, record.supervisors, record.jobs, record.refusal, len(recovery.survivors(out, record)))
