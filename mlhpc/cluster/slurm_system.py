"""What Slurm reports of the compute nodes, as fields of a system description."""

import os
import platform
import re
from collections import Counter
from typing import NamedTuple

from mlhpc.cluster import hostlist, slurm
from mlhpc.errors import InputError, suggest
from mlhpc.utils.text import counted


class Cluster(NamedTuple):
    fields: dict[str, str]
    on_compute_node: bool
    note: str


def _node_fields(node: slurm.Node) -> dict[str, str]:
    models = re.findall(r"(?:^|,)gpu:([^:,()]+):[0-9]+(?=$|[,(])", node.resources)
    return {
        "host_processors_per_node": str(node.sockets),
        "host_processor_core_count": str(node.cores_per_socket),
        "host_processor_vcpu_count": str(node.cpus),
        # Slurm reports 1 MB where the memory was never configured.
        "host_memory_capacity": f"{node.megabytes / 1024:.0f} GiB" if node.megabytes >= 1024 else "",
        "accelerators_per_node": str(node.gpus),
        "accelerator_model_name": ", ".join(sorted(set(models))),
    }


def _chosen(nodes: list[slurm.Node], partition: str | None) -> tuple[list[slurm.Node], str]:
    """Return the named partition's nodes, or else this job's, or else the default partition's, and say which."""
    if partition is None:
        allotted = set(hostlist.expand(os.environ.get("SLURM_JOB_NODELIST", "")))
        if job := {node.name: node for node in nodes if node.name in allotted}:
            return list(job.values()), "this job"
    names = list(dict.fromkeys(node.partition for node in nodes))
    partition = partition or next((node.partition for node in nodes if node.in_default_partition), names[0])
    if partition not in names:
        raise InputError(f"Slurm has no partition {partition!r}; {suggest(partition, names)}")
    return [node for node in nodes if node.partition == partition], f"partition {partition}"


def describe(partition: str | None) -> Cluster | None:
    """Describe the compute nodes, or return None where Slurm is absent or gives no answer."""
    known = slurm.nodes()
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
    fields = {"system_name": slurm.cluster_name(), "number_of_nodes": str(len(members))}
    here = {platform.node().partition(".")[0], os.environ.get("SLURMD_NODENAME")}
    inside = any(here & {node.name, node.host.partition(".")[0]} for node in members)
    note = f"Slurm counts {counted(len(members), 'node')} in {scope}"
    if len(kinds) > 1:
        note += f", of {len(kinds)} kinds; the commonest is described"
    if not inside:
        note += "; this is not one of them, so run `mlhpc system` on one for the rest of the hardware"
    return Cluster({**fields, **dict(kinds.most_common(1)[0][0])}, inside, note)
