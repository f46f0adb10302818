"""What the readers of the official formats do before the clock, and at their limits."""

import io
import zipfile

import h5py
import numpy as np
import pytest

from mlhpc.benchmarks.cosmoflow import data as cosmoflow
from mlhpc.benchmarks.cosmoflow import tfrecord
from mlhpc.core.config.settings import DataSettings
from mlhpc.core.data import hdf5, npz, packed
from mlhpc.errors import InputError
from tests.support.data import opened


def test_no_official_cosmoflow_sample_is_read_to_open_the_data_or_to_plan_staging(tmp_path, monkeypatch):
    for split, compressed in (("train", True), ("validation", False)):
        (tmp_path / split).mkdir()
        counts = np.zeros((128, 128, 128, 4), np.int16)
        cosmoflow.write_file(tmp_path / split / "0.tfrecord", counts, np.ones(4), compressed)
    monkeypatch.delattr(tfrecord, "read_payload")
    data = opened("cosmoflow", tmp_path)
    assert data.facts["shape"] == [128, 128, 128, 4] and not data.deviations
    assert packed.record_bytes(data.train) == 64 + 2**24 + 64


@pytest.mark.parametrize(
    ("version", "options"),
    [((1, 10, 6), {}), ((1, 10, 7), {"locking": False}), ((1, 12, 0), {}), ((1, 14, 0), {"locking": False})],
)
def test_an_hdf5_without_the_locking_option_is_told_through_its_variable(version, options, monkeypatch):
    monkeypatch.setattr(h5py.version, "hdf5_version_tuple", version)
    monkeypatch.setattr(h5py, "File", lambda path, mode, **given: given)
    monkeypatch.setattr(hdf5.os, "environ", {})
    assert hdf5.open_file("a.h5") == options
    assert hdf5.os.environ == ({} if options else {"HDF5_USE_FILE_LOCKING": "FALSE"})


def test_an_npz_beyond_the_limit_is_refused_before_it_is_unpacked(tmp_path):
    (tmp_path / "train").mkdir()
    stream = io.BytesIO()
    np.save(stream, np.zeros(1))
    with zipfile.ZipFile(tmp_path / "train" / "0.npz", "w") as archive:
        archive.writestr("x.npy", stream.getvalue())
        archive.infolist()[0].file_size = 10**10
    source = npz.data_format("mine", ".npz", None, None).split(DataSettings(dir=tmp_path), "train", None)
    with pytest.raises(InputError, match=r"0\.npz .* 10,000,000,000 bytes, above the limit"):
        source.read(0)
