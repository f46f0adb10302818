"""Finding out which nodes, CPUs and GPUs a site has. The settings override what is found."""

import dataclasses
import os
import re
import socket

from mlhpc.cluster import cpus, hostlist, node, slurm
from mlhpc.cluster.gpus import visible_gpus
from mlhpc.errors import InputError
from mlhpc.launch.config import layout
from mlhpc.launch.config.layout import Layout, Machine
from mlhpc.launch.config.request import Request
from mlhpc.launch.config.settings import Site
from mlhpc.utils.text import counted


def _local(wants_gpus: bool) -> Machine:
    visible, gpus = visible_gpus(os.environ), 0
    if wants_gpus:
        gpus = int(node.hardware()["accelerators_per_node"] or 0) if visible is None else len(visible)
    return Machine(1, cpus.available(), gpus, hosts=(socket.gethostname(),))


def _listed(site: Site, wants_gpus: bool) -> Machine:
    """Return the hosts that the site names, or else the allocation's. They are taken to be like this one."""
    named, origin = hostlist.read_file(site.hostfile) if site.hostfile else {}, "the host list"
    named |= hostlist.with_cores(",".join(site.hosts))
    if not named and (allocation := hostlist.allocation()):
        named, origin = dict.fromkeys(allocation[0]), allocation[1]
    here = _local(wants_gpus)
    if not named:
        return dataclasses.replace(here, hosts=("localhost",))
    excluded = set(hostlist.expand(",".join(site.exclude)))
    hosts = tuple(host for host in named if excluded.isdisjoint([host, host.partition(".")[0]]))
    cores = min(filter(None, named.values()), default=here.cpus)
    return Machine(len(hosts), cores, here.gpus, hosts=hosts, origin=origin)


def _check_gres(site: Site, nodes: list[slurm.Node]) -> None:
    if site.gpus_per_node and site.gpu_request != "none" and nodes and not any(row.gpus for row in nodes):
        raise InputError(
            f"site.gpus_per_node is {site.gpus_per_node}, but Slurm lists no GPUs on nodes such as {nodes[0].name}; "
            "if it does not manage the GPUs there, set site.gpu_request=none"
        )


def _allocation(site: Site) -> Machine:
    names = hostlist.expand(os.environ.get("SLURM_JOB_NODELIST", ""))
    if not names:
        raise InputError("SLURM_JOB_ID is set but SLURM_JOB_NODELIST is not; start in the job's shell, or unset it")
    excluded = set(hostlist.expand(",".join(site.exclude)))
    names = [name for name in names if name not in excluded]
    counts = [int(count) for count in re.findall(r"(?:^|,)([0-9]+)", os.environ.get("SLURM_JOB_CPUS_PER_NODE", ""))]
    allotted = set(names)
    nodes = [row for row in slurm.nodes() if row.name in allotted]
    _check_gres(site, nodes)
    # Where the job has asked for fewer threads than a core has, Slurm counts only those.
    threads = max([1, *(row.threads_per_core for row in nodes)])
    threads = min(threads, slurm.threads_asked() or threads)
    cpus_each, origin = min(counts, default=None), f"job {slurm.job_id()}"
    return Machine(len(names), cpus_each, slurm.job_gpus(), threads, tuple(names), origin)


def _partition(site: Site) -> Machine:
    """Return what a new job could have. An unknown partition is left for sbatch to refuse."""
    excluded, asked = set(hostlist.expand(",".join(site.exclude))), (site.partition or "").split(",")
    members = [row for row in slurm.nodes() if (row.partition in asked if site.partition else row.in_default_partition)]
    nodes = list({row.name: row for row in members if row.usable and row.name not in excluded}.values())
    # Options of the user's own may choose other nodes than these.
    if not nodes or any(re.match(r"-[pM]|--(partition|clusters?)\b", word) for word in site.sbatch_args):
        return Machine(None, None, origin="the job")
    _check_gres(site, nodes)
    kinds = {(row.cpus, row.gpus, max(1, row.threads_per_core)) for row in nodes}
    count, gpus, threads = kinds.pop() if len(kinds) == 1 else (None, 0, 1)
    used = min(threads, slurm.threads_asked(site.sbatch_args) or threads)
    return Machine(len(nodes), count and count // threads * used, gpus, used, origin=f"partition {nodes[0].partition}")


def _without_spares(found: Machine, request: Request) -> Machine:
    """Leave the spare nodes out of the count that runs are laid out on. They stay among the hosts."""
    spares, wanted = request.launch.spare_nodes, request.site.nodes or 1
    if not spares or found.nodes is None:
        return found
    if request.site.kind != "slurm" and found.nodes == 1:
        raise InputError("launch.spare_nodes needs several nodes; add site=slurm, or site=mpi with site.hosts")
    if wanted + spares > found.nodes:
        raise InputError(
            f"{counted(wanted, 'node')} and launch.spare_nodes={spares} make {wanted + spares}, but "
            f"{found.origin} has {found.nodes}; ask for fewer"
        )
    return dataclasses.replace(found, nodes=found.nodes - spares, origin=f"{found.origin}, less its spares,")


def find(request: Request, for_script: bool) -> Machine:
    """Return the nodes at hand or, with `for_script`, those that a new Slurm job could have."""
    site, wants_gpus = request.site, request.settings.device != "cpu"
    if site.kind == "slurm":
        found = _partition(site) if for_script else _allocation(site)
        known = {"nodes": found.nodes, "cpus_per_node": found.cpus, "gpus_per_node": found.gpus or None}
    else:
        found = _local(wants_gpus) if site.kind == "local" else _listed(site, wants_gpus)
        known = {"nodes": found.nodes, "gpus_per_node": found.gpus or None if site.kind == "local" else None}
    for key, most in known.items():
        if most is not None and (getattr(site, key) or 0) > most:
            raise InputError(f"site.{key} is {getattr(site, key)}, but {found.origin} has {most}; lower it")
    if found.nodes == 0:
        raise InputError(f"site.exclude leaves no node of {found.origin}")
    found = _without_spares(found, request)
    gpus = site.gpus_per_node
    if gpus is None:
        gpus = found.gpus if wants_gpus else 0
    origin = found.origin if site.nodes in (None, found.nodes) else "site.nodes"
    return dataclasses.replace(
        found, nodes=site.nodes or found.nodes, cpus=site.cpus_per_node or found.cpus, gpus=gpus, origin=origin
    )


def lay_out(request: Request, machine: Machine) -> Layout:
    site, room, width = request.site, request.site.ranks_per_node, request.launch.nodes_per_run
    crowded = machine.cpus is not None and not machine.gpus and machine.nodes == 1 and request.ranks > machine.cpus
    if crowded and site.kind != "slurm":  # a laptop may try more ranks than it has cores
        room = room or request.ranks
    if site.kind == "slurm" and machine.cpus and (room or 0) > machine.cpus:
        raise InputError(f"site.ranks_per_node={room} is more than a node's {machine.cpus} CPUs; lower it")
    return layout.plan(machine, request.ranks, request.at_once, room, width)
