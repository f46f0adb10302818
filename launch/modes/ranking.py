"""Reading a grid's folder: its index, and its points in the order of merit."""

import contextlib
import math
import re
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mlhpc.errors import InputError
from mlhpc.formats import launch_record, versions
from mlhpc.formats.launch_record import FAILED, SKIPPED, SUCCESS, Document, Instance
from mlhpc.launch.supervisor import outcome, recovery
from mlhpc.launch.supervisor.campaign import SWEEP_FILE
from mlhpc.utils.values import Spread

Row = dict[str, Any]


def read_index(out: Path) -> Document:
    index = versions.SWEEP.read(out / SWEEP_FILE)
    kinds = {"benchmark": str, "quality": dict, "seeds": list, "jobs": list, "points": list}
    with contextlib.suppress(KeyError, TypeError):
        if (
            all(isinstance(index[key], kind) for key, kind in kinds.items())
            and isinstance(index["quality"]["higher_is_better"], bool)
            and index["points"]
            and all(re.fullmatch(r"point-\d+", entry["folder"]) for entry in index["points"])
            and all(isinstance(entry["settings"], dict) for entry in index["points"])
        ):
            return index
    raise InputError(f"{out / SWEEP_FILE} is damaged; restore it, or use another folder")


@contextlib.contextmanager
def editing_index(out: Path) -> Iterator[Document]:
    with launch_record.locked(out):
        index = read_index(out)
        yield index
        versions.SWEEP.write(out / SWEEP_FILE, index)


def latest_runs(folder: Path) -> list[Instance]:
    """Return the latest run of each seed. An earlier one never started its clock."""
    if not launch_record.exists(folder):
        return []
    return list({run.seed: run for run in recovery.as_it_stands(folder).instances}.values())


def _row(out: Path, entry: Document, higher_is_better: bool) -> Row:
    folder = out / entry["folder"]
    runs = latest_runs(folder)
    ended = [run for run in runs if not (run.is_open or run.interrupted or run.status == SKIPPED)]
    converged = [run for run in ended if run.status == SUCCESS]
    best = max if higher_is_better else min
    qualities = []  # each seed's best
    for run in runs:
        measured = [*(epoch["eval_metric"] for epoch in outcome.epochs(folder, run.index)), run.eval_metric]
        if known := [quality for quality in measured if quality is not None]:
            qualities.append(best(known))
    quality, seconds = Spread.of(qualities), Spread.of(run.seconds for run in converged)
    return {
        **entry,
        "runs": len(runs),
        "ended": len(ended),
        "converged": len(converged),
        "resumed": sum(run.resumes > 0 for run in runs),
        "seconds": statistics.median(run.seconds or 0 for run in converged) if converged else None,
        "epochs": statistics.median(run.epochs or 0 for run in converged) if converged else None,
        "mean_seconds": seconds.mean,
        "seconds_spread": seconds.deviation,
        "not_converged_seconds": Spread.of(run.seconds for run in ended if run.missed_target).mean,
        "best_quality": best(qualities, default=None),
        "mean_quality": quality.mean,
        "quality_spread": quality.deviation,
        "failed": sum(run.status == FAILED for run in ended),
        "reason": next((run.reason for run in runs if run.status != SUCCESS and run.reason), None),
    }


def ranked(rows: list[Row], higher_is_better: bool) -> list[Row]:
    """Rank the points. All seeds of a point count, so one lucky seed cannot make it win."""

    def merit(row: Row, first: str, second: str) -> tuple[float, ...]:
        quality = math.inf
        if row["mean_quality"] is not None:
            quality = -row["mean_quality"] if higher_is_better else row["mean_quality"]
        if not row["converged"]:
            return 0, quality == math.inf, row["failed"] / max(1, row["ended"]), quality
        return -row["converged"] / row["ended"], row[first], row[second], quality

    by_epochs = sorted(rows, key=lambda row: merit(row, "epochs", "seconds"))
    places = {row["folder"]: place for place, row in enumerate(by_epochs, 1)}
    by_time = sorted(rows, key=lambda row: merit(row, "seconds", "epochs"))
    return [{"place": place, "place_by_epochs": places[row["folder"]], **row} for place, row in enumerate(by_time, 1)]


def rows(out: Path, index: Document) -> list[Row]:
    higher = index["quality"]["higher_is_better"]
    return ranked([_row(out, entry, higher) for entry in index["points"]], higher)
