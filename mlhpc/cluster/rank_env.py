"""Which rank this process is, from the variables that its launcher set."""

import hashlib
import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass

from mlhpc.errors import InputError


@dataclass(frozen=True)
class _Launcher:
    name: str
    marks: tuple[str, ...]
    rank: str
    size: str
    identity: tuple[str, ...]  # variables that tell one launch from another


# The first match wins: under the others, Slurm's variables describe their per-node daemons.
# A batch shell has SLURM_PROCID but no step, and is one process.
_LAUNCHERS = (
    _Launcher("mlhpc", ("MLHPC_RANK",), "MLHPC_RANK", "MLHPC_RANKS", ("MLHPC_RUN",)),
    _Launcher("torchrun", ("RANK", "WORLD_SIZE"), "RANK", "WORLD_SIZE", ("TORCHELASTIC_RESTART_COUNT",)),
    _Launcher(
        "Open MPI",
        ("OMPI_COMM_WORLD_RANK",),
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "OMPI_MCA_orte_precondition_transports"),
    ),
    _Launcher("MPICH", ("MPI_LOCALRANKID",), "PMI_RANK", "PMI_SIZE", ()),
    _Launcher(
        "srun",
        ("SLURM_STEP_ID",),
        "SLURM_PROCID",
        "SLURM_STEP_NUM_TASKS",
        ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"),
    ),
)
CORES_VARIABLE = "MLHPC_CORES"  # a rank's share of a node that other instances of a launch use too
_SPECIAL_STEPS = 0xFFFFFFF0  # from here up: Slurm's interactive, batch and extern steps, each one process


@dataclass(frozen=True)
class Placement:
    launcher: str = "none"
    rank: int = 0
    size: int = 1
    launch_id: str = ""  # equal on the ranks of one launch, and on no others
    address: tuple[str, int] | None = None  # where the launcher wants the ranks to meet
    launcher_hosts_store: bool = False


def _count(environment: Mapping[str, str], name: str, launcher: str) -> int:
    if not re.fullmatch(r"\d+", environment.get(name, "")):
        raise InputError(f"this looks like a start by {launcher}, but {name} is {environment.get(name)!r}, not a count")
    return int(environment[name])


def _mpiexec_address() -> str:
    """MPICH names a launch in no variable, but tells each node's proxy the address of the mpiexec."""
    import psutil  # late: a launch's keepers, one per rank, seldom need it

    for ancestor in psutil.Process().parents():
        try:
            words = ancestor.cmdline()
        except psutil.Error:
            continue
        if "--control-port" in words[:-1]:
            return words[words.index("--control-port") + 1]
    return ""


def discover(environment: Mapping[str, str] = os.environ) -> Placement:
    launcher = next((row for row in _LAUNCHERS if all(mark in environment for mark in row.marks)), None)
    if launcher is None or (
        launcher.name == "srun" and not 0 <= int(environment["SLURM_STEP_ID"] or -1) < _SPECIAL_STEPS
    ):
        return Placement()
    rank, size = (_count(environment, name, launcher.name) for name in (launcher.rank, launcher.size))
    if rank >= size:
        raise InputError(f"{launcher.rank} is {rank}, but {launcher.size} is {size}")

    identity = "".join(f"{environment[name]}/" for name in launcher.identity if name in environment)
    address = None
    if launcher.name == "MPICH":
        identity = _mpiexec_address()
    elif launcher.name == "torchrun" and "MASTER_ADDR" in environment and "MASTER_PORT" in environment:
        address = environment["MASTER_ADDR"], _count(environment, "MASTER_PORT", launcher.name)
        identity += str(address[1])
    digest = hashlib.sha256(os.fsencode(identity or " ".join(sys.argv[1:]))).hexdigest()[:16]
    hosted = address is not None and environment.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    return Placement(launcher.name, rank, size, digest, address, hosted)
