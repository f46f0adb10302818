"""Telling whether two data sets hold the same samples, wherever they lie and whatever their format."""

import hashlib
from typing import Any

import numpy as np

from mlhpc.core.data.source import SPLITS, Data, Sample, Source
from mlhpc.errors import InputError

Fingerprint = dict[str, dict[str, Any]]  # by split: its `count`, and the `digests` of some samples by their index
_MAX_SAMPLES, _MIN_SAMPLES, _MAX_BYTES = 64, 3, 2**26  # read from each split


def _digest(sample: Sample) -> str:
    digest = hashlib.blake2b(digest_size=8)
    for name in sorted(sample):
        digest.update(np.ascontiguousarray(sample[name], np.float32).data)
    return digest.hexdigest()


def _digests(source: Source) -> dict[int, str]:
    """Digest the first and the last sample, and then ever closer ones between them, until enough has been read."""
    digests: dict[int, str] = {}
    fractions = (step / 2**level for level in range(7) for step in range(2**level + 1))
    bytes_read = 0
    for index in dict.fromkeys(round(fraction * (source.count - 1)) for fraction in fractions):
        if len(digests) >= (_MIN_SAMPLES if bytes_read >= _MAX_BYTES else _MAX_SAMPLES):
            break
        try:
            sample = source.stored(index)
        except InputError:  # a damaged sample must not cost a checkpoint, and may be mended before the resume
            continue
        digests[index] = _digest(sample)
        bytes_read += sum(array.nbytes for array in sample.values())
    source.release()
    return digests


def take(data: Data) -> Fingerprint:
    splits = zip(SPLITS, data.sources, strict=True)
    return {name: {"count": source.count, "digests": _digests(source)} for name, source in splits}


def difference(before: Fingerprint, now: Fingerprint) -> str | None:
    """Describe how a data set differs from an earlier one, or return None if it does not seem to."""
    for name in SPLITS:
        if before[name]["count"] != now[name]["count"]:
            return f"its {name} split had {before[name]['count']:,} samples, and this one has {now[name]['count']:,}"
        for index, digest in before[name]["digests"].items():
            if now[name]["digests"].get(index, digest) != digest:
                return f"sample {index} of the {name} split differs"
    return None
