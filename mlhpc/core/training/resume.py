"""What a resumed run takes over from the attempt before it."""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

from mlhpc.core.config import loader, schema
from mlhpc.core.config.registry import Description
from mlhpc.core.config.settings import Batching, Settings, plan_batches
from mlhpc.core.data.datasets import open_data
from mlhpc.core.training import checkpoint, fingerprint
from mlhpc.core.training.position import Position
from mlhpc.core.training.setup import Setup
from mlhpc.errors import InputError
from mlhpc.formats import checkpoint_header, logs, mllog
from mlhpc.formats.reasons import StopReason
from mlhpc.formats.run_folder import RunFolder
from mlhpc.formats.run_result import RunResult
from mlhpc.formats.usage import Usage
from mlhpc.utils.progress import Progress
from mlhpc.utils.text import counted


def _logged(folder: RunFolder, key: str) -> list[Any]:
    """Return the value that each attempt has logged for a key of the header."""
    records, _ = logs.read(folder.log, only=f'"{key}"'.encode())
    return [record.value for record in records if record.key == key]


def _global_batch(folder: RunFolder) -> int | None:
    """Return the samples in an update, or None for a run that never came to log or save them."""
    header = checkpoint_header.read(folder.checkpoint) or {}
    if "batching" in header:
        return Batching(**header["batching"]).effective
    return next(iter(_logged(folder, mllog.EFFECTIVE_BATCH_RECORD)), None)


class HeldBatch(NamedTuple):
    batch_size: int | None
    accumulation: int | None
    max_steps: int | None  # in steps of the new size


def hold_batch(description: Description, asked: Settings, ranks: int) -> HeldBatch:
    """Return the settings that keep the run's global batch on this attempt's ranks."""
    assert asked.out is not None
    folder = RunFolder(asked.out)
    stored = loader.combine(description, [loader.read_stored(description, folder.path)])
    size, accumulation = stored.batch_size, stored.hparams.gradient_accumulation_frequency
    if size is None or accumulation is None or (whole := _global_batch(folder)) is None:
        return HeldBatch(asked.batch_size, asked.hparams.gradient_accumulation_frequency, asked.max_steps)
    before, settings = Batching(whole // (size * accumulation), size, accumulation), copy.deepcopy(asked)
    if (earliest := folder.earlier_config(1)).is_file():
        # The user's script still gives the first attempt's batch, which an attempt on other ranks may have changed.
        first = loader.load(description, earliest)
        if asked.batch_size == first.batch_size and (
            ranks == before.ranks or whole % (ranks * (first.batch_size or 1))
        ):
            settings.batch_size = size
        if asked.hparams.gradient_accumulation_frequency == first.hparams.gradient_accumulation_frequency:
            settings.hparams.gradient_accumulation_frequency = accumulation
    if ranks == before.ranks:
        loader.refuse_changes(folder.path, schema.flat(stored), schema.flat(settings), loader.BATCH_KEYS)
        return HeldBatch(size, accumulation, asked.max_steps)
    if whole % ranks:
        fitting = [count for count in range(1, whole + 1) if whole % count == 0]
        near = sorted(sorted(fitting, key=lambda count: abs(count - ranks))[:4])
        raise InputError(
            f"the run in {folder.path} has a global batch of {whole}, which does not divide over {ranks} ranks; "
            f"resume it on {' or '.join(map(str, near))}, or start a new run with weights={folder.path}"
        )
    # Only settings that the user left alone may change. A rank's batch never grows, since memory may not hold it.
    settings.global_batch_size = whole
    if settings.batch_size == size:
        settings.batch_size = None
    if settings.hparams.gradient_accumulation_frequency == accumulation:
        settings.hparams.gradient_accumulation_frequency = None
    now = plan_batches(settings, ranks, usual_size=size)
    if stored.max_steps is not None and asked.max_steps == stored.max_steps:
        settings.max_steps = -(-stored.max_steps * before.per_step // now.per_step)
    return HeldBatch(now.size, now.accumulation, settings.max_steps)


def _saved_batching(setup: Setup, folder: RunFolder, saved: Mapping[str, Any]) -> Batching:
    if "batching" in saved:
        return Batching(**saved["batching"])
    # The first release kept only the ranks, and logged the rest.
    whole = setup.benchmark.batching.effective
    logged = _logged(folder, "gradient_accumulation_steps") + _logged(folder, "gradient_accumulation_frequency")
    accumulation = logged[0] if logged else setup.benchmark.batching.accumulation
    if not logged and saved["ranks"] != setup.world.size:
        raise InputError(
            f"the run in {folder.path} has lost its log, so it can resume only on {counted(saved['ranks'], 'rank')}"
        )
    return Batching(saved["ranks"], whole // (saved["ranks"] * accumulation), accumulation)


def read_checkpoint(setup: Setup, folder: RunFolder) -> Mapping[str, Any]:
    saved = checkpoint.read_ours(folder.checkpoint, setup.description.name)
    if saved is None:
        raise InputError(f"{folder.checkpoint} is damaged, or was not written by mlhpc; the run cannot resume from it")
    return saved


def _earlier_fingerprint(setup: Setup, folder: RunFolder) -> fingerprint.Fingerprint | None:
    """Take the fingerprint of the data that `config.yaml` names, for a run with none in a checkpoint."""
    earlier = loader.combine(setup.description, [loader.read_stored(setup.description, folder.path)]).data
    if not earlier.given:
        earlier.dir = folder.generated_data
    try:
        return fingerprint.take(open_data(setup.description, earlier))
    except InputError:  # it has been moved, so nothing can be compared
        return None


def _check_data(setup: Setup, folder: RunFolder, saved: Mapping[str, Any]) -> None:
    now, before = setup.checkpoint_header["data"], saved.get("data") or _earlier_fingerprint(setup, folder)
    difference = before and fingerprint.difference(before, now)
    if not difference and saved.get("train_samples", now["train"]["count"]) != now["train"]["count"]:
        difference = f"it had {saved['train_samples']:,} training samples"
    if difference:
        raise InputError(
            f"the run in {folder.path} cannot resume on other data: {difference}; "
            f"give it its own data, or start a new run with weights={folder.path}"
        )


def saved_position(setup: Setup, folder: RunFolder) -> Position:
    """Check that the checkpoint fits this attempt, and return how far it had come.

    A run that died before its first checkpoint starts again, with the same seed.
    """
    if not folder.checkpoint.exists():
        _check_data(setup, folder, {})
        return Position()
    saved = read_checkpoint(setup, folder)
    _check_data(setup, folder, saved)
    checkpoint.check_fit(saved["model"], setup.model, folder.checkpoint, setup.description.name)
    position, before = Position.from_saved(saved["position"]), _saved_batching(setup, folder, saved)
    if before.per_step != setup.benchmark.batching.per_step:
        position.recount(before, setup)
    return position


def finished_result(setup: Setup, folder: RunFolder, position: Position) -> RunResult | None:
    """Return the result of a run that is asked to resume but has nothing left to do, and otherwise None."""
    result = folder.read_result()
    if result is None or not result.stop_reason.is_finished:
        return None
    converged = result.stop_reason is StopReason.TARGET
    meets_target = result.eval_metric is not None and setup.target.met_by(result.eval_metric)
    if (converged and meets_target) or position.stop_reason(setup):
        Progress(True).say("nothing is left to do; to train on, raise max_epochs or max_steps, or tighten the target")
        return result
    complete = f"the run in {folder.path} is complete and stays as it is"
    if not folder.checkpoint.exists():
        raise InputError(f"{complete}; it kept no checkpoint")
    if converged and result.official:
        raise InputError(f"{complete}; start a new run with weights={folder.checkpoint}")
    return None


def earlier_usage(folder: RunFolder, position: Position) -> list[Usage]:
    """Return what earlier attempts used. That is known only if the last one wrote its result at the checkpoint."""
    if not position.seconds:
        return []
    result = folder.read_result()
    return [result.usage if result and result.seconds == position.seconds else Usage()]
