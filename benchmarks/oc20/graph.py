"""The edges of a periodic frame, and batches of frames laid out for the network."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from mlhpc.benchmarks.oc20.settings import CUTOFF
from mlhpc.core.data.source import Sample

MAX_NEIGHBOURS = 50
MAX_OFFSET = 500  # cells between the two ends of an edge
_MAX_IMAGES = 20_000_000
# How many leading sizes of each array of `join_frames` vary between batches.
DYNAMIC_AXES = {
    **dict.fromkeys(("force", "fixed", "atomic_numbers"), 1),
    **dict.fromkeys(("source", "target", "offsets", "vectors", "incoming_slot", "outgoing_slot"), 1),
    **dict.fromkeys(("incoming", "outgoing"), 2),
}
ENERGY_AXES = {"energy": 1, "first_atom": 1, "leads_frame": 1, "frame_weight": 0}  # the same for `energy_labels`


def find_edges(
    pos: np.ndarray, cell: np.ndarray, cutoff: float = CUTOFF, most: int = MAX_NEIGHBOURS
) -> tuple[np.ndarray, np.ndarray]:
    """Return each atom's nearest periodic images, as (neighbour, centre) rows [2, E] and cell offsets [E, 3]."""
    from scipy.spatial import KDTree

    pos, cell = pos.astype(np.float64), cell.astype(np.float64)
    if not abs(np.linalg.det(cell)) > 1e-6:
        raise ValueError("has a cell without volume")
    inverse = np.linalg.inv(cell)
    reach = cutoff * np.linalg.norm(inverse, axis=0) + 1e-9  # in cells, along each axis
    fractions = pos @ inverse
    if np.prod(2 * np.ceil(reach) + 1) * len(pos) > _MAX_IMAGES or np.abs(fractions).max() > MAX_OFFSET / 4:
        raise ValueError("has a cell far too small for its atoms")
    wraps = np.floor(fractions)
    inside = fractions - wraps
    shells = np.meshgrid(*(np.arange(-count, count + 1) for count in np.ceil(reach)), indexing="ij")
    shifts = np.stack(shells, axis=-1).reshape(-1, 3)
    images = shifts[:, None] + inside
    shift, atom = np.nonzero((np.abs(images - 0.5) <= 0.5 + reach).all(axis=-1))
    tree = KDTree(images[shift, atom] @ cell)
    distances, found = tree.query(inside @ cell, most + 1, distance_upper_bound=cutoff + 1e-12)
    centre, place = np.nonzero(np.isfinite(distances) & (distances > 1e-8))
    image = found[centre, place]
    offsets = shifts[shift[image]] - wraps[atom[image]] + wraps[centre]
    return np.stack([atom[image], centre]), offsets.astype(np.int64)


def groups(frames: Sequence[Sample], room: float) -> list[list[Sample]]:
    """Divide the frames into runs with at most `room` edges, or of one frame that has more."""
    result: list[list[Sample]] = []
    edges = 0
    for frame in frames:
        edges += len(frame["cell_offsets"])
        if not result or edges > room:
            result.append([])
            edges = len(frame["cell_offsets"])
        result[-1].append(frame)
    return result


def _slots(atom: np.ndarray, atoms: int, least_width: int) -> tuple[np.ndarray, np.ndarray]:
    """Return a table with a row of edges per atom, padded with edge 0, and each edge's index in the flat table."""
    counts = np.bincount(atom, minlength=atoms)
    width, edges = max(counts.max(), least_width), np.arange(len(atom))
    slots = edges + np.repeat(np.arange(atoms) * width - (np.cumsum(counts) - counts), counts)
    table = np.zeros(atoms * width, np.int64)
    if (atom[:-1] <= atom[1:]).all():  # as stored edges are, by their centre
        table[slots] = edges
    else:
        order = np.argsort(atom.astype(np.min_scalar_type(atoms)), kind="stable")  # narrow types sort by counting
        table[slots], edges[order] = order, slots
        slots = edges
    return table.reshape(atoms, width), slots


def energy_of(frame: Sample) -> float:
    """Return a frame's energy, or NaN if it has none."""
    return float(frame["y"][0]) if "y" in frame else math.nan


def energy_labels(frames: Sequence[Sample]) -> Sample:
    """Return each atom's frame as its `energy` and its `first_atom`, so that padding to a bucket fixes their shapes.

    `leads_frame` marks the first atom of each frame but the padding, which has no energy. `frame_weight` is the number
    of free atoms per frame, as it would be if these frames were a whole update.
    """
    sizes = [len(frame["pos"]) for frame in frames]
    first_atom = np.repeat(np.cumsum([0, *sizes[:-1]]), sizes)
    energy = np.repeat([energy_of(frame) for frame in frames], sizes)
    leads_frame = (first_atom == np.arange(len(first_atom))) & ~np.isnan(energy)
    free = sum(np.count_nonzero(~frame["fixed"]) for frame in frames)
    return {
        "energy": np.nan_to_num(energy).astype(np.float32),
        "first_atom": first_atom,
        "leads_frame": leads_frame,
        "frame_weight": np.array(max(free, 1) / max(leads_frame.sum(), 1), np.float32),
    }


def join_frames(
    frames: Sequence[Sample], least_widths: tuple[int, int] = (0, 0), with_energies: bool = False
) -> Sample:
    """Join frames into one graph, whose edge e runs from `source[e]` to `target[e]`.

    `least_widths` are those of the tables of each atom's incoming and outgoing edges.
    """
    sizes = [len(frame["pos"]) for frame in frames]
    batch = {name: np.concatenate([frame[name] for frame in frames]) for name in ("pos", "force", "fixed")}
    starts = np.cumsum([0, *sizes])
    spans = list(itertools.pairwise(np.cumsum([0, *(len(frame["cell_offsets"]) for frame in frames)])))
    offsets = np.concatenate([frame["cell_offsets"] for frame in frames])
    ends, cells, shift = (
        np.empty((2, len(offsets)), np.int64),
        offsets.astype(np.float32),
        np.empty(offsets.shape, np.float32),
    )
    for frame, start, (first, last) in zip(frames, starts, spans, strict=False):
        np.add(frame["edge_index"], start, out=ends[:, first:last], dtype=np.int64)
        np.matmul(cells[first:last], frame["cell"], out=shift[first:last])
    source, target = ends
    pos = batch.pop("pos")
    vectors = pos.take(source, axis=0)
    vectors -= pos.take(target, axis=0)
    vectors += shift
    apart = np.square(vectors, out=shift) @ np.ones(3, np.float32) > 0
    if not apart.all():  # as in the reference: two atoms in one place are not joined
        source, target, offsets, vectors = source[apart], target[apart], offsets[apart], vectors[apart]
    batch["incoming"], batch["incoming_slot"] = _slots(target, len(pos), least_widths[0])
    batch["outgoing"], batch["outgoing_slot"] = _slots(source, len(pos), least_widths[1])
    return {
        **batch,
        **(energy_labels(frames) if with_energies else {}),
        "atomic_numbers": np.concatenate([frame["atomic_numbers"] for frame in frames]).astype(np.int64),
        "source": source,
        "target": target,
        "offsets": offsets,
        "vectors": vectors,
    }
