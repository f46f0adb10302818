"""Frames as torch-geometric's `Data` and `Batch`, and forces from a model that gives only energies.

The library takes seconds to import, so only the functions that return its classes import it.
"""

import inspect
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mlhpc.benchmarks.oc20 import graph
from mlhpc.core.benchmark.base import Batch
from mlhpc.core.data.source import Sample
from mlhpc.errors import InputError

_PER_ATOM = ("pos", "atomic_numbers", "tags", "fixed", "force")
_WHOLE_NUMBERS = ("atomic_numbers", "tags", "edge_index", "cell_offsets")


def _widened(name: str, array: np.ndarray) -> np.ndarray:
    return array.astype(np.int64 if name in _WHOLE_NUMBERS else array.dtype)


def to_data(sample: Sample) -> Any:
    """Return a frame under the official records' field names. An older release packed no `tags` or `y`."""
    from torch_geometric.data import Data

    fields = {name: torch.from_numpy(_widened(name, array)) for name, array in sample.items() if name != "y"}
    fields["cell"] = fields["cell"][None]
    energy = graph.energy_of(sample)
    return Data(**fields, y=None if math.isnan(energy) else energy, natoms=len(sample["pos"]))


def _without_empty_edges(frame: Sample) -> Sample:
    """As in the reference, two atoms in one place are not joined."""
    (source, target), offsets = frame["edge_index"], frame["cell_offsets"]
    apart = (frame["pos"][source] - frame["pos"][target] + offsets @ frame["cell"]).any(axis=1)
    return {**frame, "edge_index": frame["edge_index"][:, apart], "cell_offsets": offsets[apart]}


def join_frames(frames: Sequence[Sample], with_energies: bool) -> Sample:
    """Join frames into the few arrays that a loader moves. `to_batch` takes them apart again."""
    frames = [{"tags": np.zeros(len(frame["pos"]), np.int8), **_without_empty_edges(frame)} for frame in frames]
    joined = {name: np.concatenate([frame[name] for frame in frames]) for name in (*_PER_ATOM, "cell_offsets")}
    joined["edge_index"] = np.concatenate([frame["edge_index"] for frame in frames], axis=1)
    return {
        **{name: _widened(name, array) for name, array in joined.items()},
        "cell": np.stack([frame["cell"] for frame in frames]),
        "y": np.array([graph.energy_of(frame) for frame in frames], np.float32),
        "sizes": np.array([[len(frame[name]) for frame in frames] for name in ("pos", "cell_offsets")], np.int64),
        **(graph.energy_labels(frames) if with_energies else {}),
    }


def to_batch(joined: Batch) -> Any:
    """Return a `Batch` whose `edge_vectors`, from each centre to its neighbour's image, depend on its `pos`."""
    from torch_geometric import data

    atoms, edges = joined["sizes"].tolist()
    parts = {name: joined[name].split(atoms) for name in _PER_ATOM}
    parts |= {"edge_index": joined["edge_index"].split(edges, 1), "cell_offsets": joined["cell_offsets"].split(edges)}
    parts |= {name: joined[name].split(1) for name in ("cell", "y")}
    parts |= {"natoms": joined["sizes"][0].split(1), "neighbors": joined["sizes"][1].split(1)}
    frames = [data.Data(**dict(zip(parts, fields, strict=True))) for fields in zip(*parts.values(), strict=True)]
    batch = data.Batch.from_data_list(frames)
    batch.pos = batch.pos.detach().requires_grad_()
    source, target = batch.edge_index
    shifts = (batch.cell_offsets[:, :, None] * batch.cell[batch.batch[target]]).sum(1)  # autocast would round a matmul
    batch.edge_vectors = batch.pos.index_select(0, source) - batch.pos.index_select(0, target) + shifts
    return batch


def called(model: nn.Module, batch: Any) -> Any:
    """Return `model(batch)`. PyG's own molecular models take other arguments, so say how to adapt them."""
    try:
        return model(batch)
    except ImportError as error:
        if "radius" not in str(error):
            raise
        raise InputError(
            f"{type(model).__name__} builds its own graph, which would miss the edges that cross the cell, and fails "
            f"here ({error}); take the periodic batch.edge_index and batch.edge_vectors instead"
        ) from None
    except TypeError:
        signature = inspect.signature(model.forward)
        try:
            signature.bind(batch)
        except TypeError:
            raise InputError(
                f"{type(model).__name__}.forward takes ({', '.join(signature.parameters)}), but it gets one batch; "
                "write a forward(batch) that takes PyG's Batch with its periodic edge_index and edge_vectors, and set "
                "`pyg_batches = True` in the benchmark's class"
            ) from None
        raise


def _checked(value: Any, model: nn.Module, what: str, *shapes: tuple[int, ...]) -> Tensor:
    if not isinstance(value, Tensor) or value.shape not in shapes:
        found = f"the shape {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
        raise InputError(f"{type(model).__name__} must return {what}, of the shape {list(shapes[0])}, not {found}")
    return value.reshape(shapes[0]).float()


def energies_and_forces(model: nn.Module, joined: Batch) -> tuple[Tensor, Tensor]:
    """Return each frame's energy in eV, and each atom's force in eV/Angstrom."""
    differentiable, frames = torch.is_grad_enabled(), len(joined["cell"])
    with torch.enable_grad():
        batch = to_batch(joined)
        positions = batch.pos  # the model may replace the attribute
        output = called(model, batch)
        energies, *others = output if isinstance(output, tuple | list) else [output]
        energies = _checked(energies, model, "an energy for each frame", (frames,), (frames, 1))
        if others:
            forces = _checked(others[0], model, "a force for each atom second", tuple(positions.shape))
        else:
            forces = -_slope(energies, positions, differentiable, model)
    return (energies, forces) if differentiable else (energies.detach(), forces.detach())


def _slope(energies: Tensor, positions: Tensor, differentiable: bool, model: nn.Module) -> Tensor:
    if energies.requires_grad:
        (slope,) = torch.autograd.grad(energies.sum(), positions, create_graph=differentiable, allow_unused=True)
        if slope is not None:
            return slope
    raise InputError(
        f"the energies of {type(model).__name__} have no gradient for the positions, so they give no forces; "
        "compute them from batch.edge_vectors or batch.pos, without detaching those"
    )
