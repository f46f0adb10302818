"""Asking Slurm's controller, which is shared with every other user: once, and never in a loop."""

import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from typing import NamedTuple

from mlhpc.cluster import hostlist
from mlhpc.errors import InputError, RunError

_SUBMIT_SECONDS = 300
_QUERY_SECONDS = 20
_OUT_OF_SERVICE = ("down", "drain", "drng", "fail", "futr", "inval")


class Node(NamedTuple):
    name: str
    partition: str  # the default one ends in a star
    cpus: int
    threads_per_core: int
    gpus: int
    usable: bool


def job_id() -> str | None:
    """Of the allocation that this process is in."""
    return os.environ.get("SLURM_JOB_ID") or None


def restarts() -> int:
    """How often this job has been requeued."""
    return _number(os.environ.get("SLURM_RESTART_COUNT", ""))


def _ask(*command: str) -> list[str] | None:
    # SINFO_PARTITION, SQUEUE_STATES and the like would filter the answer.
    plain = {name: value for name, value in os.environ.items() if not name.startswith(("SINFO_", "SQUEUE_"))}
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, env=plain, timeout=_QUERY_SECONDS, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.decode(errors="replace").splitlines()


def _number(text: str) -> int:
    return int(match[0]) if (match := re.match(r"[0-9]+", text.strip())) else 0


def gpus_in(resources: str) -> int:
    """`gpu:a100:4(S:0-1),nic:2` has 4."""
    entries = (entry.split(":") for entry in re.sub(r"\(.*?\)", "", resources).strip().split(","))
    return sum(_number(entry[-1]) for entry in entries if entry[0] == "gpu")


def nodes() -> list[Node]:
    """A row per node and partition; none if Slurm gives no answer."""
    rows = (line.split("|") for line in _ask("sinfo", "--all", "-h", "-N", "-o", "%N|%P|%c|%Z|%G|%t") or [])
    return [
        Node(row[0], row[1], _number(row[2]), _number(row[3]), gpus_in(row[4]), not row[5].startswith(_OUT_OF_SERVICE))
        for row in rows
        if len(row) == len(Node._fields)
    ]


def job_hosts(job: str) -> list[str] | None:
    """The nodes that a job still has: under --no-kill, one that fails is taken out of it."""
    lines = _ask("squeue", "-h", "-j", job, "-o", "%N") or []
    try:
        return hostlist.expand(",".join(lines)) or None
    except InputError:
        return None


def seconds_in(limit: str) -> int | None:
    """Of a `--time`. None if it sets no limit."""
    if not re.fullmatch(r"([0-9]+-)?[0-9]+(:[0-9]+){0,2}", limit):
        return None
    days, _, clock = limit.rpartition("-")
    numbers = list(map(int, clock.split(":")))
    units = (3600, 60, 1) if days or len(numbers) == 3 else (60, 1)
    return 86400 * int(days or 0) + sum(number * unit for number, unit in zip(numbers, units, strict=False)) or None


def requeue(job: str) -> str | None:
    """Returns why not, if Slurm refuses."""
    try:
        done = subprocess.run(
            ["scontrol", "requeue", job],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_QUERY_SECONDS,
        )
    except (OSError, subprocess.SubprocessError) as error:
        return str(error)
    # The SIGTERM that follows a requeue may reach scontrol itself.
    return (done.stderr.decode(errors="replace").strip() or "scontrol failed") if done.returncode > 0 else None


def objection(script: str) -> str | None:
    """Why Slurm would refuse a script, which is not submitted. None if it would not, or if no Slurm answers here."""
    if not nodes():
        return None
    try:
        done = subprocess.run(
            ["sbatch", "--test-only"], input=script.encode(), capture_output=True, timeout=_QUERY_SECONDS
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return "; ".join(done.stderr.decode(errors="replace").strip().splitlines()) if done.returncode else None


def submit(script: str, arguments: Sequence[str]) -> tuple[str, str]:
    """The job's id, and any warnings."""
    if shutil.which("sbatch") is None:
        raise InputError("site=slurm needs sbatch, which is not on the PATH; --dry-run prints the script without it")
    try:
        done = subprocess.run(
            ["sbatch", "--parsable", *arguments], input=script.encode(), capture_output=True, timeout=_SUBMIT_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise RunError(
            f"sbatch gave no answer in {_SUBMIT_SECONDS} s; see with squeue whether the job exists"
        ) from None
    answer, said = (stream.decode(errors="replace").strip() for stream in (done.stdout, done.stderr))
    if not (job := re.search(r"(?m)^([0-9]+)(;.*)?$", answer)):
        raise InputError(f"sbatch did not submit the job:\n{said or answer}")
    return job[1], said
