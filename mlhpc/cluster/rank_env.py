"""Finds out which rank this process is, from the variables that its launcher set.

Launchers nest, and each passes on the variables of those around it, so several may make a claim on one process. The
innermost is right. The process's ancestors usually show which that is; where they do not, a fixed precedence decides.
"""

import contextlib
import hashlib
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mlhpc.errors import InputError

Environment = Mapping[str, str]


@dataclass(frozen=True)
class _Launcher:
    name: str
    precedence: int  # the lowest is taken for the innermost
    rank: str
    size: str
    identity: tuple[str, ...] = ()  # variables that tell one launch from another
    mark: str = ""  # a variable that must be set too, where other launchers use the same two
    daemons: tuple[str, ...] = ()  # how the name of a rank's parent process begins


_ELASTIC = ("TORCHELASTIC_RESTART_COUNT",)
_OPEN_MPI_JOB = ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "OMPI_MCA_orte_precondition_transports")
_SLURM_STEP = ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT")

_OURS = _Launcher("mlhpc", 0, "MLHPC_RANK", "MLHPC_RANKS", ("MLHPC_RUN",))
_TORCHRUN = _Launcher("torchrun", 1, "RANK", "WORLD_SIZE", _ELASTIC, "TORCHELASTIC_RUN_ID")
_BY_HAND = _Launcher("torchrun", 2, "RANK", "WORLD_SIZE", _ELASTIC)  # a script, an operator or a container's hook
_MPICH = _Launcher(  # Hydra, which is also the mpiexec of Intel MPI and MVAPICH
    "MPICH", 2, "PMI_RANK", "PMI_SIZE", ("I_MPI_HYDRA_UUID",), "MPI_LOCALRANKID", ("hydra_pmi_proxy", "pmi_proxy")
)
_PMI = _Launcher("PMI", 4, "PMI_RANK", "PMI_SIZE", ("PMI_JOBID", "PMI_KVSNAME"))
_PMI_PORT = _Launcher("PMI", 4, "PMI_ID", "PMI_SIZE", mark="PMI_PORT")
_PMIX = _Launcher("PMIx", 4, "PMIX_RANK", "PMI_SIZE", ("PMIX_NAMESPACE",))
# A batch shell has SLURM_PROCID but no step, and is one process.
_SRUN = _Launcher("srun", 5, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", _SLURM_STEP, "SLURM_STEP_ID", ("slurmstepd",))
_PALS = _Launcher("PALS", 5, "PALS_RANKID", "PMI_SIZE", ("PALS_APID",), daemons=("palsd",))
# The schedulers come last, since the other launchers use them to start their daemons.
_LAUNCHERS = (
    _OURS,
    _TORCHRUN,
    _Launcher("jsrun", 2, "JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE", ("PMIX_NAMESPACE",), daemons=("jsmd",)),
    _Launcher(
        "Open MPI",
        2,
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        _OPEN_MPI_JOB,
        daemons=("orte", "prte", "mpirun"),
    ),
    _Launcher("MVAPICH", 2, "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", ("MPIRUN_ID",), daemons=("mpispawn",)),
    _MPICH,
    _Launcher("horovodrun", 2, "HOROVOD_RANK", "HOROVOD_SIZE", ("HOROVOD_GLOO_RENDEZVOUS_PORT",)),
    _BY_HAND,
    _Launcher("Flux", 3, "FLUX_TASK_RANK", "FLUX_JOB_SIZE", ("FLUX_JOB_ID",), daemons=("flux-shell",)),
    _PMI,
    _PMI_PORT,
    _PMIX,
    _SRUN,
    _PALS,
    _Launcher("aprun", 5, "ALPS_APP_PE", "PMI_SIZE", ("ALPS_APP_ID",), daemons=("apinit",)),
)
_PROTOCOLS = (_PMI, _PMI_PORT, _PMIX)  # most launchers set these beside their own
_SET_BY_SRUN = (_SRUN, *_PROTOCOLS, _PALS, _BY_HAND)  # with its plug-ins for Cray's MPI and for containers
SPECIAL_STEPS = 0xFFFFFFF0  # from here up: Slurm's interactive, batch and extern steps, each one process

# What a process must not pass on to ranks that it starts itself. Slurm's are left, since srun reads them.
RANK_VARIABLES = frozenset(
    name for row in _LAUNCHERS if row is not _SRUN for name in (row.rank, row.size, row.mark) if name
)
MPI_LAUNCHERS = frozenset(row.name for row in _LAUNCHERS) - {_OURS.name, _TORCHRUN.name}  # those that can start MPI
CORES_VARIABLE = "MLHPC_CORES"  # a rank's share of a node that other instances of a launch use too


@dataclass(frozen=True)
class Placement:
    launcher: str = "none"
    rank: int = 0
    size: int = 1
    launch_id: str = ""  # equal on the ranks of one launch, and on no others
    address: tuple[str, int] | None = None  # where the launcher wants the rendezvous
    launcher_hosts_store: bool = False
    source: str = ""  # the variables that gave the rank and the size, for messages


class Ancestor(NamedTuple):
    name: str
    environment: Environment  # empty where it cannot be read, as for a daemon of root's


@dataclass(frozen=True)
class _Claim:
    """What one launcher's variables say of this process. A variable that is unset is empty here."""

    launcher: _Launcher
    rank: str
    size: str

    def __str__(self) -> str:
        return f"{self.launcher.rank}={self.rank} and {self.launcher.size}={self.size}"

    def repeats(self, other: "_Claim") -> bool:
        return self.rank == other.rank and self.size in ("", other.size)

    def is_inherited_from(self, ancestor: Ancestor, environment: Environment) -> bool:
        identity = [name for name in self.launcher.identity if name in environment]
        if self.launcher is not _PMIX and "PMIX_NAMESPACE" in identity:
            identity.remove("PMIX_NAMESPACE")  # any launcher further in may have replaced it
        if identity:
            return all(ancestor.environment.get(name) == environment[name] for name in (self.launcher.rank, *identity))
        return self in _claims(ancestor.environment)


def _claims(environment: Environment) -> list[_Claim]:
    rows = [row for row in _LAUNCHERS if environment.get(row.rank) and (not row.mark or row.mark in environment)]
    if _TORCHRUN in rows:
        rows.remove(_BY_HAND)
    sizes = {row: environment.get(row.size, "") for row in rows}
    if _PMI in rows:
        sizes[_PMIX] = ""  # PMIx has no variable for it, and this PMI_SIZE belongs to PMI_RANK
    return [_Claim(row, environment[row.rank], sizes[row]) for row in rows]


def _ancestors() -> Iterator[Ancestor]:
    import psutil  # late, since a launch has an agent for each rank, and few of them need it

    with contextlib.suppress(psutil.Error):
        for parent in psutil.Process().parents():
            facts = parent.as_dict(["name", "environ"])
            yield Ancestor(facts["name"] or "", facts["environ"] or {})


def _innermost(claims: Sequence[_Claim], environment: Environment, ancestors: Sequence[Ancestor]) -> list[_Claim]:
    """Return the claims that were made last on the way down from the ancestors, which come nearest first."""
    for ancestor in ancestors:
        if added := [claim for claim in claims if not claim.is_inherited_from(ancestor, environment)]:
            return [claim for claim in claims if ancestor.name.startswith(claim.launcher.daemons)] or added
    return list(claims)


def _runs_under_job_control() -> bool:
    """Return whether an interactive shell started this process: it has a terminal, and a process group of its own."""
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError:
        return False
    return os.getpgid(0) != os.getsid(0)


def _is_slurm_shell(environment: Environment) -> bool:
    """Return whether the step is a shell, whose commands are run by one task however many the step has."""
    step = environment["SLURM_STEP_ID"]
    if not step.isdecimal() or int(step) >= SPECIAL_STEPS:
        return True
    if "SLURM_PTY_PORT" not in environment or environment["SLURM_PROCID"] != "0":
        return False
    # The steps that are started from such a shell inherit its variable, so a real task must also look the part.
    return "SLURM_TASK_PID" not in environment or _runs_under_job_control()


def _without_slurm_shell(claims: list[_Claim], environment: Environment, ancestors: Sequence[Ancestor]) -> list[_Claim]:
    step = next((claim for claim in claims if claim.launcher is _SRUN), None)
    if step is None or not _is_slurm_shell(environment):
        return claims
    copies = [claim for claim in claims if claim.launcher in _SET_BY_SRUN and claim.repeats(step)]
    newest = _innermost(claims, environment, ancestors)
    return [claim for claim in claims if claim not in copies or (claim in newest and step not in newest)]


def _without_inherited_rank(claims: list[_Claim]) -> list[_Claim]:
    """Drop RANK and WORLD_SIZE where they add nothing to a real launcher's claim, as when Enroot's hook set them."""
    real = [claim for claim in claims if claim.launcher is not _BY_HAND]
    idle_sizes = {"", "1", *(claim.size for claim in real)}
    if real and all(claim.size in idle_sizes for claim in claims):
        return real
    return claims


def _is_echo(claim: _Claim, other: _Claim, environment: Environment) -> bool:
    """Return whether `claim` only repeats, in part or in a protocol's words, what the launcher of `other` says."""
    if other.launcher in _PROTOCOLS and (claim.size or claim.launcher not in _PROTOCOLS):
        return False
    if (claim.launcher, other.launcher) == (_PMIX, _SRUN):
        return claim.rank == other.rank and environment.get("PMIX_NAMESPACE", "slurm").startswith("slurm")
    return bool(other.size) and claim.repeats(other) and (claim.launcher in _PROTOCOLS or not claim.size)


def _by_precedence(claims: list[_Claim], environment: Environment) -> _Claim:
    claims = [claim for claim in claims if not any(_is_echo(claim, other, environment) for other in claims)]
    # A claim of one rank yields, since a wait for ranks that do not exist is noticed, and training alone is not.
    larger = [claim for claim in claims if claim.size not in ("", "1")]
    claims = larger or [claim for claim in claims if not claim.size] or claims
    first = claims[0]
    for rival in claims:
        # Anything may have left RANK behind, so it beats a launcher only where the ancestors show that it came later.
        is_peer = first.launcher is _BY_HAND or rival.launcher.precedence == first.launcher.precedence
        if is_peer and not first.repeats(rival):
            raise InputError(
                f"two launchers disagree on this process's rank: {first}, but {rival}; unset the pair that is inherited"
            )
    return first


def _choose(claims: list[_Claim], environment: Environment, ancestors: Iterable[Ancestor]) -> _Claim | None:
    if claims and claims[0].launcher is _OURS:
        return claims[0]
    lineage = list(ancestors) if len(claims) > 1 else []
    claims = _without_inherited_rank(_without_slurm_shell(claims, environment, lineage))
    return _by_precedence(_innermost(claims, environment, lineage), environment) if claims else None


def _count(environment: Environment, name: str, launcher: str) -> int:
    if not environment[name].isdecimal():
        raise InputError(f"this looks like a start by {launcher}, but {name} is {environment[name]!r}, not a count")
    return int(environment[name])


def _mpiexec_address() -> str:
    """Return the address of MPICH's mpiexec, which identifies the launch. No variable does."""
    import psutil

    for ancestor in psutil.Process().parents():
        with contextlib.suppress(psutil.Error):
            words = ancestor.cmdline()
            if "--control-port" in words[:-1]:
                return words[words.index("--control-port") + 1]
    return ""


def _refuse_stray_task(environment: Environment) -> None:
    """Refuse a task of srun that has lost its step's variables, as in a container that passes on only a few."""
    if (rank := environment.get(_SRUN.rank, "")) not in ("", "0") and _SRUN.mark not in environment:
        raise InputError(
            f"{_SRUN.rank}={rank} makes this process a rank of srun, but {_SRUN.mark} is not set; pass on "
            f"SLURM_JOB_ID, {_SRUN.mark} and {_SRUN.size} too, or unset {_SRUN.rank} to run as one process"
        )


def discover(environment: Environment = os.environ, ancestors: Iterable[Ancestor] | None = None) -> Placement:
    """Return this process's place among the ranks. Raise `InputError` if the variables leave it in doubt."""
    claim = _choose(_claims(environment), environment, _ancestors() if ancestors is None else ancestors)
    if claim is None:
        _refuse_stray_task(environment)
        return Placement()
    launcher = claim.launcher
    if not claim.size:
        raise InputError(
            f"{launcher.rank}={claim.rank} makes this process a rank of {launcher.name}, but nothing says of how many; "
            f"set {launcher.size} to the number of ranks, or unset {launcher.rank} to run as one process"
        )
    rank, size = (_count(environment, name, launcher.name) for name in (launcher.rank, launcher.size))
    if rank >= size:
        raise InputError(f"{launcher.rank} is {rank}, but {launcher.size} is {size}")

    identity = "".join(f"{environment[name]}/" for name in launcher.identity if name in environment)
    address = None
    if launcher is _MPICH:
        identity += _mpiexec_address()
    elif launcher in (_TORCHRUN, _BY_HAND) and "MASTER_ADDR" in environment and "MASTER_PORT" in environment:
        address = environment["MASTER_ADDR"], _count(environment, "MASTER_PORT", launcher.name)
        if size > 1 and not 0 < address[1] < 2**16:
            raise InputError(f"MASTER_PORT is {address[1]}; choose a port from 1024 to 65535")
        identity += str(address[1])
    digest = hashlib.sha256(os.fsencode(identity or " ".join(sys.argv[1:]))).hexdigest()[:16]
    hosted = address is not None and environment.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    return Placement(launcher.name, rank, size, digest, address, hosted, str(claim))


def requested_threads(environment: Environment = os.environ) -> int | None:
    """Return the user's OMP_NUM_THREADS. torchrun and Enroot's PyTorch hook set it to 1 unasked, which is ignored."""
    asked = environment.get("OMP_NUM_THREADS", "")
    launchers = {claim.launcher for claim in _claims(environment)}
    has_hook = _BY_HAND in launchers and len(launchers) > 1 and "MASTER_ADDR" in environment
    if asked == "1" and (_TORCHRUN in launchers or has_hook):
        return None
    return int(asked) if asked.isdecimal() and int(asked) > 0 else None
