"""Opens HDF5 files for reading without a lock, which many parallel file systems refuse."""

import os
from pathlib import Path
from typing import Any

import h5py


def open_file(path: Path) -> Any:
    version = h5py.version.hdf5_version_tuple
    if version >= (1, 12, 1) or (1, 10, 7) <= version < (1, 11):
        return h5py.File(path, "r", locking=False)
    os.environ.setdefault("HDF5_USE_FILE_LOCKING", "FALSE")  # older libraries have no option, and read this instead
    return h5py.File(path, "r")
