"""Finding research bundles and results under a path, one by one, so that a broken one hides no other."""

import fnmatch
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from mlhpc.formats.run_folder import LAUNCH_FILE
from mlhpc.submission.reading import folders
from mlhpc.submission.reading.folders import LOG_PATTERN, PLACES, PRUNED, RUN_LOG, Folder
from mlhpc.utils import files

BUNDLE_FILE = "bundle.json"
_ARCHIVES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".7z", ".rar")


class Place(NamedTuple):
    """A bundle, a results folder, a run's folder, a log or an archive; or a folder that cannot be listed."""

    path: Path
    name: str  # from the last part of the path that the user gave, so that it says nothing of their machine

    @property
    def is_bundle(self) -> bool:
        return os.path.lexists(self.path / BUNDLE_FILE)

    @property
    def is_archive(self) -> bool:
        return self.path.name.lower().endswith(_ARCHIVES) and os.path.isfile(self.path)

    def folders(self, metric: str | None, rule_set: str | None) -> list[Folder]:
        return folders.find(self.path, metric, rule_set, insist=False)


def _is_a_result(path: Path, names: list[str], metric: str | None) -> bool:
    if {BUNDLE_FILE, LAUNCH_FILE, PRUNED, RUN_LOG}.intersection(names) or fnmatch.filter(names, LOG_PATTERN):
        return True
    placed = Path(os.path.abspath(path)).parent.name in PLACES.values()
    return bool(metric or placed) and any(os.path.isfile(path / name / RUN_LOG) for name in names)


def _walk(place: Place, metric: str | None, seen: set[str]) -> Iterator[Place]:
    if (real := os.path.realpath(place.path)) in seen:
        return
    seen.add(real)
    try:
        names = folders.in_order(name for name in os.listdir(place.path) if not name.startswith("."))
    except OSError:  # a log; or else reading the place will say what is wrong
        yield place
        return
    if _is_a_result(place.path, names, metric):
        yield place
        return
    for name in ["results"] if {"results", "systems"} <= set(names) else names:  # code may hold sample logs
        inner = Place(place.path / name, f"{place.name}/{name}".lstrip("/"))
        if os.path.isdir(inner.path) or inner.is_archive:
            yield from _walk(inner, metric, seen)


def places(paths: Sequence[Path], metric: str | None = None) -> list[Place]:
    """Each once, however often it is named."""
    found: list[Place] = []
    seen: set[str] = set()
    for path in paths:
        files.check_exists(path, "give runs, launches, bundles or results repositories")
        if path.name == BUNDLE_FILE:
            path = path.parent
        found += _walk(Place(path, Path(os.path.abspath(path)).name), metric, seen)
    return found
