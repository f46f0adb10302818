"""Synthetic frames: a rattled periodic slab with fixed lower atoms and two adsorbed ones, under a Morse potential."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from mlhpc.benchmarks.oc20.data import frame_fields, frame_list, write_database
from mlhpc.benchmarks.oc20.graph import find_edges
from mlhpc.benchmarks.oc20.settings import CUTOFF, Oc20Recipe
from mlhpc.core.data.jobs import Job, Stages
from mlhpc.core.data.source import Source, sample_random

_FRAMES_PER_FILE = 1000
_METALS, _ADSORBATES = (29, 78), (6, 8)
_RADIUS = np.zeros(100)
_RADIUS[[*_METALS, *_ADSORBATES]] = 1.35, 1.45, 0.85, 0.75  # Angstrom; a bond is at rest at the sum of two
_VACUUM = 8  # Angstrom
_DEPTH, _STIFFNESS = 1.5, 1.0  # eV, 1/Angstrom


def morse(pos: np.ndarray, cell: np.ndarray, numbers: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the energy and the forces of a Morse potential that fades to zero at the cutoff."""
    (source, target), offsets = find_edges(pos, cell, most=200)
    vectors = pos[source] - pos[target] + offsets @ cell
    distances = np.linalg.norm(vectors, axis=1)
    decay = np.exp(-_STIFFNESS * (distances - _RADIUS[numbers[source]] - _RADIUS[numbers[target]]))
    well, well_slope = _DEPTH * decay * (decay - 2), 2 * _DEPTH * _STIFFNESS * decay * (1 - decay)
    phase = math.pi * distances / CUTOFF
    fade, fade_slope = (1 + np.cos(phase)) / 2, -math.pi / (2 * CUTOFF) * np.sin(phase)
    forces = np.zeros_like(pos)
    np.add.at(forces, target, ((well_slope * fade + well * fade_slope) / distances)[:, None] * vectors)
    return float((well * fade).sum() / 2), forces


def frame(random: np.random.RandomState, atoms: int, number: int = 0) -> dict[str, Any]:
    slab = atoms - 2
    side = max(2, math.ceil(math.sqrt(slab / 4)))
    spacing = random.uniform(3.1, 3.4) if slab <= side**2 else random.uniform(2.9, 3.3)
    layer, row, column = np.unravel_index(np.arange(slab), (slab, side, side))
    sites = np.stack([row + layer / 2, column + layer / 2, -layer / math.sqrt(2)], axis=1) * spacing
    adsorbed = np.array([[0.5, 0.5, 0], [1.5, 1.5, 0]]) * spacing + random.uniform(-0.8, 0.8, (2, 3))
    adsorbed[:, 2] = random.uniform(1.6, 2.4, 2)
    pos = np.concatenate([sites + random.uniform(-0.25, 0.25, sites.shape), adsorbed])
    pos[:, 2] += _VACUUM - pos[:, 2].min()
    cell = np.diag([side * spacing, side * spacing, pos[:, 2].max() + _VACUUM])
    numbers = np.concatenate([random.choice(_METALS, slab), random.choice(_ADSORBATES, 2)])
    fixed = np.concatenate([(layer > 0) if layer.any() else row > 0, [False, False]])
    energy, forces = morse(pos, cell, numbers)
    tags = np.concatenate([~fixed[:slab], [2, 2]]).astype(np.int64)
    return frame_fields(pos, cell, numbers, forces, fixed, tags=tags, y=energy, sid=number, fid=0)


def is_generated(source: Source, index: int) -> bool:
    """Tell whether we generated a frame, going by its elements and the exact vacuum below and above it."""
    sample = source.read(index)
    numbers, heights = sample["atomic_numbers"], sample["pos"][:, 2]
    has_our_elements = np.isin(numbers[:-2], _METALS).all() and np.isin(numbers[-2:], _ADSORBATES).all()
    gaps = [heights.min(), sample["cell"][2, 2] - heights.max()]
    return bool(has_our_elements and np.allclose(gaps, _VACUUM, rtol=0, atol=1e-4))


def _write(output: Path, recipe: Oc20Recipe, numbers: range) -> None:
    split = output.parent.name
    write_database(output, (frame(sample_random(recipe.seed, split, n), recipe.atoms, n) for n in numbers))


def generate(root: Path, recipe: Oc20Recipe) -> Stages:
    jobs = []
    for split, count in (("train", recipe.train), ("val", recipe.validation)):
        for part, start in enumerate(range(0, count, _FRAMES_PER_FILE)):
            path, numbers = root / split / f"data.{part:04}.lmdb", range(count)[start : start + _FRAMES_PER_FILE]
            jobs.append(Job(path, _write, (recipe, numbers), beside=(frame_list(path),)))
    return [jobs]
