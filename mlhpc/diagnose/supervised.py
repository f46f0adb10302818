"""Being one of the ranks that `launch.modes.single` starts for a measurement."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from mlhpc.cluster import rank_env
from mlhpc.core.config import loader, registry
from mlhpc.core.config.registry import Description
from mlhpc.core.config.settings import Settings
from mlhpc.core.distributed import barrier
from mlhpc.core.distributed.world import World, join
from mlhpc.errors import MlhpcError
from mlhpc.formats.run_folder import RunFolder

Work = Callable[[Description, Settings, World, RunFolder], None]


def run_rank(benchmark: str, config: Path, pairs: Sequence[str], work: Work) -> int:
    """Join the other ranks, do the work with a heartbeat for the supervisor, and return the exit status."""
    try:
        description = registry.find(benchmark)
        settings = loader.load(description, config, pairs)
        assert settings.out is not None
        supervision = barrier.Supervision(rank_env.discover().rank == 0)
        with join(settings) as world:
            supervision.progress = lambda: world.watchdog.total_progress
            supervision.enter(barrier.TRAINING)
            work(description, settings, world, RunFolder(settings.out))
    except MlhpcError as error:
        os.write(2, f"mlhpc: error: {error}\n".encode(errors="backslashreplace"))
        return error.exit_status
    return 0
