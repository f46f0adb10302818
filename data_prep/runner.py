"""Doing a data set's jobs over the cores of every rank, and resuming after a kill."""

import contextlib
import itertools
import multiprocessing
import os
import shutil
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent import futures
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from mlhpc.core import files, jobs
from mlhpc.core.jobs import MAKING, SCRATCH, Job, Stages
from mlhpc.core.progress import Progress
from mlhpc.core.settings import Settings
from mlhpc.core.world import World, join
from mlhpc.errors import InputError, RunError

FORMAT = 1
T, R = TypeVar("T"), TypeVar("R")


def _start_worker(parent: int) -> None:
    def die_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=die_with_parent, daemon=True).start()


def in_parallel(work: Callable[[T], R], items: Iterable[T], workers: int) -> Iterator[R]:
    """The results as they come. Only a few items are under way at a time."""
    if workers == 1:
        yield from map(work, items)
        return
    others, items = set(multiprocessing.active_children()), iter(items)
    pool = futures.ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (os.getpid(),))
    running: set[futures.Future[R]] = set()
    try:
        while running := running | {pool.submit(work, item) for item in itertools.islice(items, 2 * workers - len(running))}:
            done, running = futures.wait(running, return_when=futures.FIRST_COMPLETED)
            yield from (future.result() for future in done)
    except futures.BrokenExecutor:
        raise RunError("a worker process was killed, perhaps for want of memory; try fewer --workers") from None
    finally:
        if running:
            for worker in set(multiprocessing.active_children()) - others:
                worker.kill()
        pool.shutdown(cancel_futures=True)


@dataclass(frozen=True)
class Plan:
    recipe: Mapping[str, Any]  # equal for two plans that give the same files; has `command` and `benchmark`
    stages: Stages
    size: int = 0  # roughly the bytes that will be written; 0 if unknown
    prepare: Callable[[Path], object] = id  # is given the root before anything is written into it


def check_room(folder: Path, needed: float, what: str) -> None:
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    free = shutil.disk_usage(existing).free
    if needed > free:
        raise InputError(
            f"{what} needs about {files.in_units(needed)}, but {existing} has only {files.in_units(free)} free; "
            "make room, or choose another folder"
        )


def _claim(root: Path, plan: Plan) -> bool:
    """Start in an empty folder, or take up the same plan again. False if nothing is left to do."""
    mark = {"format": FORMAT, **plan.recipe}
    kept = [job for job in itertools.chain(*plan.stages) if job.output.parent != root / SCRATCH]
    left = jobs.missing(kept)
    if (root / MAKING).exists():
        found = files.read_json(root / MAKING)
        if differing := [key for key, value in mark.items() if found.get(key) != value]:
            key = differing[0]
            raise InputError(
                f"{root} holds data that was made otherwise ({key} was {found.get(key)}, and is now {mark[key]}); "
                "choose an empty folder"
            )
        if found.get("complete") and not left:
            return False
    elif root.exists() and any(not name.startswith(".") and name != "lost+found" for name in os.listdir(root)):
        raise InputError(f"{root} is not empty; choose an empty folder, or a new one")
    for folder in {root, *(job.output.parent for job in left)}:
        files.remove_leftovers(folder)
    check_room(root, plan.size * len(left) / max(len(kept), 1), "the data set")
    root.mkdir(parents=True, exist_ok=True)
    plan.prepare(root)
    files.write_json(root / MAKING, {**mark, "complete": False})
    return True


def _run_stage(stage: Sequence[Job], world: World, workers: int, progress: Progress) -> int:
    left = world.from_root(lambda: jobs.missing(stage))
    mine = left[world.rank :: world.size]
    with contextlib.closing(in_parallel(Job.run, mine, max(1, min(workers, len(mine))))) as results:
        for done, _ in enumerate(results, 1):
            world.watchdog.progress()
            progress.count("writing", min(done * world.size, len(left)), len(left))
    progress.close()
    world.group.barrier()
    return len(left)


def make(root: Path, planner: Callable[[], Plan], workers: int | None) -> dict[str, Any] | None:
    """Be one rank of the making of a data set. Rank 0 plans, and gets a summary."""
    files.check_writable(root, "the data")
    with join(Settings(out=root, device="cpu")) as world:
        began, written = time.monotonic(), 0
        plan = world.from_root(planner)
        if world.from_root(lambda: _claim(root, plan)):
            progress = Progress(world.is_root)
            written = sum(_run_stage(stage, world, workers or world.cores, progress) for stage in plan.stages)
            if world.is_root:
                shutil.rmtree(root / SCRATCH, ignore_errors=True)
                files.write_json(root / MAKING, {"format": FORMAT, **plan.recipe, "complete": True})
    counts = {"jobs": sum(map(len, plan.stages)), "jobs_done_now": written, "seconds": time.monotonic() - began}
    return {**plan.recipe, "dir": str(root), **counts} if world.is_root else None
