"""What the core knows of data on disk: splits of numbered samples, each a few named arrays."""

import os
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from mlhpc.core.files import write_json
from mlhpc.core.jobs import Job, Stages, refuse_unfinished
from mlhpc.core.settings import DataSettings, Generate
from mlhpc.errors import InputError

T = TypeVar("T")
Sample = dict[str, np.ndarray]
GENERATED_MARK = "generated.json"
GENERATED_FORMAT = 1


class Source(ABC):
    """One split. Rank 0 makes it and sends it to the others, so it holds no open file until `read`."""

    count: int

    @abstractmethod
    def read(self, index: int) -> Sample:
        """One sample as stored. A damaged one raises `InputError` with its file's name."""

    @abstractmethod
    def files(self) -> Iterable[Path]:
        """The files that `read` touches."""

    def release(self) -> None:  # noqa: B027
        """Close what `read` has left open."""


class FileSource(Source):
    """A folder with one sample per file, in name order."""

    def __init__(self, folder: Path, suffix: str) -> None:
        self.folder = folder
        # One array, not a list: forked loaders would copy half a million strings by counting references to them.
        self._names = np.array([os.fsencode(name) for name in list_files(folder, suffix)])
        self.count = len(self._names)

    def path(self, index: int) -> Path:
        return self.folder / os.fsdecode(self._names[index])

    def files(self) -> Iterator[Path]:
        return map(self.path, range(self.count))


@dataclass
class Data:
    train: Source | None  # absent when only validating
    validation: Source
    facts: dict[str, Any] = field(default_factory=dict)  # shapes and statistics that the model needs
    departures: list[str] = field(default_factory=list)  # how it differs from the official set, counts aside

    @property
    def sources(self) -> list[Source]:
        return [source for source in (self.train, self.validation) if source is not None]


@dataclass(frozen=True)
class DataFormat:
    """A benchmark's official files."""

    open: Callable[[Any, bool], Data]  # (its `data` settings, whether the training split is needed)
    generate: Callable[[Path, Any], Stages]  # (an empty root, its `data.generate` settings)


def damaged(path: Path, problem: str) -> InputError:
    return InputError(f"{path} {problem}; fetch or convert that file again")


def usual(probe: Callable[[int], T], count: int) -> T:
    """What the first, middle and last samples agree on most, so that an odd first file is the one to be blamed."""
    found, errors = [], []
    for index in sorted({0, count // 2, count - 1}):
        try:
            found.append(probe(index))
        except InputError as error:
            errors.append(error)
    if not found:
        raise errors[0]
    return max(found, key=found.count)


def sample_random(seed: int, split: str, index: int) -> np.random.RandomState:
    """The stream of one generated sample. NumPy promises that RandomState's never changes."""
    return np.random.RandomState([seed, zlib.crc32(split.encode()), index])


def list_files(folder: Path, suffix: str) -> list[str]:
    """Sorted names with the suffix. Hidden ones, such as macOS's `._*` and unfinished copies, are passed over."""
    refuse_unfinished(folder)
    try:
        names = sorted(name for name in os.listdir(folder) if name.endswith(suffix) and not name.startswith("."))
    except OSError as error:
        raise InputError(f"cannot list {folder}: {error.strerror}") from None
    if not names:
        raise InputError(f"{folder} holds no *{suffix} files; is data.dir the root of this benchmark's data?")
    return names


def split_folder(root: Path, *choices: str) -> Path:
    """The first of the folders that exists under the data root."""
    if not os.path.isdir(root):
        state = "is not a folder" if os.path.exists(root) else "does not exist"
        raise InputError(f"data.dir {root} {state}; name the data set's root, or leave data.dir out for generated data")
    refuse_unfinished(root)
    for choice in choices:
        if (root / choice).is_dir():
            return root / choice
    nearby = [found.parents[len(Path(choice).parts) - 1] for choice in choices for found in root.glob(f"*/{choice}")]
    nearby += [root.parent for choice in choices if (root.parent / choice).is_dir()]
    hint = f"did you mean data.dir={nearby[0]}?" if nearby else "it must be the root of the data set"
    raise InputError(f"data.dir {root} has no folder {choices[0]}/; {hint}")


def generation(data_format: DataFormat, root: Path, recipe: Generate) -> Stages:
    """The jobs that write a data set, marked so that no run on it passes for official."""
    mark = Job(root / GENERATED_MARK, write_json, ({"format": GENERATED_FORMAT, **vars(recipe)},))
    return [[mark], *data_format.generate(root, recipe)]


def open_data(data_format: DataFormat, settings: DataSettings, with_train: bool) -> Data:
    """List the splits and probe one sample."""
    data = data_format.open(settings, with_train)
    if settings.dir is not None and (settings.dir / GENERATED_MARK).exists():
        data.departures.insert(0, "the data is generated")
    limits = [("train_samples", data.train), ("eval_samples", data.validation)]
    for key, source in limits:
        limit = getattr(settings, key)
        if source is not None and limit is not None:
            if limit > source.count:
                raise InputError(f"data.{key} is {limit}, but that split has only {source.count} samples")
            source.count = limit
    return data
