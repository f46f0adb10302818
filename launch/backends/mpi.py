"""Starting each run with an mpiexec of its own."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from mlhpc.errors import InputError
from mlhpc.launch.backends.base import Backend
from mlhpc.launch.config.layout import Layout, Machine
from mlhpc.launch.config.request import Request

_FORWARDED = ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH", "OMP_NUM_THREADS")


class MpiBackend(Backend):
    def __init__(self, request: Request, machine: Machine, layout: Layout) -> None:
        super().__init__(request, machine, layout)
        path = os.pathsep.join([self.environment().get("PATH", ""), str(Path(sys.executable).parent)])
        program = shutil.which(request.site.mpiexec, path=path)
        if program is None:
            raise InputError(f"site=mpi needs {request.site.mpiexec}; load an MPI, or name it with site.mpiexec")
        try:
            said = subprocess.run([program, "--version"], capture_output=True, stdin=subprocess.DEVNULL, timeout=60)
        except (OSError, subprocess.SubprocessError) as error:
            raise InputError(f"{program} does not work: {error}") from None
        self._program, self._version = program, (said.stdout + said.stderr).decode(errors="replace")

    def launcher(self, hosts: Sequence[str], tasks_per_node: int, name: str) -> list[str]:
        words = [self._program, "-n", str(len(hosts) * tasks_per_node)]
        if re.search(r"Open ?(MPI|RTE)|open-mpi", self._version):
            # Open MPI would bind every instance on a node to the same cores, and passes on no variable unasked.
            words += ["--host", ",".join(f"{host}:{tasks_per_node}" for host in hosts)]
            words += ["--bind-to", "none", "--map-by", "slot"]
            words += [word for variable in _FORWARDED if variable in os.environ for word in ("-x", variable)]
        else:
            words += ["-hosts", ",".join(hosts), "-ppn", str(tasks_per_node)]
        return [*words, *self.request.site.mpiexec_args]
