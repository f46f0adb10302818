"""Finding what to report under the user's paths, and giving each thing a short name of its own."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from mlhpc.errors import InputError
from mlhpc.formats.run_folder import LAUNCH_FILE
from mlhpc.launch.modes import scaling
from mlhpc.launch.supervisor.campaign import SWEEP_FILE
from mlhpc.report.results import experiments, grids, groups, naming, studies
from mlhpc.report.results.entries import ResultView, entry_of
from mlhpc.report.results.grids import Grid
from mlhpc.report.results.studies import Study
from mlhpc.submission.checking import check
from mlhpc.submission.reading import discover, folders
from mlhpc.submission.reading.folders import Folder
from mlhpc.submission.scoring.score import score_folder
from mlhpc.utils import files

# MLCommons' package and seed checkers read every log several times more. Beyond this many, the page does without.
MOST_FOR_WHOLE_CHECK = 100


@dataclass
class Material:
    entries: list[ResultView] = field(default_factory=list)
    grids: list[Grid] = field(default_factory=list)
    studies: list[tuple[str, Study]] = field(default_factory=list)  # with their names

    def document(self) -> dict[str, object]:
        results = [
            {
                "name": entry.name,
                "folder": str(entry.result.folder.path),
                "benchmark": entry.result.benchmark,
                "metric": entry.result.folder.metric,
                "minutes": entry.minutes,
                "passed": entry.result.passed,
                "unofficial": bool(entry.unofficial_because),
            }
            for entry in self.entries
        ]
        return {"results": results, "studies": [str(study.file) for _, study in self.studies]}


def _folders(path: Path, metric: str | None, rule_set: str | None) -> list[Folder]:
    """Find the results. Logs that do not say which metric they are for get curves, but no score."""
    try:
        found = discover.find(path, metric, rule_set, insist=False)
    except InputError:
        if metric is not None:
            raise
        found = discover.find(path, "tts", rule_set)
        for folder in found:
            folder.metric = None
    return [one for one in found if one.logs or one.pruned or one.organisation or (one.path / LAUNCH_FILE).exists()]


def _checked(found: Sequence[Folder], path: Path) -> list[ResultView]:
    results = [score_folder(folder) for folder in found]
    check.examine(results, path, most_logs=MOST_FOR_WHOLE_CHECK)
    return [entry_of(result, len(result.runs) <= MOST_FOR_WHOLE_CHECK) for result in results]


def _other_files(path: Path, metric: str | None) -> Iterator[Path]:
    """Yield the studies and the sweeps' indexes under `path`."""
    if path.name in studies.READERS and path.is_file():
        yield path
    for folder, names, _ in discover.walk(path, metric, set()):
        yield from (folder / name for name in (*studies.READERS, SWEEP_FILE) if name in names)


def gather(paths: Sequence[Path], metric: str | None = None, rule_set: str | None = None) -> Material:
    """Read and check each thing once, however many of the paths lead to it."""
    material, seen, read = Material(), set[Path](), list[Study]()

    def is_new(place: Path) -> bool:
        known = place.resolve() in seen
        seen.add(place.resolve())
        return not known

    for path in paths:
        files.check_exists(path, "give a log, a results folder or a results repository")
        found = [] if path.name in studies.READERS and path.is_file() else _folders(path, metric, rule_set)
        others = list(_other_files(path, metric))
        grid_folders = [file.parent for file in others if file.name == SWEEP_FILE and scaling.is_grid(file.parent)]
        study_files = [file for file in others if file.name != SWEEP_FILE]
        if not (found or grid_folders or study_files):
            raise InputError(
                f"{path} holds nothing to report; give a log, the folder of a run, launch, sweep, bench, assessment or"
                f" feed, or one with logs named {folders.LOG_PATTERN}"
            )
        entries = _checked(
            [one for one in found if is_new(one.path / one.logs[0] if one.is_one_log else one.path)], path
        )
        if entries and not path.is_dir() and not entries[0].result.runs[0].first:
            raise InputError(f"{path}: {entries[0].result.runs[0].why_invalid}; give a log, or a folder of results")
        swept = [grids.read(folder, entries) for folder in grid_folders if is_new(folder / SWEEP_FILE)]
        material.grids += swept
        material.entries += [entry for grid in swept for entry in grid.entries]
        material.entries += [entry for entry in entries if not entry.point]
        read += [studies.read(file) for file in study_files if is_new(file)]
    names = naming.short_names([naming.place_of(entry) for entry in material.entries])
    for index, (entry, name) in enumerate(zip(material.entries, names, strict=True), 1):
        entry.name, entry.anchor = name, f"result-{index}"
        entry.variant = name if entry.point else ""
    for group in groups.by_benchmark(material.entries):
        experiments.name_variants(group)
    names = naming.short_names([(study.file.name, naming.parts_of(study.file.parent), 1) for study in read])
    material.studies = list(zip(names, read, strict=True))
    return material
