"""Going on past Slurm's time limit: the job is warned, its runs save, and it puts itself back in the queue."""

from pathlib import Path

from mlhpc.cluster import slurm
from mlhpc.errors import InputError
from mlhpc.formats import launch_record
from mlhpc.formats.control import STOP_SECONDS
from mlhpc.launch.config.request import Request
from mlhpc.launch.config.settings import Say

_USUAL_WARNING = 120
_TO_REQUEUE = 30  # of the warning's seconds, those kept for ending the steps and asking Slurm


def warning_seconds(request: Request) -> int:
    """Return how long before its time limit the job is signalled."""
    limit, asked = slurm.seconds_in(request.site.time or ""), request.launch.save_seconds
    if limit and asked and asked > limit / 2:
        raise InputError(
            f"launch.save_seconds={asked} is more than half of site.time ({limit} s), which leaves too little time to "
            "train; lower it, or raise site.time"
        )
    return asked or (min(_USUAL_WARNING, limit // 4) if limit else _USUAL_WARNING)


def stop_seconds(request: Request) -> float:
    """Return the time that a run has to save and leave, once it is asked to."""
    return max(STOP_SECONDS, warning_seconds(request) - _TO_REQUEUE) if request.launch.requeues else STOP_SECONDS


def _mark(folders: list[Path], job: str, requeued: bool) -> None:
    for out in filter(launch_record.exists, folders):
        with launch_record.editing(out) as record:
            for entry in record.supervisors:
                if (entry.job, entry.restart) == (job, slurm.restarts()):
                    entry.requeued = requeued


def again(request: Request, folders: list[Path], say: Say) -> bool:
    """Requeue this job if it may be. Slurm then ends it, so all else is written first."""
    job, done, most = slurm.job_id(), slurm.restarts(), request.launch.requeues
    if job is None or done >= most:
        say(f"the job has used {done} of its launch.requeues={most}; repeat the launch to continue")
        return False
    _mark(folders, job, True)
    say(f"requeueing job {job} ({done + 1} of at most {most})")
    if refusal := slurm.requeue(job):
        _mark(folders, job, False)
        say(f"warning: the job was not requeued ({refusal}); repeat the launch to continue")
    return not refusal
