"""How a launch is going, from its files, and finishing the work of a supervisor that was lost."""

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path

from mlhpc.errors import InputError, MlhpcError
from mlhpc.formats import launch_record
from mlhpc.formats.launch_record import Document, LaunchRecord
from mlhpc.launch import run_status
from mlhpc.launch.backends import batch
from mlhpc.launch.modes.base import Mode
from mlhpc.launch.modes.grid import GridMode
from mlhpc.launch.modes.rehearsal import RehearsalMode
from mlhpc.launch.modes.scaling import ScalingMode
from mlhpc.launch.modes.scored import ScoredMode, conclude
from mlhpc.launch.supervisor import recovery, state
from mlhpc.utils import files

_MODES: tuple[type[Mode], ...] = (ScoredMode, RehearsalMode, GridMode, ScalingMode)
_SCORING_SECONDS = 60


def _mode_in(out: Path) -> type[Mode] | None:
    return next((mode for mode in _MODES if mode.holds(out)), None)


def _hint(out: Path) -> str:
    """Suggest the latest launch or run whose path begins with `out`, or else a path that is spelt like it."""
    with contextlib.suppress(OSError, InputError):
        near = (
            out.iterdir() if out.is_dir() else (path for path in out.parent.iterdir() if path.name.startswith(out.name))
        )
        if launches := [path for path in near if _mode_in(path) or run_status.holds(path)]:
            return f"did you mean {max(launches, key=os.path.getmtime)}?"
    return ("" if out.exists() else files.hint_for_absent(out)) or "give the out of `mlhpc launch` or `mlhpc train`"


def read(out: Path) -> Document:
    if mode := _mode_in(out):
        return mode.status(out)
    if run_status.holds(out):
        return run_status.read(out)
    raise InputError(f"{out} holds no launch or run; {_hint(out)}")


def is_ongoing(found: Document) -> bool:
    """Tell whether a status will still change. The score is written a few seconds after the last run ends."""
    if found["state"] in ("finished", "stopped") and "score" in found and found["score"] is None:
        last = launch_record.read(Path(found["out"])).supervisors[-1]
        return not last.works_from and abs(time.time() - (last.ended or 0)) < _SCORING_SECONDS  # a grid scores no point
    return found["state"] in state.ONGOING


def has_result(out: Path) -> bool:
    if not _mode_in(out) and run_status.holds(out):
        return run_status.read(out)["state"] == "finished"
    return any(mode.holds(out) and mode.has_result(out) for mode in _MODES)


def _records(path: Path) -> Iterator[tuple[Path, LaunchRecord]]:
    """Yield the launches in or just below `path` that have been submitted or started."""
    for file in (path / launch_record.LAUNCH_FILE, *sorted(path.glob(f"*/{launch_record.LAUNCH_FILE}"))):
        with contextlib.suppress(InputError, OSError):  # others' folders may hold a launch.json of their own making
            if (record := launch_record.read(file.parent)).jobs or record.supervisors:
                yield file.parent, record


def unfinished(path: Path) -> dict[Path, str]:
    """Return the launches in or just below `path` that may yet add logs, with their states."""
    states = {folder: state.of_record(folder, record)["state"] for folder, record in _records(path)}
    return {folder: name for folder, name in states.items() if name in state.ONGOING}


def recover(path: Path) -> None:
    """Collect the logs of lost supervisors' runs in or just below `path`, and score the launches that have ended."""
    for folder, _ in _records(path):
        with contextlib.suppress(OSError, MlhpcError):  # whoever may not write there can still look
            recovery.recover(folder)
            record = launch_record.read(folder)
            is_lost = any(entry.ended is None and not entry.works_from for entry in record.supervisors)
            if is_lost and record.score is None and state.of_record(folder, record)["state"] not in state.ONGOING:
                conclude(folder)


def refresh(out: Path, ask_slurm: bool) -> Document:
    """Collect the logs that a lost supervisor has left, and return the status.

    Only Slurm knows of a job that was cancelled while it waited, or whose script failed before it started mlhpc.
    """
    if _mode_in(out):
        recover(out)
    found = read(out)
    if ask_slurm and found["state"] in state.WAITING and batch.have_left_the_queue(out):
        found = read(out)  # the job may have run and ended meanwhile
        if found["state"] in state.WAITING:
            found["state"] = state.DROPPED
    return found
