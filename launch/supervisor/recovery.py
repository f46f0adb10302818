"""Telling whether a supervisor is still there, and settling the runs of one that is not."""

import socket
import time
from pathlib import Path

import psutil

from mlhpc.cluster import slurm
from mlhpc.formats import launch_record, notes
from mlhpc.formats.control import STOP_SECONDS, notice_file, run_files
from mlhpc.formats.launch_record import QUEUED, SKIPPED, Instance, LaunchRecord, SupervisorEntry
from mlhpc.launch.supervisor import outcome

_GONE = "its supervisor was killed"


def _notice(out: Path, supervisor: SupervisorEntry) -> notes.Note:
    return notes.read(notice_file(out / (supervisor.works_from or "."), supervisor.name))


def silence(out: Path, supervisor: SupervisorEntry) -> float:
    """Return the seconds since a supervisor last wrote its notice."""
    return time.time() - (_notice(out, supervisor).get("time") or supervisor.began)


def is_alive(out: Path, supervisor: SupervisorEntry) -> bool:
    if supervisor.ended is not None:
        return False
    if slurm.job_id() and supervisor.job == slurm.job_id() and supervisor.restart != slurm.restarts():
        return False
    if supervisor.host == socket.gethostname():
        try:
            if psutil.Process(supervisor.pid).status() == psutil.STATUS_ZOMBIE:
                return False
        except psutil.NoSuchProcess:
            return False
        except psutil.Error:
            pass
    # One that was stopping has most likely been killed by Slurm, and its ranks with it.
    stopping = _notice(out, supervisor).get("stop")
    return silence(out, supervisor) < (min(STOP_SECONDS, supervisor.lease) if stopping else supervisor.lease)


def orphans(out: Path, record: LaunchRecord) -> list[Instance]:
    """Return the instances that are entered as queued or running, but have no supervisor."""
    alive = {entry.name for entry in record.supervisors if is_alive(out, entry)}
    return [run for run in record.instances if run.is_open and run.supervisor not in alive]


def _judge_orphans(out: Path, record: LaunchRecord, file_logs: bool) -> None:
    for instance in orphans(out, record):
        if instance.status == QUEUED and not run_files(out, instance.index).folder.exists():
            instance.status, instance.reason = SKIPPED, _GONE
        elif file_logs:
            outcome.settle(out, record.metric, instance, _GONE, _GONE)
        else:
            outcome.judge(out, instance, _GONE, _GONE)
        instance.interrupted = not instance.ran_its_course


def as_it_stands(out: Path) -> LaunchRecord:
    """Return the record with the runs of dead supervisors judged. No file is changed."""
    record = launch_record.read(out)
    _judge_orphans(out, record, file_logs=False)
    return record


def recover(out: Path) -> None:
    """Record the outcomes of dead supervisors' runs, and file their logs."""
    if orphans(out, launch_record.read(out)):
        with launch_record.editing(out) as record:
            _judge_orphans(out, record, file_logs=True)
