"""What a resumed run takes over from the attempt before it."""

from collections.abc import Mapping
from typing import Any

from mlhpc.core.training import checkpoint
from mlhpc.core.training.loop import Position
from mlhpc.core.training.setup import Setup
from mlhpc.errors import InputError
from mlhpc.formats.reasons import StopReason
from mlhpc.formats.run_folder import RunFolder
from mlhpc.formats.run_result import RunResult
from mlhpc.formats.usage import Usage
from mlhpc.utils.progress import Progress


def read_checkpoint(setup: Setup, folder: RunFolder) -> Mapping[str, Any]:
    saved = checkpoint.read_ours(folder.checkpoint, setup.description.name)
    if saved is None:
        raise InputError(f"{folder.checkpoint} is damaged, or was not written by mlhpc; the run cannot resume from it")
    return saved


def saved_position(setup: Setup, folder: RunFolder) -> Position:
    """Check that the checkpoint fits this attempt, and return how far it had come.

    A run that died before its first checkpoint starts again, with the same seed.
    """
    if not folder.checkpoint.exists():
        return Position()
    saved = read_checkpoint(setup, folder)
    checkpoint.check_fit(saved["model"], setup.model, folder.checkpoint, setup.description.name)
    assert setup.data.train is not None
    for key, now in (("ranks", setup.world.size), ("train_samples", setup.data.train.count)):
        if saved[key] != now:
            raise InputError(
                f"the run in {folder.path} had {saved[key]} {key}, and cannot resume with {now}; "
                f"use the same, or start a new run with weights={folder.checkpoint}"
            )
    return Position.from_saved(saved["position"])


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
