"""What a rehearsal's runs show, and the wall time of the real launch that follows from it."""

import contextlib
import heapq
import math
import re
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path

from mlhpc.core.config.registry import Description
from mlhpc.core.config.settings import Settings, plan_batches
from mlhpc.formats import launch_record, logs
from mlhpc.formats.control import run_files
from mlhpc.formats.launch_record import Document, Instance
from mlhpc.formats.run_folder import RunFolder
from mlhpc.formats.run_result import RunResult
from mlhpc.formats.timing import TIMING_FILE, Timing
from mlhpc.launch.modes.plan import Plan
from mlhpc.launch.modes.preflight import Survey
from mlhpc.submission.scoring import rcp
from mlhpc.utils.text import counted

MARGIN = 1.25
_PEAKS = ("peak_host_memory_bytes", "peak_device_memory_bytes")
_TIMED = ("epoch_samples", "samples_per_second", "step_seconds", "data_wait_share", "rank_wait_share")
_NCCL_CHOICE = re.compile(rb"NCCL INFO (?:Using network |Channel \S+ : .* via )(\w[\w /-]*)")


def makespan(durations: Iterable[float], slots: int) -> float:
    """Return the time for all runs, if each takes the first slot that comes free."""
    ends = [0.0] * slots
    for duration in durations:
        heapq.heapreplace(ends, ends[0] + duration)
    return max(ends)


def transport(result: RunResult, output: Path) -> str:
    """Describe what carried the gradients. Only NCCL's own log shows whether it fell back to sockets."""
    backend, nodes = result.hardware["backend"], result.hardware["nodes"]
    if result.ranks == 1:
        return "none (one rank)"
    ways: set[str] = {"TCP"} if backend == "gloo" else set()
    if backend == "nccl":
        with contextlib.suppress(OSError), output.open("rb") as lines:
            found = (match[1].decode().strip() for line in lines if (match := _NCCL_CHOICE.search(line)))
            ways = {re.sub(r"/\d+", "", way) for way in found}
    over = f" over {', '.join(sorted(ways))}" if ways else ""
    return f"{backend}{over}, {f'across {nodes} nodes' if nodes > 1 else 'within one node'}"


def _measured(home: Path, instance: Instance, validation: int | None) -> Document | None:
    """Return one run's times, scaled to a whole epoch."""
    run = run_files(home, instance.index)
    folder = RunFolder(run.folder)
    result, first = folder.read_result(), {record.key: record for record in reversed(logs.read(folder.log)[0])}
    if not (
        result and (run.folder / TIMING_FILE).exists() and {"epoch_start", "eval_start", "eval_stop"} <= first.keys()
    ):
        return None
    began, trained, validated = (first[key].time_ms / 1000 for key in ("epoch_start", "eval_start", "eval_stop"))
    timing, validated_on = Timing.read(run.folder), first["eval_samples"].value
    validation_seconds = (validated - trained) * (validation or validated_on) / validated_on
    return {
        "steps": result.steps,
        "train_samples": first["train_samples"].value,
        **{key: getattr(timing, key) for key in (*_TIMED, "slow_nodes")},
        "start_up_seconds": max(0.0, (instance.wall_seconds or 0) - (validated - began)),
        "epoch_seconds": timing.epoch_samples / timing.samples_per_second + validation_seconds,
        "transport": transport(result, run.output),
        **{key: result.hardware[key] for key in ("backend", "device", "precision")},
        **{key: getattr(result.usage, key) for key in _PEAKS},
    }


def reference_samples(description: Description, settings: Settings, batch: int) -> tuple[float, str] | None:
    """Return the samples that the reference trains on until its target at this global batch, and the grounds for that.

    It is None where no convergence point applies.
    """
    rules = description.rules
    if not description.official or settings.model_deviations() or settings.rules not in rules.rule_sets:
        return None
    # The convergence test keeps only the quickest points, which could make a reservation too short by half.
    runs = rcp.reference_runs(description.name, settings.rules)
    means = {size: statistics.mean(epochs) for size, epochs in runs.items()}
    below, above = [size for size in means if size <= batch], [size for size in means if size >= batch]
    if not above:
        return None
    slower = max(below[-1:] + above[:1], key=means.__getitem__)
    unit = 1 if rules.counts_samples else rules.train_samples or 0
    return unit * means[slower], f"the reference's mean at a global batch of {slower}, with its hyperparameters"


def epochs_of(plan: Plan, epoch_samples: int, survey: Survey) -> tuple[float, float, str]:
    """Return the epochs to expect, the most that there can be, and the grounds for the expectation."""
    description, settings = plan.request.description, plan.request.settings
    batching = plan_batches(settings, plan.request.ranks, description.batch_size, plan.layout.on_gpus)
    most, limit = float(settings.max_epochs), "max_epochs"
    if settings.max_steps and settings.max_steps * batching.per_step < most * epoch_samples:
        most, limit = settings.max_steps * batching.per_step / epoch_samples, "max_steps"
    if not survey.deviations and settings.target in (None, description.rules.target.value):
        reference = reference_samples(description, settings, batching.effective)
        if reference and reference[0] < most * epoch_samples:
            return reference[0] / epoch_samples, most, reference[1]
    return most, most, f"all that {limit} allows, since no reference run suggests fewer"


def of_part(plan: Plan, home: Path, survey: Survey) -> Document:
    """Return the findings for runs that are alike. The slowest run gives the times, and the largest the memory."""
    instances = launch_record.read(home).instances
    found = {run.index: _measured(home, run, survey.validation) if run.ran_its_course else None for run in instances}
    measured = [figures for figures in found.values() if figures]
    part: Document = {"ranks": plan.request.ranks, "settings": plan.varied, "runs": plan.runs}
    part["rehearsed"] = len(measured)
    part["failures"] = [
        {"index": run.index, "hosts": run.hosts, "reason": run.reason} for run in instances if not found[run.index]
    ]
    if not measured:
        return part
    part |= max(measured, key=lambda figures: figures["epoch_seconds"])
    for key in ("start_up_seconds", *_PEAKS):
        part[key] = max((figures[key] for figures in measured if figures[key] is not None), default=None)
    part["slow_nodes"] = [node for figures in measured for node in figures["slow_nodes"]]
    part["transport"] = "; ".join(sorted({figures["transport"] for figures in measured}))
    part["epochs"], part["most_epochs"], part["epochs_from"] = epochs_of(plan, part["epoch_samples"], survey)
    for key, epochs in (("run_seconds", part["epochs"]), ("most_run_seconds", part["most_epochs"])):
        part[key] = part["start_up_seconds"] + epochs * part["epoch_seconds"]
    return part


def of_launch(stages: Sequence[tuple[Plan, list[Document]]], is_whole: bool) -> Document:
    """Project the whole launch. Its stages go in turn, and the parts of one stage share its slots."""
    parts = [part for _, own in stages for part in own]
    measured = [part for part in parts if part["rehearsed"]]
    document: Document = {"ok": is_whole and len(measured) == len(parts) and not any(p["failures"] for p in parts)}
    for key in _PEAKS:
        document[key] = max((part[key] for part in measured if part[key] is not None), default=None)
    document["transport"] = "; ".join(dict.fromkeys(part["transport"] for part in measured)) or None
    document |= {"projected_seconds": None, "most_seconds": None, "time_limit": None, "assumptions": [], "parts": parts}
    if not is_whole or len(measured) < len(parts):
        return document

    def wall(plan: Plan, own: list[Document], key: str) -> float:
        turns = range(max(part["runs"] for part in own))
        return makespan((part[key] for turn in turns for part in own if turn < part["runs"]), plan.layout.slots)

    for total, key in (("projected_seconds", "run_seconds"), ("most_seconds", "most_run_seconds")):
        document[total] = sum(wall(plan, own, key) for plan, own in stages)
    job, caveat = document["projected_seconds"], ""
    if stages[0][0].request.launch.separate_jobs:
        job, caveat = max(part["run_seconds"] for part in parts), "; the time limit is for one of them"
    minutes = math.ceil(job * MARGIN / 60)
    document["time_limit"] = f"{minutes // 60}:{minutes % 60:02}:00"
    runs, slots = sum(part["runs"] for part in parts), stages[0][0].layout.slots
    document["assumptions"] = [
        *dict.fromkeys(f"a run takes {part['epochs']:.4g} epochs: {part['epochs_from']}" for part in parts),
        f"{counted(runs, 'run')}, {slots} at a time, none of which fails{caveat}",
        f"every epoch goes as the first {min(part['steps'] for part in parts)} steps of the slowest run did, once warm",
        "validation takes time in proportion to its samples, and start-up and staging as long as they did here",
        "the wait in the queue, any health check and any checkpoints come on top",
    ]
    return document
