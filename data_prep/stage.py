"""Staging ahead of the runs that will use the copy."""

import contextlib
import functools

from mlhpc.core.config.registry import Description
from mlhpc.core.config.settings import Settings
from mlhpc.core.data.datasets import open_data
from mlhpc.core.data.staging import Outcome, Staging
from mlhpc.core.distributed.world import join
from mlhpc.errors import InputError
from mlhpc.utils.progress import Progress


def stage(description: Description, settings: Settings) -> Outcome | None:
    """Stage this rank's share, for a later run on as many ranks. Return the outcome on rank 0."""
    if not settings.data.given:
        raise InputError("name the data to stage with data.dir=DIR")
    with join(settings) as world:
        data = world.from_root(lambda: open_data(description, settings.data))
        with contextlib.closing(Staging(description.name, settings, data, world)) as staging:
            if staging.timed:
                cause = (
                    "data.stage_dir is in memory" if settings.rules == "3.0.0" else f"the rules are {settings.rules}"
                )
                raise world.agreed(InputError(f"{cause}, so staging is on the clock; `mlhpc train` does it itself"))
            progress = Progress(world.is_root)
            outcome = staging.copy(lambda: False, functools.partial(progress.count, "staging"))
            progress.close()
    return outcome if world.is_root else None
