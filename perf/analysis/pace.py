"""Derive the bands of mlhpc/rules/pace.json from published logs, and test them on folders that they have not seen.

python -m perf pace hpc_results_v1.0 hpc_results_v2.0 hpc_results_v3.0 [--write]

A band rests on the valid closed runs at one global batch. It follows the logarithm of the least error so far, where the
error of a score is 1 minus the score. A run that has met its target keeps its last value.

- The centre is the mean of the folders' means, so that a folder of 600 runs counts no more than one of 5.
- Each edge is a one-sided 95% prediction limit for a new run from a new folder, by Student's t. Few runs and few
  folders widen it. Folders are taken to differ at least as much as the runs within one do, since most batches have too
  few folders to measure that. Each variance is pooled with those of the two neighbouring epochs.
- The slow edge is then stretched in time by a quarter. The rules leave the learning-rate schedule free, so a sound run
  may come to each quality later. The fast edge is not, since converging too soon fails the convergence test.
"""

import argparse
import json
import math
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.special import stdtrit

from mlhpc.rules import OFFICIAL
from mlhpc.rules.pace import BANDS_FILE, BEHIND, Band
from mlhpc.submission import Result, score

CONFIDENCE, STRETCH = 0.95, 1.25
SOURCE = "Derived by `python -m perf pace` from the closed-division logs that MLCommons publishes in the folders named."

Curve = list[tuple[float, float]]


class Published(NamedTuple):
    name: str
    benchmark: str
    batch: int
    is_closed: bool
    curves: list[Curve]


def published(result: Result) -> Published | None:
    runs = [run for run in result.runs + result.pruned if run.valid and not run.deviations]
    if result.benchmark not in OFFICIAL or result.folder.organisation is None or len(runs) < 2 or not runs[0].batch:
        return None
    name = os.path.relpath(result.folder.location, result.folder.organisation.parent.parent)
    curves = [[point for point in run.curve if point[0] > 0] for run in runs if run.batch == runs[0].batch]
    return Published(name, result.benchmark, runs[0].batch, result.division == "closed", curves)


def _pooled(variances: np.ndarray) -> np.ndarray:
    return np.array([variances[max(0, index - 1) : index + 2].mean() for index in range(len(variances))])


def derive(folders: Sequence[Published]) -> dict[str, Any]:
    """Return the band of folders that share a benchmark and a batch, in its stored form."""
    higher = OFFICIAL[folders[0].benchmark].target.higher_is_better
    curves = [curve for folder in folders for curve in folder.curves]
    step, last = max(curve[0][0] for curve in curves), max(curve[-1][0] for curve in curves)
    epochs = step * np.arange(1, math.ceil(STRETCH * last / step) + 1)

    def course(curve: Curve) -> np.ndarray:
        at, quality = np.array(curve).T
        return np.interp(epochs, at, np.log(np.minimum.accumulate(1 - quality if higher else quality)))

    courses = [np.array([course(curve) for curve in folder.curves]) for folder in folders]
    means = np.array([runs.mean(axis=0) for runs in courses])
    within = _pooled(np.mean([runs.var(axis=0, ddof=1) for runs in courses], axis=0))
    between = np.maximum(within, _pooled(means.var(axis=0, ddof=1))) if len(folders) > 1 else within
    variance = within * (1 + 1 / len(curves)) + between * (1 + 1 / len(folders))
    # Neighbouring epochs are not independent, so pooling them is given no credit in the degrees of freedom.
    margin = stdtrit(len(curves) - len(folders), CONFIDENCE) * np.sqrt(variance)
    centre = means.mean(axis=0)
    edges = {"slow": np.interp(epochs / STRETCH, epochs, centre + margin), "fast": centre - margin}
    band = {"benchmark": folders[0].benchmark, "batch": folders[0].batch, "runs": len(curves)}
    band |= {"folders": sorted(folder.name for folder in folders), "epochs": [round(epoch) for epoch in epochs]}
    for name, edge in edges.items():
        band[name] = [float(f"{1 - error if higher else error:.4g}") for error in np.exp(np.minimum.accumulate(edge))]
    return band


def bands(folders: Sequence[Published]) -> list[dict[str, Any]]:
    alike = defaultdict(list)
    for folder in folders:
        if folder.is_closed:
            alike[folder.benchmark, folder.batch].append(folder)
    return [derive(alike[key]) for key in sorted(alike)]


def slowed(curve: Curve, epochs: int) -> Curve:
    """Return the first epochs of a run that needs three epochs for each of this one's."""
    at, quality = np.array(curve).T
    return [(epoch, float(np.interp(epoch / 3, at, quality))) for epoch in range(1, epochs + 1)]


def held_out(folder: Published, folders: Sequence[Published]) -> tuple[float, float] | None:
    """Return the shares that the other folders' band calls behind: after 3 epochs, and after 6 when slowed."""
    alike = [
        one for one in folders if one is not folder and (one.benchmark, one.batch) == (folder.benchmark, folder.batch)
    ]
    for band in map(Band.read, bands(alike)):
        early = [band.judge(curve[:3]) == BEHIND for curve in folder.curves]
        slow = [band.judge(slowed(curve, 6)) == BEHIND for curve in folder.curves]
        return float(np.mean(early)), float(np.mean(slow))
    return None


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("repositories", type=Path, nargs="+")
    parser.add_argument("--write", action="store_true", help="replace the bands that mlhpc ships")
    args = parser.parse_args(argv)
    folders = [folder for path in args.repositories for result in score(path) if (folder := published(result))]
    print("behind after 3 epochs, and after 6 when slowed; batch, runs and folder")
    for folder in sorted(folders, key=lambda folder: (folder.benchmark, folder.batch)):
        if shares := held_out(folder, folders):
            print(f"{shares[0]:5.0%} {shares[1]:5.0%} {folder.batch:5} {len(folder.curves):4}  {folder.name}")
    if args.write:
        listed = ",\n".join(map(json.dumps, bands(folders)))
        BANDS_FILE.write_text(f'{{"source": {json.dumps(SOURCE)}, "bands": [\n{listed}\n]}}\n', encoding="utf-8")
