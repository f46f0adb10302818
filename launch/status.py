"""How a launch is going, from its files alone. Nothing is changed, and Slurm is not asked."""

import contextlib
import difflib
import os
import time
from pathlib import Path
from typing import Any

from mlhpc.errors import InputError
from mlhpc.formats import launch_record, notes, versions
from mlhpc.formats.control import RunFiles
from mlhpc.formats.launch_record import RUNNING, Document, Instance
from mlhpc.launch.modes import ranking, rehearsal, scaling
from mlhpc.launch.supervisor import campaign, outcome
from mlhpc.launch.supervisor.barrier import STARTING

ONGOING = ("submitted", "running", "silent", "requeued")
_SILENT_SECONDS = 30
_SCORING_SECONDS = 60


def _row(out: Path, instance: Instance) -> dict[str, Any]:
    row = {**vars(instance), "phase": None, "silent_seconds": None}
    if instance.status == RUNNING:
        run = RunFiles(out, instance.index)
        pulse = notes.read(run.pulse)
        row["phase"] = pulse.get("phase", STARTING)
        row["silent_seconds"] = max(0, round(time.time() - pulse["time"])) if pulse else None
        for last in outcome.epochs(out, instance.index)[-1:]:
            row |= {"epochs": last["epoch"], "eval_metric": last["eval_metric"]}
    return row


def _state(out: Path, document: Document) -> str:
    supervisors = document["supervisors"]
    if silences := [campaign.silence(out, entry) for entry in supervisors if campaign.is_alive(out, entry)]:
        return "running" if min(silences) < _SILENT_SECONDS else "silent"
    if "refusal" in document and [document["refusal"]["job"]] == document["jobs"][-1:]:
        return "refused"
    for job in document["jobs"][-1:]:  # of an array, some jobs may still be to come
        begun = {entry["job"]: entry.get("of", 1) for entry in supervisors if job in (entry["job"], entry["array"])}
        if len(begun) < max(begun.values(), default=1):
            return "submitted"
    if not supervisors:
        return "submitted"
    if supervisors[-1]["ended"] is None:
        return "killed"
    if state := next((state for state in ("refused", "requeued") if supervisors[-1].get(state)), None):
        return state
    return "stopped" if supervisors[-1]["stopped"] else "finished"


def _refusal(document: Document) -> Document | None:
    last = document["supervisors"][-1] if document["supervisors"] else {}
    stated = document.get("refusal")
    is_later = stated and [stated["job"]] == document["jobs"][-1:]
    return {"job": last["job"], "reason": last["refused"]} if last.get("refused") and not is_later else stated


def of_launch(out: Path) -> dict[str, Any]:
    document = campaign.as_it_stands(out)
    kept = ("benchmark", "metric", "trial", "trial_because", "deviations", "jobs", "gate", "doctor", "score")
    return {
        "format": versions.ANSWER.version,
        "out": str(out),
        "state": _state(out, document),
        **{key: document.get(key) for key in kept},
        "refusal": _refusal(document),
        "instances": [_row(out, instance) for instance in launch_record.instances(document)],
    }


def of_grid(out: Path) -> dict[str, Any]:
    index = ranking.read_index(out)
    folders = filter(launch_record.exists, (out / entry["folder"] for entry in index["points"]))
    documents = {folder: campaign.as_it_stands(folder) for folder in folders}
    supervisors = {
        entry["name"]: {**entry, "works_from": "."}
        for document in documents.values()
        for entry in document["supervisors"]
        if "works_from" in entry
    }
    whole = {**index, "supervisors": sorted(supervisors.values(), key=lambda entry: entry["began"])}
    runs = [
        {**_row(folder, instance), "point": folder.name}
        for folder, document in documents.items()
        for instance in launch_record.instances(document)
    ]
    doctors = [document["doctor"] for document in documents.values() if "doctor" in document]
    return {
        "format": versions.ANSWER.version,
        "out": str(out),
        "state": _state(out, whole),
        "metric": "sweep",
        **{key: index[key] for key in ("kind", "benchmark", "quality", "seeds", "jobs")},
        "refusal": _refusal(whole),
        "doctor": max(doctors, key=lambda doctor: doctor["time"], default=None),
        "points": ranking.rows(out, index),
        "instances": sorted(runs, key=lambda run: run["index"]),
    }


def is_being_scored(state: dict[str, Any]) -> bool:
    """A supervisor signs out first, and leaves the score some seconds later. A grid's points get none."""
    if state["state"] not in ("finished", "stopped") or state.get("score", "none is due") is not None:
        return False
    last = launch_record.read(Path(state["out"]))["supervisors"][-1]
    return "works_from" not in last and abs(time.time() - (last["ended"] or 0)) < _SCORING_SECONDS


def unfinished(path: Path) -> dict[Path, str]:
    """The launches in or just below `path` that may yet add logs, with their states."""
    states = {}
    for file in (path / launch_record.LAUNCH_FILE, *sorted(path.glob(f"*/{launch_record.LAUNCH_FILE}"))):
        with contextlib.suppress(InputError, OSError):  # others' folders may hold a launch.json of their own making
            if (document := launch_record.read(file.parent))["jobs"] or document["supervisors"]:
                states[file.parent] = _state(file.parent, document)
    return {folder: state for folder, state in states.items() if state in ONGOING}


def _hint(out: Path) -> str:
    """The latest launch below `out`, or else the one beside it with the nearest name."""

    def within(folder: Path) -> list[Path]:
        names = (launch_record.LAUNCH_FILE, rehearsal.FILE, campaign.SWEEP_FILE)
        files = (file for name in names for file in folder.glob(f"*/{name}"))
        return [file.parent for file in sorted(files, key=os.path.getmtime)]

    with contextlib.suppress(OSError):
        if below := within(out):
            return f"did you mean {below[-1]}?"
        beside = [folder.name for folder in within(out.parent)]
        longer = [name for name in beside if name.startswith(out.name)]
        for name in difflib.get_close_matches(out.name, beside, n=1) or longer[-1:]:
            return f"did you mean {out.parent / name}?"
    return "give the out of `mlhpc launch`"


def read(out: Path) -> dict[str, Any]:
    if launch_record.exists(out):
        return of_launch(out)
    if (out / rehearsal.FILE).exists():
        return rehearsal.read(out)
    if scaling.is_grid(out):
        return of_grid(out)
    if not (out / campaign.SWEEP_FILE).exists():
        raise InputError(f"{out} holds no launch; {_hint(out)}")
    rows = scaling.table(out)
    for row in rows:
        folder = Path(row["folder"])
        row["state"] = _state(folder, launch_record.read(folder)) if launch_record.exists(folder) else "submitted"
    states = [row["state"] for row in rows]
    state = next(
        name
        for name in ("running", "silent", "refused", "requeued", "killed", "stopped", "submitted", "finished")
        if name in states
    )
    return {"format": versions.ANSWER.version, "out": str(out), "state": state, "metric": "sweep", "sizes": rows}
