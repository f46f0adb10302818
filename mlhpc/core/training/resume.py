"""What a resumed run takes over from the attempt before it."""

from collections.abc import Mapping
from typing import Any

from mlhpc.core.training import checkpoint
from mlhpc.core.training.loop import Position
from mlhpc.core.training.setup import Setup
from mlhpc.errors import InputError
from mlhpc.formats.run_folder import RunFolder
from mlhpc.formats.usage import Usage


def saved_state(setup: Setup, folder: RunFolder) -> Mapping[str, Any] | None:
    """The checkpoint to resume from. A run that died before its first one starts again, with the same seed."""
    if not setup.world.from_root(lambda: setup.settings.resume and folder.checkpoint.exists()):
        return None
    path, name = folder.checkpoint, setup.description.name

    def read() -> Mapping[str, Any]:
        saved = checkpoint.read_ours(path, name)
        if saved is None:
            raise InputError(f"{path} is damaged, or was not written by mlhpc; the run cannot resume from it")
        checkpoint.check_fit(saved["model"], setup.model, path, name)
        assert setup.data.train is not None
        for key, now in (("ranks", setup.world.size), ("train_samples", setup.data.train.count)):
            if saved[key] != now:
                raise InputError(
                    f"the run in {folder.path} had {saved[key]} {key}, and cannot resume with {now}; "
                    f"use the same, or start a new run with weights={path}"
                )
        return saved

    setup.world.from_root(lambda: bool(read()))
    return read()


def finished_result(setup: Setup, folder: RunFolder, position: Position | None) -> dict[str, Any] | None:
    """The result of a run that is asked to resume, but has nothing left to do."""
    result = folder.read_result()
    if result is None or result["status"] == "failed":
        return None
    if result["status"] == "success" and setup.target.met_by(result["eval_metric"]):
        return result
    if position is not None and position.ending(setup):
        return result
    if position is None or (result["status"] == "success" and result["official"]):
        remedy = "it kept no checkpoint" if position is None else f"start a new run with weights={folder.checkpoint}"
        raise InputError(f"the run in {folder.path} is complete and stays as it is; {remedy}")
    return None


def earlier_usage(folder: RunFolder, position: Position) -> list[Usage]:
    """What the time already on the clock has used. That is known only if its result was written at the checkpoint."""
    if not position.seconds:
        return []
    result = folder.read_result() or {}
    return [Usage.read(result) if result.get("seconds") == position.seconds else Usage()]
