"""What the doctor is asked to check, and which node it is on."""

import contextlib
import os
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from mlhpc.cluster import hostlist
from mlhpc.cluster.rank_env import Placement
from mlhpc.core.config import overrides, schema
from mlhpc.core.config.settings import Settings
from mlhpc.errors import InputError

# The settings that the doctor acts on. A site file may hold any others.
KEYS = ("device", "backend", "threads", "out", "data.dir", "data.stage_dir", "timeout.start", "timeout.silence")
# Shorter than a run's: the rendezvous comes before torch's import, and no probe keeps them from answering.
DEFAULTS = {"timeout": {"start": 120.0, "silence": 20.0}}


@dataclass(frozen=True)
class DoctorOptions:
    settings: Settings
    quick: bool = False
    nodes: Sequence[str] = ()  # on which ranks were started, where the doctor started them itself

    @property
    def folder(self) -> Path:
        """Return the folder of the rendezvous: as much of `out` as exists, since the doctor leaves no folder behind."""
        out = self.settings.out or Path.cwd()
        return next(path for path in (out, *out.parents) if os.path.lexists(path))

    @property
    def patience(self) -> float:
        """Return how long the ranks may take to arrive."""
        return self.settings.timeout.start

    @property
    def probe_seconds(self) -> float:
        """Return how long a probe may take. It may have to import torch from a busy file system."""
        return max(self.patience, 60.0)

    @property
    def silence(self) -> float:
        return self.settings.timeout.silence

    def words(self) -> list[str]:
        """Return the command-line arguments that pass these options to another process."""
        values = schema.flat(self.settings)
        pairs = overrides.words({key: values[key] for key in KEYS if values[key] is not None})
        return ["--quick", *pairs] if self.quick else pairs


def listed(variable: str, environment: Mapping[str, str] = os.environ) -> list[str]:
    with contextlib.suppress(InputError):
        return hostlist.expand(environment.get(variable, ""))
    return []


def node_name(place: Placement, known: Sequence[str], environment: Mapping[str, str] = os.environ) -> str:
    """Return this node's name as Slurm or the host list has it, which need not be the host's own name."""
    slurms, host = environment.get("SLURMD_NODENAME"), socket.gethostname()
    if slurms and place.launcher == "srun":
        return slurms
    for name in (*known, *listed("SLURM_JOB_NODELIST", environment)):
        if host == name or host.partition(".")[0] == name.partition(".")[0]:
            return name
    # An mpiexec hands every rank the variables of the node that it runs on.
    return slurms if slurms and place.launcher in ("torchrun", "none") else host


def absent_nodes(
    options: DoctorOptions, place: Placement, present: Mapping[int, str], environment: Mapping[str, str] = os.environ
) -> list[str]:
    """Return the known nodes from which no rank came. `present` has the node of each rank that came."""
    seen = set(present.values())
    if place.launcher == "srun":
        return [name for name in listed("SLURM_STEP_NODELIST", environment) if name not in seen]
    expected = list(options.nodes) or listed("SLURM_JOB_NODELIST", environment)
    if not seen <= set(expected) or len(present) * len(expected) != place.size * len(seen):
        return []  # the ranks are not spread evenly over just these nodes
    return [name for name in expected if name not in seen]
