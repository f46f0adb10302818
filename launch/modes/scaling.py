"""Strong scaling: a time to solution at each of several sizes, in `ranks-<n>/` under one folder."""

import dataclasses
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mlhpc.errors import InputError
from mlhpc.formats import launch_record, versions
from mlhpc.launch.config import resources
from mlhpc.launch.config.layout import Machine
from mlhpc.launch.config.request import Request
from mlhpc.launch.modes import plan
from mlhpc.launch.modes.plan import Plan, Say
from mlhpc.launch.supervisor.campaign import SWEEP_FILE

GRID = "grid"  # the `kind` of the other sweep's index


def is_grid(out: Path) -> bool:
    return (out / SWEEP_FILE).exists() and versions.SWEEP.read(out / SWEEP_FILE).get("kind") == GRID


def _folder(out: Path, ranks: int) -> Path:
    return out / f"ranks-{ranks}"


def plans(request: Request, machine: Machine, say: Say) -> list[Plan]:
    """A rank has the same cores at every size: those that it has at the largest."""
    if launch_record.exists(request.out):
        raise InputError(f"{request.out} holds a single launch, so a sweep cannot go there; choose another out")
    if is_grid(request.out):
        raise InputError(f"{request.out} holds a grid; give its settings as lists again, or choose another out")
    site = {"ranks_per_node": resources.lay_out(request, machine).ranks_per_node}
    say, made = plan.once(say), []
    for ranks in sorted(request.launch.ranks):
        sized = request.with_values(out=str(_folder(request.out, ranks)), launch={"ranks": [ranks]}, site=site)
        if request.launch.separate_jobs:  # each job asks only for its own nodes
            sized = sized.with_values(site={"nodes": None})
        try:
            made.append(plan.plan(sized, machine, say, is_smaller_size=ranks < request.ranks))
        except InputError as error:
            raise InputError(f"at {ranks} rank(s): {error}") from None
    return made


def as_one_job(request: Request, sized: Sequence[Plan]) -> Plan:
    return dataclasses.replace(sized[-1], request=request, is_sweep=True)


def sizes(out: Path) -> list[int]:
    found = versions.SWEEP.read(out / SWEEP_FILE).get("ranks")
    if not isinstance(found, list) or not all(isinstance(size, int) and size > 0 for size in found):
        raise InputError(f"{out / SWEEP_FILE} is damaged; launch the sweep again")
    return found


def announce(request: Request) -> None:
    out = request.out
    out.mkdir(parents=True, exist_ok=True)
    known = sizes(out) if (out / SWEEP_FILE).exists() else []
    versions.SWEEP.write(out / SWEEP_FILE, {"ranks": sorted({*known, *request.launch.ranks})})


def _row(out: Path, ranks: int) -> dict[str, Any]:
    folder = _folder(out, ranks)
    document = launch_record.read(folder) if launch_record.exists(folder) else {"instances": []}
    converged = [run for run in launch_record.instances(document) if run.status == launch_record.SUCCESS]
    minutes, basis = document.get("score", {}).get("tts_raw_minutes"), "score"
    if minutes is None and converged:
        minutes, basis = statistics.median(run.seconds or 0 for run in converged) / 60, "median"
    return {
        "ranks": ranks,
        "folder": str(folder),
        "global_batch_size": document.get("global_batch_size"),
        "runs": len(document["instances"]),
        "converged": len(converged),
        "epochs": statistics.mean(run.epochs or 0 for run in converged) if converged else None,
        "minutes": minutes,
        "basis": minutes and basis,
    }


def scaling(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Speed-up and efficiency against the smallest size that has a time."""
    base = next((row for row in rows if row["minutes"]), None)
    for row in rows:
        row["speed_up"] = row["efficiency"] = None
        if base and row["minutes"]:
            row["speed_up"] = base["minutes"] / row["minutes"]
            row["efficiency"] = row["speed_up"] * base["ranks"] / row["ranks"]
    return rows


def table(out: Path) -> list[dict[str, Any]]:
    return scaling([_row(out, ranks) for ranks in sizes(out)])
