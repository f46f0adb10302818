"""What Slurm reports of the compute nodes, as fields of a system description."""

import os
import platform
import re
from collections import Counter
from typing import NamedTuple

from mlhpc.errors import InputError, suggest
from mlhpc.utils.programs import lines_of
from mlhpc.utils.values import count

_COLUMNS = "%N|%n|%P|%X|%Y|%c|%m|%G"


class _Node(NamedTuple):
    name: str
    host: str
    partition: str  # the default one ends in a star
    sockets: str
    cores: str
    cpus: str
    megabytes: str
    resources: str


class Cluster(NamedTuple):
    fields: dict[str, str]
    on_compute_node: bool
    note: str


def _node_fields(node: _Node) -> dict[str, str]:
    gpus = re.findall(r"(?:^|,)gpu:(?:([^:,()]+):)?([0-9]+)(?=$|[,(])", node.resources)
    megabytes = count(node.megabytes) or 0
    return {
        "host_processors_per_node": node.sockets,
        "host_processor_core_count": node.cores,
        "host_processor_vcpu_count": node.cpus,
        "host_memory_capacity": f"{megabytes / 1024:.0f} GiB" if megabytes >= 1024 else "",  # 1: never configured
        "accelerators_per_node": str(sum(int(number) for _, number in gpus)),
        "accelerator_model_name": ", ".join(sorted({kind for kind, _ in gpus if kind})),
    }


def _chosen(nodes: list[_Node], partition: str | None) -> tuple[list[_Node], str]:
    """The named partition's nodes, or else this job's, or else the default partition's."""
    if partition is None and (listed := os.environ.get("SLURM_JOB_NODELIST")):
        allotted = set(lines_of("scontrol", "show", "hostnames", listed))
        if job := {node.name: node for node in nodes if node.name in allotted}:
            return list(job.values()), "this job"
    names = list(dict.fromkeys(node.partition.rstrip("*") for node in nodes))
    partition = partition or next((node.partition[:-1] for node in nodes if node.partition.endswith("*")), names[0])
    if partition not in names:
        raise InputError(f"Slurm has no partition {partition!r}; {suggest(partition, names)}")
    return [node for node in nodes if node.partition.rstrip("*") == partition], f"partition {partition}"


def describe(partition: str | None) -> Cluster | None:
    """None where Slurm is absent or silent."""
    rows = (line.split("|") for line in lines_of("sinfo", "--noheader", "--Node", f"--format={_COLUMNS}"))
    known = [_Node(*row) for row in rows if len(row) == len(_Node._fields)]
    if not known:
        if partition is not None:
            raise InputError("--partition needs Slurm, and sinfo gives no answer; leave it out and set number_of_nodes")
        if "SLURM_JOB_ID" not in os.environ:
            return None
        nodes, name = (os.environ.get(key, "") for key in ("SLURM_JOB_NUM_NODES", "SLURM_CLUSTER_NAME"))
        note = "The size is this job's; sinfo gives no answer, so the hardware is this node's"
        return Cluster({"number_of_nodes": nodes, "system_name": name}, True, note)
    members, scope = _chosen(known, partition)
    kinds = Counter(tuple(_node_fields(node).items()) for node in members)
    settings = dict(re.findall(r"(?m)^(\w+)\s*= (.*)$", "\n".join(lines_of("scontrol", "show", "config"))))
    fields = {"system_name": settings.get("ClusterName", ""), "number_of_nodes": str(len(members))}
    here = {platform.node().partition(".")[0], os.environ.get("SLURMD_NODENAME")}
    inside = any(here & {node.name, node.host.partition(".")[0]} for node in members)
    note = f"Slurm counts {len(members)} node(s) in {scope}"
    if len(kinds) > 1:
        note += f", of {len(kinds)} kinds; the commonest is described"
    if not inside:
        note += "; this is not one of them, so run `mlhpc system` on one for the rest of the hardware"
    return Cluster({**fields, **dict(kinds.most_common(1)[0][0])}, inside, note)
