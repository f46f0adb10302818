"""Checking a whole data set, and listing all that is wrong with it."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mlhpc.cluster import cpus
from mlhpc.core.config import initial_checkpoint
from mlhpc.core.config.registry import Description
from mlhpc.core.data.datasets import deviations_of, format_of, is_packed
from mlhpc.core.data.source import SPLITS, Source, Traits, damaged
from mlhpc.errors import InputError
from mlhpc.formats import reasons
from mlhpc.formats.reasons import Deviation, Reason
from mlhpc.utils.parallel import in_parallel
from mlhpc.utils.progress import Progress

_MOST_PER_FILE = 5  # problems listed; a database may hold thousands of records
_Problem = tuple[Path | None, str]


def _examine(source: Source, indices: range, quick: bool) -> tuple[int, list[_Problem]]:
    problems: list[_Problem] = []
    for index in indices:
        try:
            source.glance(index) if quick else source.read(index)
        except InputError as error:
            problems.append((error.path or source.path(index), str(error)))
    return len(indices), problems


def _sample_problems(name: str, source: Source, quick: bool, workers: int) -> Iterator[_Problem]:
    length, done, progress = max(1, min(256, source.count // (4 * workers))), 0, Progress(True)
    chunks = (range(source.count)[start : start + length] for start in range(0, source.count, length))
    for count, problems in in_parallel(lambda indices: _examine(source, indices, quick), chunks, workers):
        done += count
        progress.count(name, done, source.count)
        yield from problems
    progress.close()


def _by_file(problems: list[_Problem]) -> list[dict[str, Any]]:
    grouped: dict[Path | None, dict[str, None]] = {}
    for path, message in sorted(problems, key=lambda problem: (str(problem[0] or ""), len(problem[1]), problem[1])):
        grouped.setdefault(path, {})[message] = None
    listed = []
    for path, found in grouped.items():
        messages = list(found)
        if path and len(messages) > _MOST_PER_FILE:
            messages[_MOST_PER_FILE:] = [f"{path} has {len(messages) - _MOST_PER_FILE:,} more bad records"]
        listed += [{"file": path and str(path), "message": message} for message in messages]
    return listed


def verify(description: Description, root: Path, quick: bool, official: bool, workers: int | None) -> dict[str, Any]:
    root = root.absolute()
    if not root.is_dir():
        raise InputError(f"{root} {'is not a folder' if root.exists() else 'does not exist'}; name the data set's root")
    settings = dataclasses.replace(description.settings().data, dir=root)
    problems: list[_Problem] = []
    sources: dict[str, Source] = {}
    traits = Traits()

    def note(error: InputError) -> None:
        problems.append((error.path, str(error)))

    @contextlib.contextmanager
    def noting() -> Iterator[None]:
        try:
            yield
        except InputError as error:
            note(error)

    with noting():
        data_format = format_of(description, root)
        for name in SPLITS:
            with noting():
                sources[name] = data_format.split(settings, name, note)
        if sources and (not quick or is_packed(root)):
            traits = data_format.probe(settings, list(sources.values()))
        elif sources:
            absent = [root / name for name in data_format.companions if not (root / name).exists()]
            problems += [(path, f"{path} is missing; fetch it again") for path in absent]

    for name, source in sources.items():
        problems += _sample_problems(name, source, quick, workers or cpus.available())

    deviations = deviations_of(data_format, traits, root, list(sources.values())) if sources else []
    if published := description.rules.checkpoint:
        with noting():
            if not (root / published.name).exists():
                deviations.append(Reason(Deviation.OTHER, f"it lacks {published.name}, which closed runs start from"))
            elif not quick and initial_checkpoint.sha256(root / published.name) != published.sha256:
                raise damaged(root / published.name, "does not have the published SHA-256 checksum")
    wanted = dict(zip(SPLITS, (description.rules.train_samples, description.rules.eval_samples), strict=True))
    counts = {name: sources[name].count if name in sources else 0 for name in SPLITS}
    deviations += [
        Reason(Deviation.SAMPLE_COUNT, f"{name} has {counts[name]:,} samples, not {count:,}", counts[name])
        for name, count in wanted.items()
        if count not in (None, counts[name])
    ]
    listed = _by_file(problems)
    return {
        "benchmark": description.name,
        "dir": str(root),
        "format": "packed" if is_packed(root) else "official",
        "quick": quick,
        "ok": not listed and not (official and deviations),
        "official": not listed and not deviations,
        "unofficial_because": reasons.texts(deviations),
        "deviations": reasons.documents(deviations),
        "samples": counts,
        "official_samples": wanted,
        "bad_files": list(dict.fromkeys(problem["file"] for problem in listed if problem["file"])),
        "problems": listed,
    }
