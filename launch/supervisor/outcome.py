"""What became of a run, judged by its files and never by an exit status alone, and where its log is filed."""

import contextlib
import os
import shutil
from pathlib import Path
from typing import Any, NamedTuple

from mlhpc.formats import logs, notes
from mlhpc.formats.control import RunFiles, run_files
from mlhpc.formats.launch_record import ABORTED, FAILED, SUCCESS, Instance
from mlhpc.formats.reasons import StopReason
from mlhpc.formats.run_folder import RunFolder
from mlhpc.formats.run_result import RunResult
from mlhpc.launch.config.settings import THROUGHPUT
from mlhpc.launch.supervisor import output
from mlhpc.submission.reading.folders import FAILED as FAILED_FOLDER
from mlhpc.utils import files
from mlhpc.utils.text import counted


def _clock_records(log: Path) -> dict[str, logs.Record]:
    """Return the `run_start` and `run_stop` of the latest attempt that started its clock."""
    records: dict[str, logs.Record] = {}
    for record in logs.read(log, only=b'"run_st')[0]:
        if record.key == "run_start":
            records = {record.key: record}
        elif record.key == "run_stop" and records:
            records.setdefault(record.key, record)
    return records


def epochs(out: Path, index: int) -> list[dict[str, Any]]:
    """Return the lines of a run's metrics so far."""
    return RunFolder(run_files(out, index).folder).read_metrics()


def cause(run: RunFiles, result: RunResult | None, otherwise: str, launcher_output: Path) -> str:
    """Return the most informative message about a failure. Other ranks only see that a killed rank has gone."""
    fault, said = notes.read(run.fault), output.quotes(run.output)
    if (fault.get("status") or 0) < 0:
        return str(fault["text"])
    if result and result.status == FAILED:
        return result.reason
    if said.ours:
        return said.ours
    if fault:
        return f"{fault['text']}; its last output: {said.last}" if said.last else str(fault["text"])
    said = output.quotes(launcher_output)
    return f"{otherwise}: {said.ours or said.complaint}" if said.complaint else otherwise


def _scored(out: Path, index: int) -> Path:
    return out / f"result_{index}.txt"


def began(out: Path, instance: Instance) -> bool:
    """Tell whether a run's clock started. A node that dies may take the end of the log with it."""
    return instance.run_start is not None or os.path.lexists(_scored(out, instance.index))


def link_log(out: Path, index: int) -> None:
    """Link a run's log into a time to solution at `run_start`, so that it stays even if the launch is killed."""
    with contextlib.suppress(OSError):
        _scored(out, index).symlink_to(RunFolder(run_files(Path(), index).folder).log)


def _publish(out: Path, instance: Instance, log: Path, counts: bool) -> None:
    scored = _scored(out, instance.index)
    failed = out / FAILED_FOLDER / scored.name
    target = scored if counts else failed
    if log.exists():
        failed.unlink(missing_ok=True)  # filed while the supervisor only seemed to be lost
        target.parent.mkdir(exist_ok=True)
        with files.replacing(target) as aside:
            shutil.copyfile(log, aside)
        instance.log = str(target.relative_to(out))


class Account(NamedTuple):
    """What the supervisor knows of a run's ending, beside the run's own files."""

    ranks: int  # that the run was to have
    verdict: str | None  # why the supervisor ended it
    otherwise: str  # what to say if no file says more
    launcher_output: Path


def judge(out: Path, instance: Instance, account: Account) -> bool:
    """Fill in the outcome of a run. Return False if it lacked the ranks asked for, and so is no run of this launch."""
    run = run_files(out, instance.index)
    folder = RunFolder(run.folder)
    result, clock = folder.read_result(), _clock_records(folder.log)
    sizes = [record.value for record in logs.read(folder.log, only=b'"number_of_ranks"')[0]]
    if sizes and sizes[-1] != account.ranks:
        instance.status, instance.stop_reason, instance.run_start = FAILED, StopReason.ERROR.value, None
        instance.reason = f"it ran on {counted(sizes[-1], 'rank')}, and the launch asked for {account.ranks}"
        return False
    if "run_start" in clock:
        instance.run_start = clock["run_start"].time_ms / 1000
    instance.seconds, instance.interrupted = None, False
    instance.epochs, instance.eval_metric = (result.epochs, result.eval_metric) if result else (None, None)
    if result and "run_stop" in clock and clock["run_stop"].about("status") == result.status:
        instance.seconds = (clock["run_stop"].time_ms - clock["run_start"].time_ms) / 1000
        if result.resumed:
            instance.seconds = result.seconds  # on the clock in all attempts
        instance.ran_its_course = result.stop_reason.is_finished
    if result and instance.ran_its_course:
        instance.status, instance.reason = result.status, result.reason
        instance.stop_reason = result.stop_reason.value
    elif result and result.status == ABORTED and not notes.read(run.fault):
        instance.status, instance.reason = ABORTED, account.verdict or result.reason
        instance.stop_reason, instance.interrupted = StopReason.SIGNAL.value, True
    else:
        instance.status, instance.stop_reason = FAILED, StopReason.ERROR.value
        instance.reason = account.verdict or cause(run, result, account.otherwise, account.launcher_output)
    return True


def settle(out: Path, metric: str, instance: Instance, account: Account) -> None:
    """Judge a run and file its log. A time to solution keeps each run that began; a throughput, each that converged."""
    if not judge(out, instance, account):
        _scored(out, instance.index).unlink(missing_ok=True)
    counts = instance.status == SUCCESS if metric == THROUGHPUT else began(out, instance)
    log = RunFolder(run_files(out, instance.index).folder).log
    try:
        _publish(out, instance, log, counts)
    except OSError as error:
        instance.reason = f"{instance.reason}; its log could not be copied ({error.strerror}), and is in {log}"
