"""What the core knows of data on disk: splits of numbered samples, each a few named arrays."""

import contextlib
import itertools
import math
import os
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import numpy as np

from mlhpc.core.data.draws import Draw
from mlhpc.core.data.extents import Extent, for_each_file
from mlhpc.core.data.jobs import Stages, refuse_unfinished
from mlhpc.errors import InputError
from mlhpc.formats.reasons import Deviation, Reason
from mlhpc.utils.text import counted, printable

T = TypeVar("T")
Sample = dict[str, np.ndarray]
SampleSpec = dict[str, tuple[str, tuple[int, ...]]]  # the NumPy type and the shape of each array
Complain = Callable[[InputError], None]  # about one file; if it returns, the work goes on without that file
SPLITS = ("train", "validation")
GENERATED_MARK = "generated.json"


class Source(ABC):
    """One split. Rank 0 makes it and sends it to the others, so it holds no open file until `read`."""

    count: int
    spec: SampleSpec | None = None  # known if all samples have the same shapes
    selection = ""  # tells apart the splits that settings can choose from the same files
    is_self_contained = True  # whether a stored sample is all that training needs of it

    @abstractmethod
    def read(self, index: int) -> Sample:
        """Return one sample, checked but not transformed. Raise `InputError`, naming the file, if it is damaged."""

    def read_into(self, index: int, out: Sample) -> None:
        """Read a sample into contiguous arrays that have the form of `spec`."""
        for name, array in self.read(index).items():
            out[name][...] = array

    def stored(self, index: int) -> Sample:
        """Return the part of a sample that no draw changes, which is what staging copies."""
        return self.read(index)

    def finish(self, stored: Sample, draw: Draw) -> Sample:
        """Turn what `stored` gave into the sample of one draw. A source that overrides this has no `spec`."""
        return stored

    def weights(self) -> np.ndarray | None:
        """Return how often each sample is to be drawn relative to the others, or None if all are equal."""
        return None

    @abstractmethod
    def path(self, index: int) -> Path:
        """Return the file that holds a sample."""

    @abstractmethod
    def files(self) -> Iterable[str]:
        """Return the files that `read` may touch, as strings, since half a million `Path`s take seconds to make."""

    def file_numbers(self, indices: np.ndarray) -> np.ndarray:
        """Return, for each sample, the place of its file among `files`. If it needs several, return them all."""
        return indices

    def sizes(self, indices: range) -> Sequence[int]:
        """Return the samples' stored bytes, where these differ and tell the cost of training on a sample."""
        return [1] * len(indices)

    def extents(self, random: np.random.RandomState, most: int) -> list[Extent]:
        """Return a random choice of the files, or of the records where these have checksums, for finding repeats."""
        paths = list(self.files())
        chosen = [paths[number] for number in random.permutation(len(paths))[:most]]
        return list(filter(None, for_each_file(Extent.of_file, chosen)))

    def glance(self, index: int) -> None:  # noqa: B027
        """Raise for what is wrong with a sample's file, as far as that shows without reading the sample."""

    def reread_tables(self) -> None:  # noqa: B027
        """Read again any tables of the data set that listing the split needed. The rules put that on the clock."""

    def release(self) -> None:  # noqa: B027
        """Close what `read` has left open in this process."""


class FileSource(Source):
    """A folder with one sample per file, in name order."""

    def __init__(self, folder: Path, suffix: str) -> None:
        self.folder = folder
        # One array, not a list: forked loaders would copy half a million strings by counting references to them.
        self._names = np.array(os.fsencode("/".join(list_files(folder, suffix))).split(b"/"))
        self.count = len(self._names)

    def path(self, index: int) -> Path:
        return self.folder / os.fsdecode(self._names[index])

    def files(self) -> Iterator[str]:
        prefix = f"{self.folder}/"
        for start in range(0, self.count, 4096):
            names = b"/".join(self._names[: self.count][start : start + 4096].tolist())
            yield from (prefix + name for name in os.fsdecode(names).split("/"))


class SourceInParts(Source):
    """Files of many samples each, numbered through."""

    def __init__(self, paths: Sequence[Path], counts: Sequence[int]) -> None:
        self._paths, self._starts = list(paths), np.cumsum([0, *counts])
        self.count = int(self._starts[-1])

    def locate(self, index: int) -> tuple[Path, int]:
        """Return a sample's file, and its index in that file."""
        which = int(self._starts.searchsorted(index, "right")) - 1
        return self._paths[which], int(index - self._starts[which])

    def path(self, index: int) -> Path:
        return self.locate(index)[0]

    def file_numbers(self, indices: np.ndarray) -> np.ndarray:
        return self._starts.searchsorted(indices, "right") - 1

    def spans(self, indices: range) -> Iterator[tuple[Path, range]]:
        """Yield each file that holds some of these consecutive samples, with their numbers in it."""
        for path, (start, stop) in zip(self._paths, itertools.pairwise(self._starts.tolist()), strict=True):
            if numbers := range(max(indices.start, start) - start, min(indices.stop, stop) - start):
                yield path, numbers

    def files(self) -> Iterator[str]:
        return (str(path) for path, start in zip(self._paths, self._starts, strict=False) if start < self.count)


@dataclass
class Traits:
    facts: dict[str, Any] = field(default_factory=dict)  # shapes and statistics that the model needs, as plain JSON
    deviations: list[Reason] = field(default_factory=list)  # how the data differs from the official set, counts aside


@dataclass
class Data:
    train: Source | None  # absent when only validating
    validation: Source
    facts: dict[str, Any]
    deviations: list[Reason]

    @property
    def sources(self) -> list[Source]:
        return [source for source in (self.train, self.validation) if source is not None]


@dataclass(frozen=True)
class DataFormat:
    """A kind of files. `Any` stands for the benchmark's `data` settings, and in `generate` for `data.generate`."""

    split: Callable[[Any, str, Complain], Source]  # lists one of SPLITS, and reads no sample
    probe: Callable[[Any, Sequence[Source]], Traits]  # may read a few, and makes the splits agree on a shape
    generate: Callable[[Path, Any], Stages]  # into an empty root
    companions: tuple[str, ...] = ()  # files that must lie in the root
    spec: Callable[[dict[str, Any]], SampleSpec] | None = None  # from the facts, if all samples have the same shapes
    is_generated: Callable[[Source, int], bool] = lambda source, index: False  # whether `generate` made a sample
    to_item: Callable[[Sample], Any] | None = None  # a sample as `mlhpc.dataset` gives it; by default its tensors
    read_file: Callable[[Path], Sample] | None = None  # a lone sample to predict for, if each has a file
    suffixes: tuple[str, ...] = ()  # of those files


def spec_of(sample: Sample) -> SampleSpec:
    return {name: (array.dtype.name, array.shape) for name, array in sample.items()}


def array_bytes(spec: SampleSpec) -> list[int]:
    return [np.dtype(kind).itemsize * math.prod(shape) for kind, shape in spec.values()]


def refuse(error: InputError) -> NoReturn:
    raise error


def damaged(path: Path, problem: str) -> InputError:
    error = InputError(f"{path} {problem}; fetch or convert that file again")
    error.path = path
    return error


def probed_indices(count: int) -> list[int]:
    """Return the only samples that are looked at before the clock: the first, the middle and the last."""
    return sorted({0, count // 2, count - 1})


def usual(probe: Callable[[int], T], count: int) -> T:
    """Return the most common value among the probed samples, so that an odd first file gets the blame."""
    found, errors = [], []
    for index in probed_indices(count):
        try:
            found.append(probe(index))
        except InputError as error:
            errors.append(error)
    if not found:
        raise errors[0]
    return max(found, key=found.count)


def shaped(shape: tuple[int, ...], official: tuple[int, ...], **facts: Any) -> Traits:
    """Return the traits of data whose samples all have one shape."""
    deviation = Reason(Deviation.SAMPLE_SHAPE, f"samples have the shape {shape}, not {official}", shape)
    return Traits({"shape": list(shape), **facts}, [] if shape == official else [deviation])


def sample_random(seed: int, split: str, index: int) -> np.random.RandomState:
    """Return the generator for one synthetic sample. NumPy promises that RandomState's stream never changes."""
    return np.random.RandomState([seed, zlib.crc32(split.encode()), index])


def describe_contents(folder: Path) -> str:
    """Return what a folder does hold, for a message about what it lacks."""
    kinds: dict[str, list[str]] = {}
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if not entry.name.startswith("."):
                kind = "folder" if entry.is_dir() else f"*{os.path.splitext(entry.name)[1]} file"
                kinds.setdefault(kind.removeprefix("* "), []).append(entry.name)
    commonest = sorted(kinds.items(), key=lambda item: (-len(item[1]), item[0]))[:4]
    listed = [f"{counted(len(names), kind)} such as {printable(min(names))}" for kind, names in commonest]
    return f"it holds {', '.join(listed)}" if listed else "it is empty"


def list_files(folder: Path, suffix: str) -> list[str]:
    """Return the sorted names with the suffix. Hidden files, such as macOS's `._*`, are skipped."""
    refuse_unfinished(folder)
    try:
        names = sorted(name for name in os.listdir(folder) if name.endswith(suffix) and not name.startswith("."))
    except OSError as error:
        raise InputError(f"cannot list {folder}: {error.strerror}") from None
    if not names:
        raise InputError(f"{folder} holds no *{suffix} files; {describe_contents(folder)}")
    return names


def split_folder(root: Path, *choices: str) -> Path:
    """Return the first of the folders that exists under the data root."""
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
    raise InputError(f"data.dir {root} has no folder {choices[0]}/ ({describe_contents(root)}); {hint}")
