"""Reading weights from anyone's PyTorch file, without running code from it."""

import pickle
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mlhpc.errors import InputError


def read_torch_file(path: Path) -> Mapping[str, Any]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        cause = "it asks to run code" if "GLOBAL" in str(error) else "it is not a PyTorch file"
        raise InputError(f"cannot load {path}: {cause}; is it a checkpoint of this benchmark?") from None
    except Exception:  # a damaged archive can raise nearly anything
        raise InputError(f"cannot load {path}: it is damaged, or not a PyTorch checkpoint") from None
    if not isinstance(content, Mapping):
        raise InputError(f"{path} is a PyTorch file, but not a checkpoint")
    return content


def unwrapped_state(path: Path, key: str) -> tuple[dict[str, Tensor], Mapping[str, Any]]:
    """Return the tensors under `key` (or at the top) without parallel wrappers' prefixes, and the whole file."""
    content = read_torch_file(path)
    entries = content[key] if isinstance(content.get(key), Mapping) else content
    state = {}
    for name, value in entries.items():
        if isinstance(value, Tensor):
            while str(name).startswith("module."):
                name = name.removeprefix("module.")
            state[name] = value
    return state, content
