"""The one client of Slurm's commands. Every user shares the controller, so it is never asked in a tight loop."""

import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from typing import NamedTuple

from mlhpc.cluster import hostlist
from mlhpc.cluster.rank_env import SPECIAL_STEPS
from mlhpc.errors import InputError, RunError

_SUBMIT_SECONDS = 300
_QUERY_SECONDS = 20
_OUT_OF_SERVICE = ("down", "drain", "drng", "fail", "futr", "inval")
_ENDED = ("CANCELLED", "COMPLETED", "FAILED", "TIMEOUT", "NODE_FAIL", "OUT_OF_MEMORY", "BOOT_FAIL", "DEADLINE")


class Node(NamedTuple):
    name: str
    host: str
    partition: str
    in_default_partition: bool
    resources: str  # its GRES
    usable: bool
    sockets: int
    cores_per_socket: int
    threads_per_core: int
    cpus: int
    megabytes: int

    @property
    def gpus(self) -> int:
        return gpus_in(self.resources)


def job_id() -> str | None:
    """Return the id of the allocation that this process is in."""
    return os.environ.get("SLURM_JOB_ID") or None


def is_in_step() -> bool:
    """Tell whether srun started this process or its shell. The shells of sbatch and salloc hold no resources."""
    step = os.environ.get("SLURM_STEP_ID", "")
    return step.isdecimal() and int(step) < SPECIAL_STEPS


def restarts() -> int:
    """Return how often this job has been requeued."""
    return _number(os.environ.get("SLURM_RESTART_COUNT", ""))


def _run(*command: str, script: str = "", seconds: float = _QUERY_SECONDS) -> subprocess.CompletedProcess[str]:
    # SINFO_PARTITION, SQUEUE_STATES and the like would filter the answer.
    plain = {name: value for name, value in os.environ.items() if not name.startswith(("SINFO_", "SQUEUE_"))}
    return subprocess.run(
        command, input=script, capture_output=True, encoding="utf-8", errors="replace", env=plain, timeout=seconds
    )


def _ask(*command: str) -> list[str] | None:
    """Return the lines that a command prints, or None if it gives no answer."""
    try:
        done = _run(*command)
    except (OSError, subprocess.SubprocessError):
        return None
    return None if done.returncode else done.stdout.splitlines()


def _number(text: str) -> int:
    return int(match[0]) if (match := re.match(r"[0-9]+", text.strip())) else 0


def gpus_in(resources: str) -> int:
    """Count the GPUs in a list of GRES: `gpu:a100:4(S:0-1),nic:2` has 4."""
    entries = (entry.split(":") for entry in re.sub(r"\(.*?\)", "", resources).strip().split(","))
    return sum(_number(entry[-1]) for entry in entries if entry[0] == "gpu")


def job_gpus() -> int:
    """Return the GPUs that Slurm has given this job on each node."""
    asked = os.environ.get("SLURM_GPUS_ON_NODE") or os.environ.get("SLURM_GPUS_PER_NODE", "")
    return gpus_in(",".join(f"gpu:{entry}" for entry in asked.split(",")))


def threads_asked(arguments: Sequence[str] = ()) -> int | None:
    """Return the threads per core that these arguments of sbatch ask for, or else the variables that Slurm reads."""
    variables = ("SLURM_THREADS_PER_CORE", "SLURM_HINT") if job_id() else ("SBATCH_THREADS_PER_CORE", "SBATCH_HINT")
    asked = re.findall(r"--(?:threads-per-core|hint)[= ](\w+)", " ".join(arguments))
    for value in [*reversed(asked), *(os.environ.get(name, "") for name in variables)]:
        if threads := 1 if value == "nomultithread" else _number(value):
            return threads
    return None


def nodes() -> list[Node]:
    """Return a row for each node in each of its partitions, or none if Slurm gives no answer."""
    found = []
    for line in _ask("sinfo", "--all", "--noheader", "--Node", "--format=%N|%n|%P|%G|%t|%X|%Y|%Z|%c|%m") or []:
        if line.count("|") == 9:
            name, host, partition, resources, state, *counts = line.split("|")
            is_default, usable = partition.endswith("*"), not state.startswith(_OUT_OF_SERVICE)
            found.append(Node(name, host, partition.rstrip("*"), is_default, resources, usable, *map(_number, counts)))
    return found


def cluster_name() -> str:
    found = re.search(r"(?m)^ClusterName\s*= (.*)$", "\n".join(_ask("scontrol", "show", "config") or []))
    return found[1].strip() if found else ""


def job_hosts(job: str) -> list[str] | None:
    """Return the nodes that a job still has. Under --no-kill, Slurm takes a node that fails out of the job."""
    try:
        return hostlist.expand(",".join(_ask("squeue", "--noheader", f"--jobs={job}", "--format=%N") or [])) or None
    except InputError:
        return None


def active_jobs() -> dict[str, str] | None:
    """Return the state of each of this user's jobs that has not ended, or None if Slurm gives no answer."""
    lines = _ask("squeue", "--all", "--noheader", f"--user={os.getuid()}", "--format=%F %T")
    if lines is None:
        return None
    return {job: state for job, _, state in (line.partition(" ") for line in lines) if state not in _ENDED}


def kill_step(job: str, step: str) -> None:
    _ask("scancel", "--signal=KILL", f"{job}.{step}")


def seconds_in(limit: str) -> int | None:
    """Return the seconds in a `--time`, or None if it sets no limit."""
    if not re.fullmatch(r"([0-9]+-)?[0-9]+(:[0-9]+){0,2}", limit):
        return None
    days, _, clock = limit.rpartition("-")
    numbers = list(map(int, clock.split(":")))
    units = (3600, 60, 1) if days or len(numbers) == 3 else (60, 1)
    return 86400 * int(days or 0) + sum(number * unit for number, unit in zip(numbers, units, strict=False)) or None


def requeue(job: str) -> str | None:
    """Put a job back in the queue. Return the reason if Slurm refuses."""
    try:
        done = _run("scontrol", "requeue", job)
    except (OSError, subprocess.SubprocessError) as error:
        return str(error)
    # The SIGTERM that follows a requeue may reach scontrol itself.
    return (done.stderr.strip() or "scontrol failed") if done.returncode > 0 else None


def objection(script: str) -> str | None:
    """Return why Slurm would refuse a script, without submitting it. Return None if no Slurm answers here."""
    if not nodes():
        return None
    try:
        done = _run("sbatch", "--test-only", script=script)
    except (OSError, subprocess.SubprocessError):
        return None
    return "; ".join(done.stderr.strip().splitlines()) if done.returncode else None


def submit(script: str, arguments: Sequence[str]) -> tuple[str, str]:
    """Submit a script, and return the job's id and any warnings."""
    if shutil.which("sbatch") is None:
        raise InputError("site=slurm needs sbatch, which is not on the PATH; --dry-run prints the script without it")
    try:
        done = _run("sbatch", "--parsable", *arguments, script=script, seconds=_SUBMIT_SECONDS)
    except subprocess.TimeoutExpired:
        raise RunError(f"sbatch gave no answer in {_SUBMIT_SECONDS} s; squeue shows whether the job exists") from None
    if not (job := re.search(r"(?m)^([0-9]+)(;.*)?$", done.stdout)):
        raise InputError(f"sbatch did not submit the job:\n{done.stderr.strip() or done.stdout.strip()}")
    return job[1], done.stderr.strip()
