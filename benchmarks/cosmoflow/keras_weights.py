"""Weights from the reference's HDF5 checkpoints. The model's description in them holds bytecode, and is never read."""

from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch
from torch import Tensor

from mlhpc.core.data import hdf5
from mlhpc.errors import InputError


def _names(group: Any, attribute: str) -> list[str]:
    return [name.decode() if isinstance(name, bytes) else str(name) for name in group.attrs[attribute]]


def read(path: Path) -> list[Tensor]:
    """Return the kernels and biases in the order of the layers, in PyTorch's layouts."""
    if not h5py.is_hdf5(path):
        raise InputError(f"{path} is not a checkpoint of cosmoflow: it is neither ours nor a Keras HDF5 file")
    try:
        with hdf5.open_file(path) as file:
            root = file.get("model_weights", file)  # `save_weights` leaves that level out
            layers = [root[name] for name in _names(root, "layer_names")]
            arrays = [np.asarray(layer[name], np.float32) for layer in layers for name in _names(layer, "weight_names")]
    except (OSError, KeyError, ValueError, TypeError, RuntimeError):
        raise InputError(f"{path} is not a checkpoint of cosmoflow: it is damaged, or lists no Keras layers") from None
    axes = {5: (4, 3, 0, 1, 2), 2: (1, 0)}
    return [torch.from_numpy(array.transpose(axes.get(array.ndim))) for array in arrays]
