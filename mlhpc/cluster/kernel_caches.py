"""Keeps compiled GPU kernels on the node. By default they lie in a shared home, where many writers corrupt them."""

import contextlib
import os
import stat
import tempfile
from pathlib import Path

_VARIABLES = (
    *("CUDA_CACHE_PATH", "PYTORCH_KERNEL_CACHE_PATH", "TRITON_CACHE_DIR"),
    *("MIOPEN_USER_DB_PATH", "MIOPEN_CUSTOM_CACHE_DIR"),
    *("SYCL_CACHE_DIR", "NEO_CACHE_DIR"),
)


def cache_variables() -> dict[str, str]:
    """Make a folder for each cache, and return the variables that name them; none if another user owns the place."""
    root = Path(tempfile.gettempdir(), f"mlhpc-kernels-{os.getuid()}")
    with contextlib.suppress(OSError):
        root.mkdir(0o700, exist_ok=True)
        state = root.lstat()
        if stat.S_ISDIR(state.st_mode) and state.st_uid == os.getuid():
            folders = {name: root / name.lower() for name in _VARIABLES}
            for folder in folders.values():
                folder.mkdir(exist_ok=True)
            return {name: str(folder) for name, folder in folders.items()}
    return {}
