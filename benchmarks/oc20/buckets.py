"""Padding batches to a few shapes, which are known before any data is read. Each shape gets a CUDA graph."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mlhpc.benchmarks.oc20.graph import MAX_NEIGHBOURS, join_frames
from mlhpc.benchmarks.oc20.settings import CUTOFF
from mlhpc.core.data.source import Sample

_BUCKETS = 8
# Of real frames: the mean and the standard deviation of the edges in one, and a low figure for the edges of an atom.
_MEAN_EDGES, _EDGES_DEVIATION, _EDGES_PER_ATOM = 2900, 2000, 34
_WIDTHS = (MAX_NEIGHBOURS, 64)  # incoming and outgoing edges of an atom; the latter have no cap, but seldom pass 60


class Bucket(NamedTuple):
    atoms: int
    edges: int


def ladder(batch_size: int) -> list[Bucket]:
    """Return the buckets for batches of this many frames, from the smallest to the largest."""
    mean, deviation = _MEAN_EDGES * batch_size, _EDGES_DEVIATION * math.sqrt(batch_size)
    sizes = np.geomspace(max(mean - 2 * deviation, mean / 3), mean + 3 * deviation, _BUCKETS)
    return [Bucket(8 * math.ceil(edges / _EDGES_PER_ATOM / 8), 64 * math.ceil(edges / 64)) for edges in sizes]


def _room_left(frames: Sequence[Sample], bucket: Bucket) -> Bucket:
    atoms, edges = (sum(len(frame[name]) for frame in frames) for name in ("pos", "cell_offsets"))
    return Bucket(bucket.atoms - atoms, bucket.edges - edges)


def _fits(frames: Sequence[Sample], bucket: Bucket) -> bool:
    atoms, edges = _room_left(frames, bucket)
    return atoms > 0 and 0 <= edges <= atoms * MAX_NEIGHBOURS  # the padding's edges need atoms of their own


def padded(frames: Sequence[Sample], bucket: Bucket, with_energies: bool = False) -> Sample:
    """Join frames that fit the bucket with one of fixed atoms, which fills it and adds nothing to the loss."""
    atoms, edges = _room_left(frames, bucket)
    filler = {
        "pos": np.zeros((atoms, 3), np.float32),
        "force": np.zeros((atoms, 3), np.float32),
        "cell": np.eye(3, dtype=np.float32) * np.float32(CUTOFF),
        "fixed": np.ones(atoms, bool),
        "atomic_numbers": np.zeros(atoms, np.uint8),
        "edge_index": np.tile(np.arange(edges) * atoms // max(edges, 1), (2, 1)),  # from each atom to its own image
        "cell_offsets": np.tile(np.array([1, 0, 0], np.int16), (edges, 1)),
    }
    return join_frames([*frames, filler], _WIDTHS, with_energies)


def padded_pieces(frames: Sequence[Sample], buckets: Sequence[Bucket], with_energies: bool = False) -> list[Sample]:
    """Pad the frames to the smallest bucket that holds them, or halve them until one does.

    A single frame that fits no bucket stays as it is, and runs without a graph.
    """
    for bucket in buckets:
        if _fits(frames, bucket):
            return [padded(frames, bucket, with_energies)]
    if len(frames) == 1:
        return [join_frames(frames, with_energies=with_energies)]
    half = len(frames) // 2
    return padded_pieces(frames[:half], buckets, with_energies) + padded_pieces(frames[half:], buckets, with_energies)
