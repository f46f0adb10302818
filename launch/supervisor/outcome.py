"""What became of a run, judged by its files and never by an exit status alone, and where its log is filed."""

import contextlib
import os
import shutil
from pathlib import Path
from typing import Any

from mlhpc.formats import logs, notes
from mlhpc.formats.control import RunFiles, run_files
from mlhpc.formats.launch_record import ABORTED, FAILED, SUCCESS, Instance
from mlhpc.formats.reasons import StopReason
from mlhpc.formats.run_folder import RunFolder
from mlhpc.formats.run_result import RunResult
from mlhpc.launch.config.settings import THROUGHPUT
from mlhpc.submission.reading.folders import FAILED as FAILED_FOLDER
from mlhpc.utils import files

_ERROR = "mlhpc: error: "
_TAIL_BYTES = 16_384


def _clock_records(log: Path) -> dict[str, logs.Record]:
    """Return the `run_start` and `run_stop` of the latest attempt that started its clock."""
    records: dict[str, logs.Record] = {}
    for record in logs.read(log)[0]:
        if record.key == "run_start":
            records = {record.key: record}
        elif record.key == "run_stop" and records:
            records.setdefault(record.key, record)
    return records


def epochs(out: Path, index: int) -> list[dict[str, Any]]:
    """Return the lines of a run's metrics so far."""
    return RunFolder(run_files(out, index).folder).read_metrics()


def last_words(output: Path) -> tuple[str | None, str | None]:
    """Return the first error message of mlhpc near the end of a file, and the last line, to quote to the user."""
    try:
        with output.open("rb") as stream:
            stream.seek(max(0, os.fstat(stream.fileno()).st_size - _TAIL_BYTES))
            lines = [line.strip() for line in stream.read().decode(errors="replace").splitlines()]
    except OSError:
        return None, None
    ours = next((line.partition(_ERROR)[2] for line in lines if _ERROR in line), None)
    return ours, next((line[:300] for line in reversed(lines) if any(map(str.isalpha, line))), None)


def cause(run: RunFiles, result: RunResult | None, otherwise: str) -> str:
    """Return the most telling account of a failure. The other ranks see only that a killed rank has gone."""
    fault, (ours, last) = notes.read(run.fault), last_words(run.output)
    if (fault.get("status") or 0) < 0:
        return str(fault["text"])
    if result and result.status == FAILED:
        return result.reason
    return ours or fault.get("text", otherwise) + (f"; its last output: {last}" if last else "")


def _scored(out: Path, index: int) -> Path:
    return out / f"result_{index}.txt"


def began(out: Path, instance: Instance) -> bool:
    """Tell whether a run's clock started. A node that dies may take the end of the log with it."""
    return instance.run_start is not None or os.path.lexists(_scored(out, instance.index))


def link_log(out: Path, index: int) -> None:
    """Enter a run in a time to solution as its clock starts, so that it stays there whoever is killed."""
    with contextlib.suppress(OSError):
        _scored(out, index).symlink_to(RunFolder(run_files(Path(), index).folder).log)


def _publish(out: Path, instance: Instance, log: Path, counts: bool) -> None:
    scored = _scored(out, instance.index)
    target = scored if counts else out / FAILED_FOLDER / scored.name
    if log.exists():
        target.parent.mkdir(exist_ok=True)
        with files.replacing(target) as aside:
            shutil.copyfile(log, aside)
        instance.log = str(target.relative_to(out))


def judge(out: Path, instance: Instance, verdict: str | None, otherwise: str) -> None:
    """Fill in the outcome. `verdict` is a cause that the supervisor knows, and `otherwise` is the last resort."""
    run = run_files(out, instance.index)
    folder = RunFolder(run.folder)
    result, clock = folder.read_result(), _clock_records(folder.log)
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
        instance.status, instance.reason = ABORTED, verdict or result.reason
        instance.stop_reason, instance.interrupted = StopReason.SIGNAL.value, True
    else:
        instance.status, instance.reason = FAILED, verdict or cause(run, result, otherwise)
        instance.stop_reason = StopReason.ERROR.value


def settle(out: Path, metric: str, instance: Instance, verdict: str | None, otherwise: str) -> None:
    """Judge a run and file its log. A time to solution keeps each run that began; a throughput, each that converged."""
    judge(out, instance, verdict, otherwise)
    counts = instance.status == SUCCESS if metric == THROUGHPUT else began(out, instance)
    log = RunFolder(run_files(out, instance.index).folder).log
    try:
        _publish(out, instance, log, counts)
    except OSError as error:
        instance.reason = f"{instance.reason}; its log could not be copied ({error.strerror}), and is in {log}"
