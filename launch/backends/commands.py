"""The command lines of srun, mpiexec and the container runtimes."""

import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from mlhpc.core.config import schema
from mlhpc.errors import InputError
from mlhpc.launch.config.layout import Layout
from mlhpc.launch.config.request import Request
from mlhpc.launch.config.settings import Site

STEP_OUTPUT = "step.out"
# What would make a rank take itself for one of the launcher that started the supervisor.
_OUTER_RANKS = re.compile(
    r"RANK|WORLD_SIZE|MLHPC_(RANKS?|RUN|TICKET)|OMPI_COMM_WORLD_\w+|MPI_LOCALRANKID|PMI_(RANK|SIZE|FD|PORT)"
)
# srun reads these as options, but they describe the whole job.
_JOB_SHAPE = re.compile(
    r"SLURM_(NTASKS\w*|NPROCS|CPUS_PER_\w+|GPUS(_PER_\w+)?|GRES|TRES_PER_\w+|MEM_PER_\w+|DISTRIBUTION|OVERLAP|WHOLE"
    r"|HOSTFILE|CPU_BIND_(LIST|TYPE|VERBOSE))|SRUN_CPUS_PER_TASK"
)
_FORWARDED = ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH", "OMP_NUM_THREADS")


def environment(site: Site) -> dict[str, str]:
    kept = {name: value for name, value in os.environ.items() if not _OUTER_RANKS.fullmatch(name)}
    if site.kind == "slurm":
        kept = {name: value for name, value in kept.items() if not _JOB_SHAPE.fullmatch(name)}
        if "SLURM_STEP_ID" in kept:  # the mask of the step that the supervisor is in
            kept.pop("SLURM_CPU_BIND", None)
    return {**kept, **site.env}


def mounts(request: Request) -> list[str]:
    """SOURCE:TARGET. Every folder that the settings name has the same path inside, unless the site mounts it."""
    given = [mount if ":" in mount else f"{mount}:{mount}" for mount in request.site.container.mounts]
    if request.site.container.runtime == "shifter":  # it mounts the site's file systems itself
        return given
    settings, targets = request.settings, [mount.split(":")[1] for mount in given]
    values = schema.flat(settings)
    keys = [key for key, kind, _ in schema.walk(type(settings)) if kind is Path]
    for key, path in ((name, path) for name in keys for path in request.axes.get(name, [values.get(name)])):
        if path and not any(Path(path).is_relative_to(target) for target in targets):
            if re.search("[:,]", path):
                raise InputError(f"a container cannot mount {path}, since it has a colon or a comma; change {key}")
            given.append(f"{path}:{path}")
    return given


def python(site: Site) -> str:
    return site.python or ("python3" if site.container.runtime else sys.executable)


def _container(request: Request) -> list[str]:
    container, words = request.site.container, []
    if container.runtime in ("apptainer", "singularity"):
        binds = [f"--bind={mount}" for mount in mounts(request)]
        words = [container.runtime, "exec", *binds, *container.args, str(container.image)]
    elif container.runtime == "shifter":
        volumes = [f"--volume={mount}" for mount in mounts(request)]
        words = ["shifter", f"--image={container.image}", *volumes, *container.args]
    return words


def keeper(request: Request) -> list[str]:
    return [*_container(request), python(request.site), "-m", "mlhpc.launch.supervisor.agent"]


def train(request: Request) -> list[str]:
    return [*request.site.wrapper, python(request.site), "-m", "mlhpc", "train", request.description.name]


def doctor(request: Request, words: Sequence[str]) -> list[str]:
    """In the surroundings that a rank has. No keeper is there to hand it the site's variables."""
    site = request.site
    variables = ["env", *(f"{name}={value}" for name, value in site.env.items())] if site.env else []
    program = [python(site), "-m", "mlhpc", "doctor", "--quick", "--json"]
    return [*_container(request), *variables, *site.wrapper, *program, *words]


def srun(
    request: Request, layout: Layout, hosts: Sequence[str], tasks_per_node: int, name: str, overlap: bool = False
) -> list[str]:
    """A step takes exactly its CPUs and GPUs, and no memory for itself; otherwise steps on a node run in turn.

    With `overlap` it sees all that the launch uses of its nodes, for the keepers to divide.
    """
    site = request.site
    options = {
        "job-name": name,
        "nodes": len(hosts),
        "nodelist": ",".join(hosts),
        "ntasks": len(hosts) * tasks_per_node,
        "ntasks-per-node": tasks_per_node,
        "distribution": "block",
        "cpus-per-task": layout.cpus_per_rank,
        "gres": f"gpu:{tasks_per_node}" if layout.on_gpus else "none",
        "mem": 0,
        "wait": 0,
        "export": "ALL",
        "mpi": site.mpi,
        "cpu-bind": site.cpu_bind,
        "gpu-bind": site.gpu_bind,
    }
    if overlap:
        options |= {"cpus-per-task": None, "cpu-bind": "none", "gpu-bind": None}
        options |= {"gres": f"gpu:{layout.lanes * layout.depth}"} if layout.on_gpus else {}
    words = ["srun", "--overlap" if overlap else "--exact"]
    words += [f"--{name}={value}" for name, value in options.items() if value is not None]
    if site.container.runtime == "pyxis":
        words += [f"--container-image={site.container.image}", f"--container-mounts={','.join(mounts(request))}"]
        words += site.container.args
    return [*words, *site.srun_args]


def mpiexec(version: str, site: Site, layout: Layout, hosts: Sequence[str]) -> list[str]:
    """The arguments for the mpiexec that describes itself as `version`."""
    if re.search(r"Open ?(MPI|RTE)|open-mpi", version):
        # It would bind every instance on a node to the same cores, and passes on no variable unasked.
        words = ["--host", ",".join(f"{host}:{layout.depth}" for host in hosts), "--bind-to", "none"]
        words += ["--map-by", "slot", *(word for name in _FORWARDED if name in os.environ for word in ("-x", name))]
    else:
        words = ["-hosts", ",".join(hosts), "-ppn", str(layout.depth)]
    return ["-n", str(layout.ranks), *words, *site.mpiexec_args]
