"""Opening a data set, in the official format or the packed one."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mlhpc.core.config.registry import Description
from mlhpc.core.config.settings import DataSettings
from mlhpc.core.data import authenticity, packed
from mlhpc.core.data.jobs import refuse_unfinished
from mlhpc.core.data.source import Complain, Data, DataFormat, Source, Traits, damaged, refuse
from mlhpc.errors import InputError
from mlhpc.formats import reasons, versions
from mlhpc.formats.reasons import Deviation, Reason
from mlhpc.utils.files import read_json

MANIFEST = "packed.json"


def is_packed(root: Path | None) -> bool:
    return root is not None and os.path.exists(root / MANIFEST)


def _packed_format(description: Description, root: Path) -> DataFormat:
    refuse_unfinished(root)
    path = root / MANIFEST
    stored = read_json(path)
    manifest = versions.PACKED_MANIFEST.upgraded(stored, path)
    if manifest.get("benchmark") not in (description.name, description.base or description.name):
        raise InputError(f"{root} holds data of {manifest.get('benchmark')}, not of {description.name}")
    if stored.pop("checksum", None) != packed.digest(stored):
        raise damaged(path, "fails its checksum")

    def split(settings: Any, name: str, complain: Complain) -> Source:
        return packed.Packed(root, manifest["splits"][name])

    def probe(settings: Any, sources: Sequence[Source]) -> Traits:
        return Traits(manifest["facts"], reasons.read_all(manifest["deviations"]))

    return dataclasses.replace(description.data_format(), split=split, probe=probe, companions=())


def format_of(description: Description, root: Path | None) -> DataFormat:
    return _packed_format(description, root) if root and is_packed(root) else description.data_format()


def deviations_of(
    data_format: DataFormat,
    traits: Traits,
    root: Path | None,
    sources: Sequence[Source],
) -> list[Reason]:
    """Return how the data differs from the official set, its counts aside, with one reason of each kind."""
    found = [*authenticity.deviations(data_format, root, sources), *traits.deviations]
    return list({reason.code: reason for reason in found}.values())


def open_data(description: Description, settings: DataSettings, with_train: bool = True) -> Data:
    """List the splits, probe a few samples, and find how the data differs from the official set."""
    data_format = format_of(description, settings.dir)
    train = data_format.split(settings, "train", refuse) if with_train else None
    data = Data(train, data_format.split(settings, "validation", refuse), {}, [])
    traits = data_format.probe(settings, data.sources)
    data.facts, data.deviations = traits.facts, deviations_of(data_format, traits, settings.dir, data.sources)
    for key, source in (("train_samples", data.train), ("eval_samples", data.validation)):
        if source is not None:
            source.release()  # mapped pages could not be flushed from the cache
            limit = getattr(settings, key) or source.count
            if limit > source.count:
                raise InputError(f"data.{key} is {limit}, but that split has only {source.count} samples")
            if source.count > limit == getattr(description.rules, key):  # any other count is a deviation by itself
                text = f"a split of {source.count:,} samples was cut to the official size"
                data.deviations.append(Reason(Deviation.DATA_SUBSET, text, source.count))
            source.count = limit
            source.spec = data_format.spec(traits.facts) if data_format.spec else None
    return data
