"""The settings that a launch adds to a benchmark's: `launch.*`, `site.*` and, for `mlhpc bench`, `bench.*`."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from mlhpc.cluster import slurm
from mlhpc.core.config.schema import setting
from mlhpc.errors import InputError

Say = Callable[[str], None]  # tells the user one line
TTS, THROUGHPUT, SWEEP, RUN, BENCH = "tts", "throughput", "sweep", "run", "bench"
KINDS = ("local", "mpi", "slurm")
_MOST = 1_000_000
_SLURM_TIME = re.compile(r"\d+-\d+(:\d+){0,2}|\d+(:\d+){0,2}|(?i:unlimited|infinite)", re.ASCII)
_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)
# Only a batch script acts on these.
SCRIPT_ONLY = (
    *("account", "partition", "reservation", "qos", "constraint", "exclude", "time", "job_name", "exclusive"),
    *("sbatch_args", "modules", "setup"),
)
COMMAND_WORDS = ("sbatch_args", "srun_args", "mpiexec_args", "wrapper")


@dataclass
class Launch:
    ranks: list[int] = setting([1], "ranks per run; several sizes make a sweep", at_least=1, at_most=_MOST)
    runs: int | None = setting(
        None, "runs to add, by default as the rules require; in a grid, seeds per point", at_least=1, at_most=1000
    )
    instances: int | None = setting(None, "models to train in a throughput launch", at_least=1, at_most=_MOST)
    nodes_per_run: int | None = setting(None, "nodes per run; by default the fewest that hold it", at_least=1)
    separate_jobs: bool = setting(False, "submit a Slurm job for each run of a time to solution")
    trial: bool = setting(False, "run even though the result cannot be submitted")
    quorum: float = setting(0.9, "the share of instances that the start barrier waits for", above=0, at_most=1)
    grace: float = setting(120.0, "seconds to wait for the other instances once the quorum is ready", at_least=0)
    late: float = setting(1800.0, "seconds after which an instance that missed the barrier is given up", at_least=0)
    check_data: bool = setting(True, "open the data before launching")
    spare_nodes: int = setting(0, "extra nodes, to replace those that fail the health check", at_least=0, at_most=_MOST)
    requeues: int = setting(0, "on Slurm: how often to save, requeue and resume at the time limit", at_least=0)
    save_seconds: int | None = setting(
        None, "seconds before the time limit at which to save and stop; by default up to 120", at_least=1, at_most=65535
    )
    keep_only_winner: bool = setting(
        False, "in a grid: delete the other points' best.pt at the end; by default on, unless checkpoint.best is given"
    )
    rehearsal_steps: int = setting(30, "steps of each run under --rehearse", at_least=1)

    def __post_init__(self) -> None:
        if not self.ranks or len(set(self.ranks)) < len(self.ranks):
            raise InputError(f"launch.ranks takes a number, or different sizes such as [1,2,4], not {self.ranks}")


@dataclass
class Bench:
    steps: int | None = setting(
        None, "steps to time; by default the baseline's, or those of about 20 s", at_least=1, at_most=_MOST
    )
    epochs: int | None = setting(None, "whole epochs to time, in place of steps", at_least=1, at_most=10_000)
    warmup_steps: int | None = setting(
        None, "untimed steps before bench.steps; by default 2, or 10 on a GPU", at_least=0, at_most=_MOST
    )
    minutes: float = setting(10.0, "the time within which --tune stops", above=0, at_most=10_080)
    keep: list[str] = setting([], "settings that --tune leaves as they are, such as precision")

    def __post_init__(self) -> None:
        if self.steps is not None and self.epochs is not None:
            raise InputError("bench.steps and bench.epochs both say how much to time; give one of them")


@dataclass
class Container:
    runtime: str | None = setting(None, "container runtime", choices=("apptainer", "singularity", "pyxis", "shifter"))
    image: str | None = setting(None, "the image's file or name, as the runtime expects it")
    mounts: list[str] = setting([], "folders to mount, each SOURCE or SOURCE:TARGET; $NAME is expanded on the node")
    args: list[str] = setting([], "further arguments of the runtime, such as --nv")

    def __post_init__(self) -> None:
        if (self.runtime is None) != (self.image is None) or (self.runtime is None and (self.mounts or self.args)):
            raise InputError("a container needs both site.container.runtime and site.container.image")


@dataclass
class Site:
    kind: str = setting("local", "what starts the ranks", choices=KINDS)
    nodes: int | None = setting(None, "nodes to use; by default as many as needed", at_least=1, at_most=_MOST)
    gpus_per_node: int | None = setting(None, "GPUs per node; detected by default", at_least=0, at_most=1024)
    gpu_request: str = setting(
        "gres", "the option that asks Slurm for GPUs", choices=("gres", "gpus-per-node", "gpus-per-task", "none")
    )
    cpus_per_node: int | None = setting(None, "CPUs per node; detected by default", at_least=1, at_most=65536)
    ranks_per_node: int | None = setting(None, "ranks that share a node; by default one per GPU", at_least=1)
    cpu_bind: str | None = setting(None, "srun's --cpu-bind; without Slurm, cores or none")
    gpu_bind: str | None = setting(None, "srun's --gpu-bind")
    env: dict[str, str] = setting({}, "variables for every rank; $NAME is expanded on its node")
    python: str | None = setting(None, "the ranks' interpreter; by default this one, or python3 in a container")
    wrapper: list[str] = setting([], "a command to put in front of each rank's, such as numactl")
    container: Container = field(default_factory=Container)

    account: str | None = setting(None, "sbatch's --account")
    partition: str | None = setting(None, "sbatch's --partition")
    reservation: str | None = setting(None, "sbatch's --reservation")
    qos: str | None = setting(None, "sbatch's --qos")
    constraint: str | None = setting(None, "sbatch's --constraint")
    exclude: list[str] = setting([], "nodes not to use")
    time: str | None = setting(None, "sbatch's --time")
    job_name: str | None = setting(None, "sbatch's --job-name; by default the benchmark and the metric")
    exclusive: bool = setting(True, "ask for whole nodes")
    sbatch_args: list[str] = setting([], "further arguments of sbatch")
    modules: list[str] = setting([], "modules for the batch script to load")
    setup: list[str] = setting([], "shell lines for the batch script to run after loading the modules")
    srun_args: list[str] = setting([], "further arguments of srun")
    mpi: str = setting("none", "srun's --mpi, for backend=mpi")
    single_step: bool = setting(False, "run all instances in one job step")

    hosts: list[str] = setting([], "hosts for site=mpi, or ranges such as n[01-16], each with an optional :CORES")
    hostfile: Path | None = setting(None, "a file of hosts; by default the PBS, LSF or Flux allocation")
    mpiexec: str = setting("mpiexec", "the mpiexec program for site=mpi")
    mpiexec_kind: str | None = setting(
        None, "which MPI that mpiexec belongs to; detected by default", choices=("mpich", "openmpi", "pals")
    )
    mpiexec_args: list[str] = setting([], "further arguments of mpiexec")

    @property
    def needs_job(self) -> bool:
        """Tell whether this process is on a Slurm login node, from where the ranks need a job of their own."""
        return self.kind == "slurm" and slurm.job_id() is None

    def __post_init__(self) -> None:
        if self.time is not None and not _SLURM_TIME.fullmatch(self.time):
            raise InputError(f"site.time cannot be {self.time!r}; write minutes, HH:MM:SS or DAYS-HH:MM:SS")
        if odd := [name for name in self.env if not _NAME.fullmatch(name)]:
            raise InputError(f"site.env has {odd[0]!r}, which is not a variable's name; use letters, digits and _")
        if self.sbatch_args and not self.sbatch_args[0].startswith("-"):
            raise InputError(f"site.sbatch_args must begin with an option, not with {self.sbatch_args[0]!r}")
        if (self.hosts or self.hostfile) and self.kind != "mpi":
            raise InputError(f"site.hosts and site.hostfile are for site=mpi, and this site is {self.kind}")
        if self.kind == "slurm":
            if self.gpu_request == "none" and self.gpus_per_node is None:
                raise InputError("with site.gpu_request=none Slurm counts no GPUs; set site.gpus_per_node, even to 0")
            return
        for_slurm = [name for name in (*SCRIPT_ONLY, "srun_args", "single_step", "gpu_bind") if name != "exclusive"]
        if self.kind == "mpi":
            for_slurm.remove("exclude")
        given = [name for name in for_slurm if getattr(self, name)]
        if self.gpu_request != "gres":
            given.append("gpu_request")
        if self.container.runtime == "pyxis":
            given.append("container.runtime")
        if given:
            raise InputError(f"site.{given[0]} is for Slurm, and this site is {self.kind}; add site=slurm, or drop it")
        if self.cpu_bind not in (None, "cores", "none"):
            raise InputError(f"outside Slurm site.cpu_bind is cores or none, not {self.cpu_bind!r}")
