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


def _notice(out: Path, supervisor: SupervisorEntry) -> notes.Note:
    return notes.read(notice_file(out / (supervisor.works_from or "."), supervisor.name))


def silence(out: Path, supervisor: SupervisorEntry) -> float:
    """Return the seconds since a supervisor last wrote its notice."""
    return time.time() - (_notice(out, supervisor).get("time") or supervisor.began)


def was_killed(supervisor: SupervisorEntry) -> bool:
    """Tell whether a supervisor is known to have died, in which case its ranks have ended with it."""
    if slurm.job_id() and supervisor.job == slurm.job_id() and supervisor.restart != slurm.restarts():
        return True
    try:
        return (
            supervisor.host == socket.gethostname() and psutil.Process(supervisor.pid).status() == psutil.STATUS_ZOMBIE
        )
    except psutil.Error as error:
        return isinstance(error, psutil.NoSuchProcess)


def is_alive(out: Path, supervisor: SupervisorEntry) -> bool:
    if supervisor.ended is not None or was_killed(supervisor):
        return False
    # One that was stopping has most likely been killed by Slurm, and its ranks with it.
    stopping = _notice(out, supervisor).get("stop")
    return silence(out, supervisor) < (min(STOP_SECONDS, supervisor.lease) if stopping else supervisor.lease)


def _goes_on(out: Path, run: Instance, supervisor: SupervisorEntry) -> bool:
    """Tell whether a run has outlived its supervisor, as it does when only the supervisor's node is lost."""
    if supervisor.ended is not None or was_killed(supervisor) or _notice(out, supervisor).get("stop"):
        return False
    files = run_files(out, run.index)
    return not notes.read(files.done) and time.time() - notes.read(files.heartbeat).get("time", 0) < supervisor.lease


def _unsupervised(out: Path, record: LaunchRecord) -> list[tuple[Instance, SupervisorEntry]]:
    gone = {entry.name: entry for entry in record.supervisors if not is_alive(out, entry)}
    return [(run, gone[run.supervisor]) for run in record.instances if run.is_open and run.supervisor in gone]


def survivors(out: Path, record: LaunchRecord) -> list[Instance]:
    """Return the runs that go on although their supervisor is lost."""
    return [run for run, supervisor in _unsupervised(out, record) if _goes_on(out, run, supervisor)]


def orphans(out: Path, record: LaunchRecord) -> list[Instance]:
    """Return the instances that are entered as queued or running, but have no supervisor and are not going on."""
    return [run for run, supervisor in _unsupervised(out, record) if not _goes_on(out, run, supervisor)]


def _judge_orphans(out: Path, record: LaunchRecord, file_logs: bool) -> None:
    supervisors = {entry.name: entry for entry in record.supervisors}
    for instance in orphans(out, record):
        files, supervisor = run_files(out, instance.index), supervisors[instance.supervisor]
        gone = (
            "its supervisor was killed" if was_killed(supervisor) else f"its supervisor on {supervisor.host} was lost"
        )
        account = outcome.Account(record.shape["ranks"], gone, gone, files.output)
        if instance.status == QUEUED and not files.folder.exists():
            instance.status, instance.reason = SKIPPED, gone
        elif file_logs:
            outcome.settle(out, record.metric, instance, account)
        else:
            outcome.judge(out, instance, account)
        instance.interrupted = not instance.ran_its_course


def as_it_stands(out: Path) -> LaunchRecord:
    """Return the record with the runs of dead supervisors judged. No file is changed."""
    record = launch_record.read(out)
    _judge_orphans(out, record, file_logs=False)
    return record


def recover(out: Path) -> None:
    """Record the outcomes of dead supervisors' runs, and collect their logs."""
    if orphans(out, launch_record.read(out)):
        with launch_record.editing(out) as record:
            _judge_orphans(out, record, file_logs=True)
            record.score = None
