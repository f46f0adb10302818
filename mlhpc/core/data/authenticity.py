"""Finds what shows that a data set of the official size is not the official one.

No checksums of the official sets are published, so this looks for the ways in which a stand-in is usually made. It
examines a sample of the files. Among N, some 4 * sqrt(N) hold about eight equal pairs if every file occurs twice.
"""

import contextlib
import itertools
import math
import os
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mlhpc.core.data.extents import Extent, for_each_file
from mlhpc.core.data.source import GENERATED_MARK, DataFormat, Source, probed_indices
from mlhpc.errors import InputError
from mlhpc.formats.reasons import GENERATED, Deviation, Reason

_MOST_EXTENTS = 4096  # of a split, whose sizes and inodes are compared
_MOST_COMPARISONS = 4  # of whole extents, for each kind of deviation


class _Seen(NamedTuple):
    split: int
    extent: Extent


def _is_generated(data_format: DataFormat, root: Path | None, sources: Sequence[Source]) -> bool:
    """Tell whether data is generated, by its marker (also behind links) or by traits that copies keep."""
    probes = [(source, index) for source in sources for index in probed_indices(source.count)]
    roots = {root}
    for source, index in probes:
        path = source.path(index)
        roots |= {path.parent.parent, Path(os.path.realpath(path.parent)).parent}
        roots.add(Path(os.path.realpath(path)).parent.parent)
    if any(folder is not None and os.path.exists(folder / GENERATED_MARK) for folder in roots):
        return True
    for source, index in probes:
        with contextlib.suppress(InputError):  # reading it for training will name the damage
            if data_format.is_generated(source, index):
                return True
    return False


def _twins(seen: Iterable[_Seen], keys: Iterable[Hashable | None]) -> list[list[_Seen]]:
    """Return the groups with equal keys, the smallest first. A key of None equals nothing."""
    groups = defaultdict(list)
    for item, key in zip(seen, keys, strict=True):
        if key is not None:
            groups[key].append(item)
    return sorted((group for group in groups.values() if len(group) > 1), key=len)


def _pairs(groups: list[list[_Seen]], across_splits: bool) -> Iterator[tuple[Extent, Extent]]:
    for group in groups:
        for first, second in itertools.pairwise(sorted(group, key=lambda item: item.split)):
            if (first.split != second.split) == across_splits:
                yield first.extent, second.extent


def _repeats(sources: Sequence[Source]) -> Iterator[Reason]:
    seen = [
        _Seen(split, extent)
        for split, source in enumerate(sources)
        for extent in source.extents(np.random.RandomState(0), _MOST_EXTENTS)
    ]
    linked = _twins(seen, (item.extent.inode for item in seen))
    alike = list(itertools.chain(*_twins(seen, ((item.extent.length, item.extent.checksum) for item in seen))))
    chosen = []
    for split, source in enumerate(sources):
        chosen += [item for item in alike if item.split == split][: 4 * math.isqrt(source.count)]
    copied = _twins(chosen, for_each_file(lambda item: item.extent.digest(), chosen))

    kinds = (
        (Deviation.REPEATED_DATA, "a split holds the same data more than once", False),
        (Deviation.VALIDATION_IN_TRAINING, "validation uses training data", True),
    )
    for code, text, across_splits in kinds:
        suspects = itertools.islice(_pairs(copied, across_splits), _MOST_COMPARISONS)
        confirmed = (pair for pair in suspects if pair[0].has_content_of(pair[1]))
        if pair := next(itertools.chain(_pairs(linked, across_splits), confirmed), None):
            first, second = ("/".join(Path(extent.path).parts[-2:]) for extent in pair)
            yield Reason(code, f"{text} (in {first} and {second})")


def deviations(data_format: DataFormat, root: Path | None, sources: Sequence[Source]) -> list[Reason]:
    generated = [GENERATED] if _is_generated(data_format, root, sources) else []
    return [*generated, *_repeats(sources)]
