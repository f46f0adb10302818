"""Making a data set in independent pieces, which any number of processes can share and a later attempt can skip."""

import os
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlhpc.errors import InputError
from mlhpc.formats import versions

MAKING = "making.json"  # how the data set in a folder is being, or was, made
SCRATCH = ".mlhpc-scratch"  # under the root: what one stage leaves for the next


@dataclass(frozen=True)
class Job:
    """Calls `work(output, *arguments)`, which must leave `output` whole or absent, and write it last."""

    output: Path
    work: Callable[..., Any]  # a module's own function, so that it can be sent to the other ranks
    arguments: tuple[Any, ...] = ()
    beside: tuple[Path, ...] = ()  # other files that it writes

    def run(self) -> None:
        self.output.parent.mkdir(parents=True, exist_ok=True)
        self.work(self.output, *self.arguments)


Stages = Sequence[Sequence[Job]]  # a stage starts when the one before is complete


def missing(jobs: Sequence[Job]) -> list[int]:
    """Return the indices of the jobs that are still to do."""
    present: dict[Path, set[str]] = {}
    for folder in {job.output.parent for job in jobs}:  # one listing is cheaper than half a million look-ups
        present[folder] = set(os.listdir(folder)) if folder.is_dir() else set()
    return [place for place, job in enumerate(jobs) if job.output.name not in present[job.output.parent]]


def lasting(root: Path, stages: Stages) -> list[Job]:
    """Return the jobs whose files are kept."""
    return [job for stage in stages for job in stage if job.output.parent != root / SCRATCH]


def run_here(root: Path, stages: Stages) -> Iterator[Job]:
    """Run the remaining jobs in this process, and yield each once it is done."""
    for stage in stages if missing(lasting(root, stages)) else ():
        for place in missing(stage):
            stage[place].run()
            yield stage[place]
    shutil.rmtree(root / SCRATCH, ignore_errors=True)


def find_making(root: Path, recipe: Mapping[str, Any], expected: Collection[str] = ()) -> bool:
    """Accept an empty folder, or one that the same recipe has begun. Return True if the data is complete."""
    if not (root / MAKING).exists():
        names = os.listdir(root) if root.exists() else []
        if any(not name.startswith(".") and name not in ("lost+found", *expected) for name in names):
            raise InputError(f"{root} is not empty; choose an empty folder, or a new one")
        return False
    found = versions.MAKING.read(root / MAKING)
    for key, value in recipe.items():
        if found.get(key) != value:
            raise InputError(
                f"{root} holds data made with other settings ({key} was {found.get(key)}, and is now {value}); "
                "choose an empty folder"
            )
    return bool(found.get("complete"))


def mark_making(root: Path, recipe: Mapping[str, Any], complete: bool) -> None:
    versions.MAKING.write(root / MAKING, {**recipe, "complete": complete})


def refuse_unfinished(folder: Path) -> None:
    """Refuse a root or a split that is only partly written. It would train to a wrong result in silence."""
    for root in (folder, folder.parent):
        if os.path.isfile(root / MAKING) and not (making := versions.MAKING.read(root / MAKING)).get("complete"):
            raise InputError(f"{root} is unfinished; run `mlhpc data {making.get('command')}` again to complete it")
