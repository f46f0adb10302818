import contextlib
import os

import numpy as np
import pytest

from mlhpc.core.data import packed
from mlhpc.errors import InputError
from tests.support.data import flip


def written(path, words):
    random = np.random.RandomState(0)
    samples = [{"x": random.rand(words, 3).astype(np.float32), "y": np.array(number)} for number in range(3)]
    packed.write(path, samples, "label")
    return samples


@pytest.mark.parametrize("cached", [True, False])
@pytest.mark.parametrize("words", [5, 100_001])
def test_a_record_read_in_place_is_whole_and_still_checked(words, cached, tmp_path):
    path = tmp_path / "a.pack"
    samples = written(path, words)
    out = {name: np.empty_like(array) for name, array in samples[0].items()}
    flip(path, 12 * words)  # in the first record's last chunk
    with contextlib.closing(packed.PackedFile(path, "label")) as file:
        if not cached:
            with path.open("rb") as stream:
                os.fsync(stream.fileno())
                os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        file.read_into(1, out)
        np.testing.assert_equal(out, samples[1])
        with pytest.raises(InputError, match=r"a.pack has a record \(0\) that fails its checksum"):
            file.read_into(0, out)
        with pytest.raises(InputError, match="with x of the odd shape"):
            file.read_into(2, {**out, "x": np.empty((3, words), np.float32)})


def test_a_long_record_goes_into_place_without_a_copy(tmp_path, monkeypatch):
    samples = written(tmp_path / "a.pack", 100_001)
    out = {name: np.empty_like(array) for name, array in samples[0].items()}
    monkeypatch.delattr(packed.PackedFile, "read")
    with contextlib.closing(packed.PackedFile(tmp_path / "a.pack", None)) as file:
        file.read_into(2, out)
    np.testing.assert_equal(out, samples[2])


@pytest.mark.parametrize(("words", "advice"), [(5, []), (30_000, [os.POSIX_FADV_RANDOM])])
def test_the_kernel_is_told_not_to_read_ahead_of_long_records(words, advice, tmp_path, monkeypatch):
    written(tmp_path / "a.pack", words)
    given = []
    monkeypatch.setattr(os, "posix_fadvise", lambda descriptor, offset, length, kind: given.append(kind))
    packed.PackedFile(tmp_path / "a.pack", None).close()
    assert given == advice
