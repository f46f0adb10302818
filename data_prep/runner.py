"""Doing a data set's jobs over the cores of every rank, and resuming after a kill."""

import contextlib
import shutil
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mlhpc.core.config.settings import Settings
from mlhpc.core.data import jobs
from mlhpc.core.data.jobs import SCRATCH, Job, Stages
from mlhpc.core.distributed.world import World, join
from mlhpc.utils import files
from mlhpc.utils.parallel import in_parallel
from mlhpc.utils.progress import Progress


@dataclass(frozen=True)
class Preparation:
    recipe: Mapping[str, Any]  # equal for two plans that give the same files; has `command` and `benchmark`
    stages: Stages
    size: int = 0  # roughly the bytes that will be written; 0 if unknown
    notes: Mapping[str, Any] = field(default_factory=dict)  # stored with the recipe, but not compared
    prepare: Callable[[Path], object] = id  # is given the root before anything is written into it


def _claim(root: Path, plan: Preparation, held: contextlib.ExitStack) -> bool:
    """Start in an empty folder, or continue the same plan. Return False if nothing is left to do."""
    kept = jobs.lasting(root, plan.stages)
    left = jobs.missing(kept)
    if jobs.find_making(root, plan.recipe) and not left:
        return False
    files.check_room(root, plan.size * len(left) / max(len(kept), 1), "the data set")
    refusal = f"another command is writing the data in {root}; wait for it, or stop it"
    held.enter_context(files.working_in(root, refusal))
    jobs.find_making(root, plan.recipe)  # another command may have begun here meanwhile
    for folder in {root, *(job.output.parent for job in kept)}:
        files.remove_leftovers(folder)
    plan.prepare(root)
    jobs.mark_making(root, {**plan.recipe, **plan.notes}, complete=False)
    return True


def _run_stage(stage: Sequence[Job], world: World, workers: int, progress: Progress) -> int:
    left = world.from_root(lambda: jobs.missing(stage))
    mine = range(world.rank, len(left), world.size)
    results = in_parallel(lambda number: stage[left[number]].run(), mine, min(workers, len(mine)))
    with contextlib.closing(results):
        for done, _ in enumerate(results, 1):
            world.watchdog.progress()
            progress.count("writing", min(done * world.size, len(left)), len(left))
    progress.close()
    world.group.barrier()
    return len(left)


def make(root: Path, planner: Callable[[], Preparation], workers: int | None) -> dict[str, Any] | None:
    """Run this rank's share of the jobs that write a data set. Rank 0 plans them, and returns a summary."""
    files.check_writable(root, "the data")
    with join(Settings(out=root, device="cpu")) as world, contextlib.ExitStack() as held:
        began, written = time.monotonic(), 0
        planned: list[Preparation] = []

        def begin() -> Stages:
            planned.append(planner())
            return planned[0].stages if _claim(root, planned[0], held) else []

        if stages := world.from_root(begin):
            progress = Progress(world.is_root)
            written = sum(_run_stage(stage, world, workers or world.cores, progress) for stage in stages)
            if world.is_root:
                shutil.rmtree(root / SCRATCH, ignore_errors=True)
                jobs.mark_making(root, {**planned[0].recipe, **planned[0].notes}, complete=True)
    if not planned:
        return None
    plan = planned[0]
    counts = {"jobs": sum(map(len, plan.stages)), "jobs_done_now": written, "seconds": time.monotonic() - began}
    return {**plan.recipe, "dir": str(root), **counts}
