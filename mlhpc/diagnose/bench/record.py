"""A size's entry in bench.json: its figures, its projection, and what it ran on."""

import dataclasses
import math
import os
import platform
import re

import torch

from mlhpc.cluster import node
from mlhpc.core.data.sampler import Sampler
from mlhpc.core.data.source import GENERATED_MARK
from mlhpc.core.distributed.world import World
from mlhpc.core.training import provenance
from mlhpc.core.training.setup import Setup
from mlhpc.diagnose.bench.task import sample_size
from mlhpc.formats import reasons, versions
from mlhpc.formats.reasons import Deviation
from mlhpc.formats.redaction import Redactor
from mlhpc.formats.timing import Timing
from mlhpc.formats.usage import Usage
from mlhpc.formats.versions import Document
from mlhpc.launch.modes import estimate

# Settings that have no bearing on the rate.
_UNRECORDED = re.compile(r"(out|resume|target|max_epochs|max_steps|log_every)$|(submission|checkpoint|timeout)\.")
# The variables that tune the libraries, but not those that name a job, a place or a device.
_TUNING = re.compile(r"(NCCL|RCCL|CCL|FI|UCX|OMP|KMP|MKL|DNNL|ONEDNN|MIOPEN)_\w+|PYTORCH_\w*ALLOC_CONF")


def opened_work(setup: Setup) -> Document:
    """Return what the data adds to the description of the work."""
    assert setup.data.train is not None
    spec, root, found = setup.data.train.spec, setup.settings.data.dir, Document()
    if spec is not None:
        found["shapes"] = {name: list(shape) for name, (_, shape) in spec.items()}
    if root is not None and (root / GENERATED_MARK).is_file():
        found["generated"] = sample_size(versions.GENERATED.read(root / GENERATED_MARK))
    return found


def size(setup: Setup, timing: Timing, usage: Usage, validation_rate: float, epochs: int | None) -> Document:
    batching, joules = setup.benchmark.batching, usage.energy_joules
    figures = {key: value for key, value in dataclasses.asdict(timing).items() if key != "epoch_samples"}
    return {
        **figures,
        "global_batch_size": batching.effective,
        "batch_size": batching.size,
        "accumulation": batching.accumulation,
        "epochs": epochs,
        "epoch_seconds": epochs and timing.seconds / epochs,
        "validation_samples_per_second": validation_rate,
        **usage.document(),
        "joules_per_sample": joules and joules / (timing.samples_per_second * timing.seconds),
    }


def _has_official_samples(setup: Setup, work: Document) -> bool:
    if reasons.find(setup.data.deviations, Deviation.SAMPLE_SHAPE):
        return False
    if work["shapes"] or not reasons.find(setup.data.deviations, Deviation.GENERATED_DATA):
        return True
    return setup.settings.data.generate.OFFICIAL_SIZE.items() <= (work["generated"] or {}).items()


def projection(setup: Setup, sampler: Sampler, work: Document, figures: Document) -> Document:
    """Return the time to solution on the official data at this rate, and the published rate, where they apply."""
    description, settings, ranks = setup.description, setup.settings, setup.world.size
    rules, rates = description.rules, description.rates
    found: Document = dict.fromkeys(["published_h100_samples_per_second", "projected_minutes"])
    if not description.official or settings.model_deviations():
        return found | {"projected_from": "this is not an MLPerf HPC model, so no convergence point applies"}
    if not _has_official_samples(setup, work):
        return found | {"projected_from": "the samples are not of the official size, so no convergence point applies"}
    if rates and setup.world.hardware.on_gpu:
        found["published_h100_samples_per_second"] = rates.training.get("h100")
    reference = estimate.reference_samples(description, settings, figures["global_batch_size"])
    if reference is None or not (rules.train_samples and rules.eval_samples):
        return found | {"projected_from": "no convergence point covers this global batch"}
    samples, grounds = reference
    validation_seconds = math.ceil(rules.eval_samples / ranks) * ranks / figures["validation_samples_per_second"]
    epochs = samples / sampler.epoch_length(rules.train_samples)
    minutes = (samples / figures["samples_per_second"] + epochs * validation_seconds) / 60
    return found | {"projected_minutes": minutes, "projected_from": f"{epochs:.3g} epochs, {grounds}"}


def surroundings(world: World, settings: Document) -> Document:
    """Return the settings, the software and the nodes. Collective: all ranks must call it."""
    own = {
        "processor": node.processor_name(),
        "accelerator": world.hardware.gpu_name,
        "gpu_driver": node.gpu_driver_version(),
        "kernel": platform.release(),
    }
    everyone = world.group.all_gather_object(own)
    if not world.is_root:
        return {}
    # Nodes may differ, as after an upgrade that missed some.
    facts = {key: " and ".join(sorted({rank[key] for rank in everyone if rank[key]})) or None for key in own}
    libraries = node.versions("mpi4py", "triton", "nvidia-nccl-cu12", "nvidia-nccl-cu13")
    variables = {name: value for name, value in sorted(os.environ.items()) if _TUNING.fullmatch(name)}
    cleaned = Redactor().settings  # the file is meant to be passed around
    return {
        "settings": {key: cleaned(value, key) for key, value in settings.items() if not _UNRECORDED.match(key)},
        "variables": cleaned(variables, "env"),
        "versions": provenance.versions() | libraries | {"cudnn": torch.backends.cudnn.version()},
        "hardware": facts | {"ranks_per_node": world.ranks_per_node, "cores_per_rank": world.cores},
    }
