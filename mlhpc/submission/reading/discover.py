"""Finding the results under a path."""

import fnmatch
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from mlhpc.errors import InputError, suggest
from mlhpc.formats.run_folder import LAUNCH_FILE
from mlhpc.submission.reading import folders
from mlhpc.submission.reading.folders import LOG_PATTERN, PLACES, PRUNED, RUN_LOG, SINGLE, Folder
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


def _logs(path: Path, names: list[str], metric: str | None) -> list[str]:
    """Return a result's logs. Run folders make up one result only where its metric is known."""
    logs = fnmatch.filter(names, LOG_PATTERN)
    if logs or LAUNCH_FILE in names or RUN_LOG in names or not (metric or folders.metric_of(path)):
        return logs
    return [f"{name}/{RUN_LOG}" for name in names if os.path.isfile(path / name / RUN_LOG)]


def _holds_set(path: Path, names: list[str], metric: str | None) -> bool:
    """Tell whether a folder is that of a set of runs, though it may have no logs yet."""
    return bool(_logs(path, names, metric) or {LAUNCH_FILE, PRUNED} & set(names) or folders.organisation_of(path))


def walk(
    path: Path, metric: str | None, seen: set[str], into_bundles: bool = True
) -> Iterator[tuple[Path, list[str], bool]]:
    """Yield each folder under `path`, the names in it, and whether it is a result. No result is searched further.

    What cannot be listed counts as a result: it is a log, or else reading it will say what is wrong.
    """
    if (real := os.path.realpath(path)) in seen:  # links can form a loop
        return
    seen.add(real)
    try:
        names = folders.listing(path)
    except InputError:
        yield path, [], True
        return
    is_result = RUN_LOG in names or _holds_set(path, names, metric) or (BUNDLE_FILE in names and not into_bundles)
    yield path, names, is_result
    if not is_result:
        for name in ["results"] if {"results", "systems"} <= set(names) else names:  # code may hold sample logs
            if os.path.isdir(path / name):
                yield from walk(path / name, metric, seen, into_bundles)


def _read(path: Path, root: Path, metric: str | None, rule_set: str | None) -> Folder:
    label, names = path.relative_to(root).as_posix(), folders.listing(path)
    if RUN_LOG in names and not _holds_set(path, names, metric):
        return folders.of_log(path / RUN_LOG, label, rule_set)
    return folders.of_logs(path, label, _logs(path, names, metric), metric, rule_set)


def find(path: Path, metric: str | None = None, rule_set: str | None = None, insist: bool = True) -> list[Folder]:
    """Return every result under `path`. A `rule_set` overrides the one that a folder implies.

    `metric` is for folders that do not state theirs. With `insist`, `path` itself may not state another.
    """
    if metric is not None and metric not in PLACES:
        raise InputError(f"unknown metric {metric!r}; {suggest(metric, PLACES)}")
    rule_set = rule_set and folders.rule_set_named(rule_set)
    files.check_exists(path, "give a log, a results folder or a results repository")
    if not path.is_dir():
        return [folders.of_log(path, path.name, rule_set)]
    homes = [folder for folder, _, is_result in walk(path, metric, set()) if is_result]
    found = [_read(home, path, metric, rule_set) for home in homes or [path]]
    if insist and metric and found[0].label == "." and found[0].metric not in (metric, SINGLE):
        raise InputError(f"{path} holds a {found[0].metric} result, not a {metric} one; give the folder of a {metric}")
    if all(folder.metric is None and folder.logs for folder in found):
        raise InputError(
            f"{found[0].path}: nothing says whether these logs are a time to solution or a throughput;"
            " add --metric tts or --metric throughput"
        )
    return found


def places(paths: Sequence[Path], metric: str | None = None) -> list[Place]:
    """List each result, bundle and archive once, without reading it, so that a broken one hides no other."""
    found, seen = [], set[str]()
    for path in paths:
        files.check_exists(path, "give runs, launches, bundles or results repositories")
        root = path.parent if path.name == BUNDLE_FILE else path
        for folder, names, is_result in walk(root, metric, seen, into_bundles=False):
            label = Path(Path(os.path.abspath(root)).name, folder.relative_to(root))
            if is_result:
                found.append(Place(folder, str(label)))
                continue
            for place in (Place(folder / name, str(label / name)) for name in names):
                if place.is_archive and (real := os.path.realpath(place.path)) not in seen:
                    seen.add(real)
                    found.append(place)
    return found
