"""Choosing a conversion from what the source holds."""

import dataclasses
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from mlhpc.core.config.registry import Description
from mlhpc.core.data import jobs, packed
from mlhpc.core.data.conversion import Conversion, Converter
from mlhpc.core.data.datasets import is_packed, open_data
from mlhpc.core.data.extents import Extent, for_each_file
from mlhpc.core.data.jobs import Job
from mlhpc.core.data.source import GENERATED_MARK, describe_contents
from mlhpc.data_prep import packing, runner
from mlhpc.data_prep.runner import Preparation
from mlhpc.errors import InputError
from mlhpc.formats import versions
from mlhpc.utils.files import write_json


def _fingerprint(source: Path, paths: Iterable[Path | str]) -> str:
    """Return a digest of the files' names and some sizes. It leaves times out, so equal files give equal output."""
    names = list(map(str, paths))
    sizes = [os.path.getsize(name) for name in names[:: max(1, len(names) // 1000)] if os.path.exists(name)]
    return packed.digest([[name.removeprefix(str(source)) for name in names], sizes])


def _state(source: Path, paths: Iterable[Path | str], root: Path) -> str:
    """Return a digest that changes when a source file does. Refuse a `root` converted from an earlier state.

    It covers the size and time of every file, and pieces of the content of some, since a copy can keep its time.
    """
    names = list(map(str, [*paths, source / GENERATED_MARK]))
    found = list(filter(None, for_each_file(os.stat, names)))
    pieces = for_each_file(lambda name: Extent.of_file(name).digest(), names[:: -(-len(names) // 1000)])
    state = packed.digest([[(status.st_size, status.st_mtime_ns) for status in found], pieces])
    making = root / jobs.MAKING
    earlier = versions.MAKING.read(making) if making.exists() else {}
    if earlier.get("source") != str(source):
        return state
    if "source_state" in earlier:
        has_changed = earlier["source_state"] != state
    else:  # of an older release
        has_changed = any(status.st_mtime_ns > making.stat().st_mtime_ns for status in found)
    if has_changed:
        raise InputError(
            f"files in {source} have changed since {root} was converted from them, so it holds old samples; "
            "convert into an empty folder, or delete that one first"
        )
    return state


def _from_raw(converter: Converter, source: Path, paths: list[Path], root: Path, options: Conversion) -> Preparation:
    stages = list(converter.plan(source, paths, root, options))
    if (source / GENERATED_MARK).exists():
        stages.insert(0, [Job(root / GENERATED_MARK, write_json, (versions.GENERATED.read(source / GENERATED_MARK),))])
    recipe: dict[str, Any] = {"to": "official", "source": str(source), "source_files": _fingerprint(source, paths)}
    recipe |= {name: getattr(options, name) for name in converter.options}
    sampled = paths[:: max(1, len(paths) // 100)]
    size = sum(converter.growth(path) * path.stat().st_size for path in sampled) * len(paths) / len(sampled)
    read = [*paths, *filter(None, map(converter.beside, paths))]
    return Preparation(recipe, stages, int(size), {"source_state": _state(source, read, root)})


def _to_packed(description: Description, source: Path, root: Path, options: Conversion) -> Preparation:
    data = open_data(description, dataclasses.replace(description.settings().data, dir=source))
    if not data.validation.is_self_contained:
        raise InputError(
            f"{description.name} has no packed format, since a sample is put together anew for each draw; "
            f"train with data.dir={source}, and stage it with data.stage_dir"
        )
    paths = [path for split in data.sources for path in split.files()]
    identity, companions = _fingerprint(source, paths), description.data_format().companions
    notes = {"source_state": _state(source, [*paths, *(source / name for name in companions)], root)}
    stages, size = packing.plan(description.name, data, identity, root, options.file_bytes)
    recipe = {"to": "packed", "source": str(source), "source_files": identity, "file_bytes": options.file_bytes}
    return Preparation(recipe, stages, size, notes, lambda folder: packing.stripe(folder, options.stripes))


def _plan(description: Description, source: Path, root: Path, options: Conversion) -> Preparation:
    jobs.refuse_unfinished(source)
    if is_packed(source):
        raise InputError(f"{source} is packed already; train on it with data.dir={source}")
    converter = description.converter() if description.converter else None
    paths = converter.find(source) if converter else []
    if options.to == "official" and not paths:
        lacking = f"{source} holds no raw data of {description.name} ({describe_contents(source)})"
        raise InputError(f"{lacking}; for official files, use --to packed")
    if converter and paths and options.to != "packed":
        plan = _from_raw(converter, source, paths, root, options)
    else:
        plan = _to_packed(description, source, root, options)
    return dataclasses.replace(plan, recipe={"command": "convert", "benchmark": description.name, **plan.recipe})


def convert(
    description: Description, source: Path, root: Path, options: Conversion, workers: int | None
) -> dict[str, Any] | None:
    """Run this rank's part of a conversion, and return a summary on rank 0."""
    source, root = source.resolve(), root.resolve()
    if not source.is_dir():
        hint = "; unpack the archive first" if source.name.endswith((".tar", ".tgz", ".tar.gz")) else ""
        raise InputError(f"{source} {'is not a folder' if source.exists() else 'does not exist'}{hint}")
    if root.is_relative_to(source):
        raise InputError(f"{root} lies within the source, which a conversion never alters; choose a folder beside it")
    return runner.make(root, lambda: _plan(description, source, root, options), workers)
