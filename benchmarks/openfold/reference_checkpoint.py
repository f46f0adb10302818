"""The reference's three kinds of checkpoint: with Adam's state, bare, and that of its averaged weights."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mlhpc.core.benchmark.weights import read_torch_file, unwrapped_state
from mlhpc.errors import InputError

_WEIGHTS, _OPTIMIZER = "alphafold_state_dict", "optimizer_state_dict"
_MOMENTS = ("exp_avg", "exp_avg_sq")


def weights(path: Path) -> dict[str, Tensor]:
    state = unwrapped_state(path, _WEIGHTS)[0]
    state.pop("averaged_model.n_averaged", None)
    return {str(name).removeprefix("averaged_model.module."): value for name, value in state.items()}


def adam_state(path: Path, model: nn.Module) -> dict[nn.Parameter, dict[str, Tensor]]:
    """Return Adam's state by parameter, if the file has any. It is stored by position, in the model's own order."""
    content = read_torch_file(path)
    if _WEIGHTS not in content or _OPTIMIZER not in content:
        return {}
    stored: Any = content[_OPTIMIZER].get("state") if isinstance(content[_OPTIMIZER], Mapping) else None
    parameters = list(model.named_parameters())
    if not isinstance(stored, Mapping) or not set(stored) <= set(range(len(parameters))):
        raise InputError(f"{path}: {_OPTIMIZER} is not the state of an optimiser of {len(parameters):,} tensors")
    found = {}
    for position, entry in stored.items():
        name, parameter = parameters[position]
        try:
            state = {"step": torch.tensor(float(entry["step"])), **{key: entry[key] for key in _MOMENTS}}
            fits = all(state[key].shape == parameter.shape for key in _MOMENTS)
        except (AttributeError, KeyError, IndexError, RuntimeError, TypeError, ValueError):
            fits = False
        if not fits:
            raise InputError(f"{path}: entry {position} of {_OPTIMIZER} is not Adam's state for {name}")
        found[parameter] = state
    return found
