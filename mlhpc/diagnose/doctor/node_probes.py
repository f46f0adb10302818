"""What a rank can find out without torch. Each probe takes and returns plain JSON."""

import os
import platform
import secrets
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

from mlhpc.cluster import cpus, mounts, node
from mlhpc.launch.backends.mpi import find_mpiexec
from mlhpc.utils import variables
from mlhpc.utils.programs import lines_of

Answer = dict[str, Any]
_FIRST_COUNT = 2**16  # float32 numbers in an all-reduce
_LONG_ENOUGH = 0.1  # seconds of one


def facts() -> Answer:
    versions = node.versions(*node.LIBRARIES) | {"kernel": platform.release()}
    if driver := node.gpu_driver_version():
        versions["GPU driver"] = driver
    return {
        "versions": versions,
        "cores": cpus.allowed_cores(),
        "node_cores": node.core_count(),
        "quota": cpus.quota(),
        "memory": psutil.virtual_memory().total,
        "gpu_driver": node.has_gpu_driver(),
        "machine": node.machine_id(),
    }


def writing(folder: str | None) -> Answer:
    """Write a file and read it back, in as much of the folder as exists. None is the temporary folder."""
    wanted = Path(folder or tempfile.gettempdir())
    path = next(path for path in (wanted, *wanted.parents) if os.path.lexists(path))
    content = secrets.token_bytes(2**16)
    with tempfile.NamedTemporaryFile(prefix=".doctor-", dir=path) as stream:
        stream.write(content)
        stream.flush()
        os.fsync(stream.fileno())
        if Path(stream.name).read_bytes() != content:
            return {"error": "a file read back differs from what was written"}
    return {"path": str(wanted), "free": shutil.disk_usage(path).free, "kind": mounts.file_system(path)}


def staging(folder: str | None) -> Answer:
    return writing(folder and variables.expand_path(folder, "data.stage_dir"))


def reading(folder: str) -> Answer:
    with os.scandir(folder) as entries:
        empty = next(entries, None) is None
    return {"error": "the folder is empty"} if empty else {}


def timed_sums(summed: Callable[[int], tuple[float, bool]], agree: Callable[[bool], bool], most: int) -> Answer:
    """Time the best of a few all-reduces. They grow to `most` numbers, unless the link is too slow for that.

    `summed(count)` gives the seconds of one and whether its result was right; `agree`, whether any rank says yes.
    """
    count, right = min(_FIRST_COUNT, most), True
    while True:
        tries = [summed(count) for _ in range(4)]
        seconds, right = min(seconds for seconds, _ in tries), right and all(good for _, good in tries)
        if agree(seconds > _LONG_ENOUGH) or count >= most:
            answer = {"bytes": 4 * count, "bytes_per_second": 4 * count / max(seconds, 1e-9)}
            return answer if right else {"error": "the sum came out wrong"}
        count = min(4 * count, most)


def _mpi(start: bool) -> Any:
    import mpi4py

    mpi4py.rc.initialize = start
    from mpi4py import MPI

    return MPI


def _library(mpi: Any) -> str:
    return " ".join(
        mpi.Get_library_version().strip("\0\n ").splitlines()[0].partition(",")[0].replace("Version:", "").split()
    )


def mpi_library() -> Answer:
    """Name the library that mpi4py loads, and the mpiexec that a launch would find."""
    program = find_mpiexec("mpiexec", os.environ.get("PATH", ""))
    said = " ".join(lines_of(program, "--version")) if program else ""
    return {"library": _library(_mpi(start=False)), "mpiexec": program, "said": said}


def mpi_world(most: int) -> Answer:
    """Describe the world as MPI sees it, and time an all-reduce of up to `most` numbers."""
    import numpy as np

    mpi = _mpi(start=True)
    world = mpi.COMM_WORLD
    answer = {"library": _library(mpi), "rank": world.rank, "size": world.size}

    def summed(count: int) -> tuple[float, bool]:
        array = np.ones(count, np.float32)
        world.Barrier()
        began = time.perf_counter()
        world.Allreduce(mpi.IN_PLACE, array)
        return time.perf_counter() - began, bool((array == world.size).all())

    if most and world.size > 1:
        answer["sums"] = timed_sums(summed, lambda flag: world.allreduce(flag, mpi.LOR), most)
    mpi.Finalize()  # or the launcher would take this process's end for a crash, and end all ranks
    return answer


PROBES = {probe.__name__: probe for probe in (facts, writing, staging, reading, mpi_library, mpi_world)}
