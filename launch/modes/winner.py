"""Keeping the best weights of a grid's winner."""

import os
from pathlib import Path

from mlhpc.formats import checkpoint_header
from mlhpc.formats.control import run_files
from mlhpc.formats.launch_record import Document
from mlhpc.formats.run_folder import RunFolder
from mlhpc.launch.modes import ranking


def _weights(out: Path, point: str) -> list[Path]:
    """Return the best weights of those runs of a point that will not be resumed."""
    ended = [run for run in ranking.latest_runs(out / point) if not (run.is_open or run.interrupted)]
    return [path for run in ended if (path := RunFolder(run_files(out / point, run.index).folder).best).is_file()]


def link(out: Path, index: Document) -> None:
    """Point `OUT/best.pt` at the best seed of the first point in the ranking."""
    place, metrics = RunFolder(out).best, {}
    if place.exists() and not place.is_symlink():  # it is the user's own
        return
    for path in _weights(out, index["ranking"][0]["folder"]):
        if header := checkpoint_header.read(path):
            metrics[path] = header["eval_metric"]
    place.unlink(missing_ok=True)
    if metrics:
        better = max if index["quality"]["higher_is_better"] else min
        os.symlink(better(metrics, key=metrics.__getitem__).relative_to(out), place)


def remove_the_others(out: Path, index: Document) -> None:
    """Delete the best weights of every other point, provided that the winner has some."""
    winner, *others = (row["folder"] for row in index["ranking"])
    if _weights(out, winner):
        for point in others:
            for path in _weights(out, point):
                path.unlink(missing_ok=True)
