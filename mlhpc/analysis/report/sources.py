"""Finding what to report under the user's paths, and giving each thing a short name of its own."""

import os
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from mlhpc.analysis.report.entries import Entry, entry_of
from mlhpc.errors import InputError
from mlhpc.submission import Result, checking, folders, tree
from mlhpc.submission.folders import Folder
from mlhpc.submission.review import review
from mlhpc.submission.scoring import score_folder

# MLCommons' package and seed checkers read every log several times more. Beyond this many, the page does without.
MOST_FOR_WHOLE_CHECK = 100


@dataclass
class Material:
    entries: list[Entry] = field(default_factory=list)


def _folders(path: Path, metric: str | None, rule_set: str | None) -> list[Folder]:
    """Logs that do not say which metric they are for have no score, but still their curves."""
    try:
        found = folders.find(path, metric, rule_set, insist=False)
    except InputError:
        if metric is not None:
            raise
        found = folders.find(path, "tts", rule_set)
        for folder in found:
            folder.metric = None
    return [folder for folder in found if folder.logs or folder.pruned or (folder.metric and folder.system_file)]


def _is_small(result: Result) -> bool:
    return len(result.runs) <= MOST_FOR_WHOLE_CHECK


def _checked(found: Sequence[Folder], path: Path) -> list[Entry]:
    results = [score_folder(folder) for folder in found]
    checking.examine([result for result in results if _is_small(result)], path)
    for result in results:
        if not _is_small(result):
            review(result)
            if root := result.folder.organisation:
                result.findings += tree.result_faults(result, root, False)
    return [entry_of(result, _is_small(result)) for result in results]


def short_names(places: Sequence[tuple[Hashable, Sequence[str], int]]) -> list[str]:
    """From each thing's kind, its path and how much of that to show at least: enough to tell it from its kind."""
    depths = [depth for _, _, depth in places]
    while True:
        names = [(kind, "/".join(parts[-depth:])) for (kind, parts, _), depth in zip(places, depths, strict=True)]
        tally = Counter(names)
        alike = [index for index, name in enumerate(names) if tally[name] > 1 and depths[index] < len(places[index][1])]
        if not alike:
            return [name for _, name in names]
        for index in alike:
            depths[index] += 1


def _place(entry: Entry) -> tuple[Hashable, Sequence[str], int]:
    folder = entry.result.folder
    kind = (entry.result.benchmark, entry.is_throughput)
    if folder.organisation:
        return kind, (*folder.organisation.parts[1:], folder.location.parents[1].name), 2
    parts = Path(os.path.abspath(folder.path)).parts[1:] or ("/",)
    if folder.is_one_log and folder.logs[0] != folders.RUN_LOG:
        return kind, (*parts, folder.logs[0]), 1
    return kind, parts, 2 if parts[-1].isdigit() else 1


def gather(paths: Sequence[Path], metric: str | None = None, rule_set: str | None = None) -> Material:
    material, seen = Material(), set[Path]()
    for path in paths:
        found = _folders(path, metric, rule_set)
        if not found:
            raise InputError(
                f"{path} holds nothing to report; give a log, the folder of a run, launch, sweep, assessment or feed,"
                f" or one with logs named {folders.LOG_PATTERN}"
            )
        places = {(one.path / one.logs[0] if one.is_one_log else one.path).resolve(): one for one in found}
        entries = _checked([folder for place, folder in places.items() if place not in seen], path)
        seen.update(places)
        if entries and not path.is_dir() and not entries[0].result.runs[0].first:
            raise InputError(f"{path}: {entries[0].result.runs[0].why_invalid}; give a log, or a folder of results")
        material.entries += entries
    names = short_names([_place(entry) for entry in material.entries])
    for index, (entry, name) in enumerate(zip(material.entries, names, strict=True), 1):
        entry.name, entry.anchor = name, f"result-{index}"
    return material
