"""What a resumed run takes over from the attempt before it."""

from collections.abc import Mapping
from typing import Any

from mlhpc.core.config import loader
from mlhpc.core.data.datasets import open_data
from mlhpc.core.training import checkpoint, fingerprint
from mlhpc.core.training.loop import Position
from mlhpc.core.training.setup import Setup
from mlhpc.errors import InputError
from mlhpc.formats.reasons import StopReason
from mlhpc.formats.run_folder import RunFolder
from mlhpc.formats.run_result import RunResult
from mlhpc.formats.usage import Usage
from mlhpc.utils.progress import Progress
from mlhpc.utils.text import counted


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
    if saved["ranks"] != setup.world.size:
        raise InputError(
            f"the run in {folder.path} had {counted(saved['ranks'], 'rank')}, and cannot resume with "
            f"{setup.world.size}; use the same, or start a new run with weights={folder.path}"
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
