"""Loading a trained model into this process, from a checkpoint of ours or of the reference."""

import contextlib
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from mlhpc.core.benchmark.network import new_model
from mlhpc.core.benchmark.predictor import Predictor, torch_defaults
from mlhpc.core.config import registry, trained
from mlhpc.core.config.registry import Description
from mlhpc.core.config.settings import Batching, Settings
from mlhpc.core.data.datasets import open_data
from mlhpc.core.distributed.collectives import Group
from mlhpc.core.distributed.device import Hardware, device_type
from mlhpc.core.training import checkpoint
from mlhpc.errors import InputError
from mlhpc.formats import checkpoint_header
from mlhpc.formats.run_folder import RunFolder
from mlhpc.utils.files import check_exists
from mlhpc.utils.progress import Progress


def predictor_class(description: Description) -> type[Predictor[Any]]:
    return description.predictor() if description.predictor else Predictor


def identify(weights: Path, named: str | Description | None) -> Description:
    """Return the benchmark of a run or a checkpoint. Only a file that does not tell needs it `named`."""
    check_exists(weights, "give a run's folder or a checkpoint")
    path = weights
    if not weights.is_file():
        folder = RunFolder(weights)
        folder.check_weights()
        path = folder.weights
    if named is not None:
        return registry.find(named) if isinstance(named, str) else named
    if header := checkpoint_header.read(path):
        if header["benchmark"] not in registry.names():
            raise InputError(
                f"{path} is a checkpoint of {header['benchmark']}, which is not installed; install that plug-in, "
                "or give its description as mlhpc.load(..., benchmark=)"
            )
        return registry.find(header["benchmark"])
    checkpoint.read_ours(path, "")  # which says so if the file is cut short or damaged
    for description in registry.survey()[0]:
        with contextlib.suppress(InputError):
            if description.base is None and predictor_class(description).recognises(path):
                return description
    raise InputError(
        f"{path} is not a checkpoint of ours or of the reference; if it is a plug-in's, name the benchmark"
    )


def _facts(description: Description, settings: Settings, path: Path, nearby: Sequence[Path]) -> dict[str, Any]:
    """Return what the model knows of its data: from the data that is named, the checkpoint, or data `nearby`."""
    if settings.data.given:
        return checkpoint.trained_facts(path, description, open_data(description, settings.data, False).facts)
    if facts := (checkpoint_header.read(path) or {}).get("facts"):
        return facts
    stored = trained.read(description, path)
    own = [] if stored is None else [stored.get("data.dir") or RunFolder(path.resolve().parent).generated_data]
    for root in (*own, *nearby):
        with contextlib.suppress(InputError):
            return open_data(description, dataclasses.replace(settings.data, dir=root), False).facts
    return predictor_class(description).assumed_facts(path, settings)


def load(description: Description, settings: Settings, nearby: Sequence[Path] = ()) -> Predictor[Any]:
    """Return the model of `settings.weights`, on one device. `nearby` are folders that may be its data set's root."""
    path = settings.weights
    assert path is not None  # as `loader.load_for_prediction` ensures
    checkpoint.read_ours(path, description.name)  # which refuses another benchmark's before its facts are used
    for warning in checkpoint.review_settings(path, description, settings, strict=True):
        Progress(True).say(f"warning: {warning}")
    device = torch.device(device_type(settings))
    precision = "fp32" if settings.precision == "auto" else settings.precision
    hardware = Hardware(device, precision, threads=torch.get_num_threads())
    facts = _facts(description, settings, path, nearby)
    benchmark = description.benchmark()(settings, facts, Batching(1, 1, 1), hardware, Group(device=device))
    with torch.random.fork_rng(devices=[]), torch_defaults():
        network = new_model(benchmark)
        checkpoint.load_weights(path, description.name, benchmark, network)
        network.to(device).eval()
    return predictor_class(description)(description, benchmark, network)
