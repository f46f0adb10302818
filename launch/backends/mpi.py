"""Starting each run with an mpiexec of its own: that of MPICH, Open MPI or Cray's PALS."""

import contextlib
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
from mlhpc.utils import variables

# Ranks that disagree on these libraries' settings can hang.
_FORWARDED = re.compile(r"(LD_LIBRARY_|PYTHON)?PATH|(OMP|[NR]?CCL|GLOO|FI|UCX|(PY)?TORCH|MIOPEN|HSA|HDF5)_\w+")
_VERSIONS = {
    "openmpi": r"Open ?(MPI|RTE)|open-mpi",
    "pals": r"(?i)\bpals\b|mpiexec version \S+ revision",
    "mpich": r"HYDRA|Intel\(R\) MPI",
}


def _kind_of(program: str) -> str | None:
    try:
        done = subprocess.run([program, "--version"], capture_output=True, stdin=subprocess.DEVNULL, timeout=60)
    except (OSError, subprocess.SubprocessError) as error:
        raise InputError(f"{program} does not work: {error}") from None
    said = (done.stdout + done.stderr).decode(errors="replace")
    return next((kind for kind, pattern in _VERSIONS.items() if re.search(pattern, said)), None)


def find_mpiexec(name: str, path: str, kind: str | None = None) -> str | None:
    """Find the program, beside the interpreter first: an environment that has its own MPI also loads its library.

    One of the given `kind` goes before the others. With none given, PALS does, since it is its machine's own launcher.
    """
    folders = [str(Path(sys.executable).parent), *path.split(os.pathsep)]
    found = filter(None, (shutil.which(name, path=folder) for folder in folders))
    # Open MPI takes the parent folder as its prefix, which fails if /bin is a link and the parent is /.
    programs = list(dict.fromkeys(str(Path(program).parent.resolve() / Path(program).name) for program in found))
    for program in programs if len(programs) > 1 else ():
        with contextlib.suppress(InputError):
            if _kind_of(program) in ((kind, None) if kind else ("pals",)):
                return program
    return programs[0] if programs else None


class MpiBackend(Backend):
    def __init__(self, request: Request, machine: Machine, layout: Layout) -> None:
        super().__init__(request, machine, layout)
        site = request.site
        path = variables.expand_all(site.env, os.environ).get("PATH", "")
        program = find_mpiexec(site.mpiexec, path, site.mpiexec_kind)
        if program is None:
            raise InputError(f"site=mpi needs {site.mpiexec}; load an MPI, or name it with site.mpiexec")
        self._program, self._kind = program, site.mpiexec_kind or _kind_of(program) or "mpich"

    def launcher(self, hosts: Sequence[str], tasks_per_node: int, name: str) -> list[str]:
        """Return an mpiexec that binds nothing. Open MPI and PALS would give each run on a node the same cores."""
        size = len(hosts) * tasks_per_node
        words = [self._program, "-n", str(size)]
        if self._kind == "openmpi":
            words += ["--host", ",".join(f"{host}:{tasks_per_node}" for host in hosts)]
            words += ["--bind-to", "none", "--map-by", "slot"]
            # It passes on only the variables that it is given.
            forwarded = dict.fromkeys([*filter(_FORWARDED.fullmatch, os.environ), *self.site_variables()])
            words += [word for variable in forwarded for word in ("-x", variable)]
        elif self._kind == "pals":
            words += ["--hosts", ",".join(hosts), "--ppn", str(tasks_per_node), "--cpu-bind", "none"]
            words = ["env", f"PMI_SIZE={size}", *words]  # under PMIx, PALS tells a rank its number but not the size
        else:
            words += ["-hosts", ",".join(hosts), "-ppn", str(tasks_per_node)]
        return [*words, *self.request.site.mpiexec_args]
