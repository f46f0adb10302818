"""How a plain run is going, from its files alone."""

import dataclasses
from pathlib import Path

from mlhpc.formats import versions
from mlhpc.formats.launch_record import Document
from mlhpc.formats.reasons import StopReason
from mlhpc.formats.run_folder import RunFolder
from mlhpc.formats.run_progress import RunProgress

METRIC = "train"  # where a launch's status names its kind
_SILENT_SECONDS, _LOST_SECONDS = 30, 300


def holds(out: Path) -> bool:
    folder = RunFolder(out)
    return folder.is_claimed or (folder.config.is_file() and folder.log.is_file())


def _state(folder: RunFolder, ending: StopReason | None, silence: float | None) -> str:
    if folder.is_claimed and not folder.was_killed():
        if silence is None or silence < _SILENT_SECONDS:
            return "running"
        if silence < _LOST_SECONDS:
            return "silent"
    if ending is None:
        return "killed" if folder.was_killed() else "lost"
    return {StopReason.SIGNAL: "stopped", StopReason.ERROR: "failed"}.get(ending, "finished")


def read(out: Path) -> Document:
    folder = RunFolder(out)
    silence = folder.silent_seconds()
    now, result = RunProgress.read(folder.progress), folder.read_result()
    state = _state(folder, result.stop_reason if result else None, silence)
    if result is None and state == "lost" and (result := folder.read_result()):  # it has ended this very moment
        state = _state(folder, result.stop_reason, silence)
    if state in ("running", "silent"):  # a result is that of an earlier attempt, or not yet final
        result = None
    return versions.ANSWER.stamped(
        {
            "out": str(out),
            "metric": METRIC,
            "benchmark": (result and result.benchmark) or (now and now.benchmark) or None,
            "state": state,
            "silent_seconds": None if silence is None else round(silence),
            "progress": dataclasses.asdict(now) if now and not result else None,
            "epochs": folder.read_metrics(),
            "result": result.document() if result else None,
        }
    )
