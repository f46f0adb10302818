"""Starting ranks: locally, through mpiexec or through Slurm. A new launcher is a `Backend` with an entry here."""

from mlhpc.launch.backends.base import Backend
from mlhpc.launch.backends.local import LocalBackend
from mlhpc.launch.backends.mpi import MpiBackend
from mlhpc.launch.backends.slurm import SingleStepBackend, SlurmBackend
from mlhpc.launch.config.layout import Layout, Machine
from mlhpc.launch.config.request import Request

_BY_KIND: dict[str, type[Backend]] = {"local": LocalBackend, "mpi": MpiBackend, "slurm": SlurmBackend}


def choose(request: Request, machine: Machine, layout: Layout) -> Backend:
    kind = SingleStepBackend if request.site.single_step else _BY_KIND[request.site.kind]
    return kind(request, machine, layout)
