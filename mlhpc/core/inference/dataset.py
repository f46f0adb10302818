"""One split of a benchmark's data as a plain torch `Dataset`."""

import operator
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import Dataset

from mlhpc.core.config.registry import Description
from mlhpc.core.data.datasets import format_of
from mlhpc.core.data.source import SPLITS, Sample, refuse
from mlhpc.errors import InputError, suggest
from mlhpc.utils.files import check_exists


def _tensors(sample: Sample) -> dict[str, torch.Tensor]:
    return {name: torch.from_numpy(array if array.flags.writeable else array.copy()) for name, array in sample.items()}


class SplitDataset(Dataset[Any]):
    """The samples as they are stored, checked but not normalised. A `DataLoader` may give it to its workers."""

    def __init__(self, description: Description, folder: Path, split: str) -> None:
        split = "validation" if split == "val" else split
        if split not in SPLITS:
            raise InputError(f"unknown split {split!r}; {suggest(str(split), SPLITS)}")
        check_exists(folder, "give the data set's root")
        data_format, settings = format_of(description, folder), description.settings().data
        settings.dir = folder.absolute()
        self._source = data_format.split(settings, split, refuse)
        self.facts = data_format.probe(settings, [self._source]).facts
        self._source.release()
        self._to_item = data_format.to_item or _tensors

    def __len__(self) -> int:
        return self._source.count

    def __getitem__(self, index: int) -> Any:
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"there is no sample {index} among {len(self):,}")
        return self._to_item(self._source.read(operator.index(index) % len(self)))
