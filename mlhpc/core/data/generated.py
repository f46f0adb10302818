"""Generated data sets: how they are marked, and the small one that a run without `data.dir` makes for itself."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path

from mlhpc.core.config.registry import Description
from mlhpc.core.config.settings import Generate
from mlhpc.core.data import jobs
from mlhpc.core.data.jobs import MAKING, Job, Stages
from mlhpc.core.data.source import GENERATED_MARK, DataFormat
from mlhpc.errors import InputError
from mlhpc.formats import versions
from mlhpc.utils import files


def generation(data_format: DataFormat, root: Path, recipe: Generate) -> Stages:
    """Return the jobs that write a data set, and that mark it so that no run on it passes for official."""
    mark = Job(root / GENERATED_MARK, files.write_json, (versions.GENERATED.stamped(vars(recipe)),))
    return [[mark], *data_format.generate(root, recipe)]


def _holds(root: Path, recipe: Generate) -> bool:
    mark = root / GENERATED_MARK
    return mark.exists() and vars(recipe).items() <= versions.GENERATED.read(mark).items()


def _clear(root: Path) -> None:
    """Delete the data of an earlier attempt, or refuse if the folder holds anything that no run has written."""
    making = versions.MAKING.read(root / MAKING) if (root / MAKING).exists() else {}
    ours = {root / name for name in making.get("written_by_a_run", ())}
    present = [Path(folder, name) for folder, folders, names in os.walk(root) for name in (*names, *folders)]
    for path in present:
        is_temporary = jobs.SCRATCH in path.relative_to(root).parts or path.match(files.LEFTOVER)
        if path not in ours and not is_temporary:
            raise InputError(
                f"{root} is in the way of the generated data, and mlhpc train did not write {path.relative_to(root)}; "
                f"choose another out, or train on that folder with data.dir={root}"
            )
    for path in sorted(present, key=lambda path: (path.name == MAKING, -len(path.parts))):  # the list goes last
        if path.is_dir():
            path.rmdir()
        else:
            path.unlink()


def provide(
    description: Description, root: Path, recipe: Generate, may_reuse: bool, progress: Callable[[], None]
) -> None:
    """Make sure that `root` holds the data of this recipe. The caller has claimed the folder."""
    stages, making = generation(description.data_format(), root, recipe), root / MAKING
    if not (may_reuse and _holds(root, recipe)):
        _clear(root)
        paths = [making, *(path for job in jobs.lasting(root, stages) for path in (job.output, *job.beside))]
        relative = [path.relative_to(root) for path in paths]
        names = {str(level) for path in relative for level in (path, *path.parents)}
        plan = {"command": "generate", "benchmark": description.name, **vars(recipe), "written_by_a_run": sorted(names)}
        root.mkdir(parents=True, exist_ok=True)
        jobs.mark_making(root, plan, complete=False)
    for _ in jobs.run_here(root, stages):
        progress()
    with contextlib.suppress(InputError):  # the data of older runs has no such file
        if not (plan := versions.MAKING.read(making)).get("complete"):
            jobs.mark_making(root, plan, complete=True)
