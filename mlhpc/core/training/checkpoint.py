"""`checkpoint.pt`, and weights from any checkpoint. Reading one never runs code."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mlhpc.core.benchmark.base import Benchmark
from mlhpc.core.benchmark.weights import read_torch_file
from mlhpc.core.config import trained
from mlhpc.core.config.registry import Description
from mlhpc.core.config.settings import Settings
from mlhpc.errors import InputError, RunError
from mlhpc.formats import checkpoint_header, versions
from mlhpc.formats.run_folder import RunFolder
from mlhpc.utils.files import replacing


def save(path: Path, benchmark: str, content: Mapping[str, Any]) -> None:
    try:
        with replacing(path) as aside, aside.open("wb") as stream:
            torch.save(versions.CHECKPOINT.stamped({"benchmark": benchmark, **content}), stream)
    except (OSError, RuntimeError) as error:
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise RunError(f"cannot write {path} ({cause}); any earlier checkpoint is intact") from None


def read_ours(path: Path, benchmark: str) -> Mapping[str, Any] | None:
    """Return the content of a checkpoint that mlhpc wrote, or None for any other file."""
    try:
        with path.open("rb") as stream:
            start = stream.read(4)
    except OSError as error:
        folder = RunFolder(path.parent)
        if isinstance(error, FileNotFoundError) and folder.path.is_dir() and path == folder.weights:
            folder.check_weights()
        raise InputError(f"cannot read the checkpoint {path}: {error.strerror}") from None
    if not zipfile.is_zipfile(path):
        if b"PK\x03\x04".startswith(start):
            raise InputError(f"cannot load {path}: it is {'cut short' if start else 'empty'}; copy it again")
        return None
    content = read_torch_file(path)
    if "format" not in content or "benchmark" not in content:
        return None
    if content["benchmark"] != benchmark:
        raise InputError(f"{path} is a checkpoint of {content['benchmark']}, not of {benchmark}")
    return versions.CHECKPOINT.upgraded(content, path)


def check_fit(state: Mapping[str, Tensor], model: nn.Module, path: Path, benchmark: str) -> None:
    wanted = model.state_dict()
    missing, extra = [name for name in wanted if name not in state], [name for name in state if name not in wanted]
    if len(missing) > len(wanted) // 2 and (extra or not state):  # or else it is of a smaller model
        raise InputError(
            f"{path} is not a checkpoint of {benchmark}: it lacks {missing[0]} and {len(missing) - 1} more"
        )
    advice = "it was trained with other model settings or another sample shape; give those of its run"
    if missing or extra:
        raise InputError(f"{path} {f'lacks {missing[0]}' if missing else f'has an extra {extra[0]}'}; {advice}")
    for name, value in wanted.items():
        if state[name].shape != value.shape:
            raise InputError(f"{path}: {name} is {tuple(state[name].shape)}, not {tuple(value.shape)}; {advice}")


def trained_facts(path: Path, description: Description, facts: Mapping[str, Any]) -> dict[str, Any]:
    """Return the data's facts, but with the input scaled as it was when the checkpoint was trained."""
    header, result = checkpoint_header.read(path) or {}, dict(facts)
    stored = header.get("facts", {}) if header.get("benchmark") == description.name else {}
    for name in stored.keys() & set(description.benchmark().input_facts):
        if np.shape(stored[name]) != np.shape(facts[name]):
            raise InputError(
                f"{path} was trained on data whose {name} has the shape {np.shape(stored[name])}, "
                f"and this data's has {np.shape(facts[name])}"
            )
        result[name] = stored[name]
    return result


def review_settings(path: Path, description: Description, settings: Settings, strict: bool) -> list[str]:
    """Return warnings if the model may not be the one that a checkpoint was trained as. With `strict`, it must be."""
    stored = trained.read(description, path)
    if stored is None:
        if (checkpoint_header.read(path) or {}).get("benchmark") != description.name:
            return []  # the reference's checkpoints are of the reference's model, unless the user says otherwise
        return [f"{path} is from an older release, and its run's config.yaml is not beside it; the model may differ"]
    conflicts = trained.conflicts(description, settings, stored)
    if conflicts and strict:
        raise InputError(f"{path} was trained with {'; '.join(conflicts)}; leave the model's settings out")
    return [f"{path} was trained with {conflict}" for conflict in conflicts]


def load_weights(path: Path, name: str, benchmark: Benchmark[Any], model: nn.Module) -> None:
    ours = read_ours(path, name)
    state = benchmark.reference_weights(path, model) if ours is None else ours["model"]
    check_fit(state, model, path, name)
    model.load_state_dict(state)
    if ours is None:
        benchmark.reference_adam_state(path, model)  # so that a damaged one is refused before the run has a log
