"""Cutting a machine into slots, each of which holds one run at a time."""

from dataclasses import dataclass

from mlhpc.errors import InputError
from mlhpc.utils.text import counted


@dataclass(frozen=True)
class Machine:
    """The nodes that a launch has, or can ask for. None means unknown."""

    nodes: int | None
    cpus: int | None  # per node
    gpus: int = 0  # per node
    threads_per_core: int = 1  # Slurm counts threads as CPUs, but hands out whole cores
    hosts: tuple[str, ...] = ()
    origin: str = "this machine"

    def cpus_per_rank(self, ranks_per_node: int) -> int | None:
        """Divide a node's CPUs among its ranks, in whole cores."""
        if self.cpus is None:
            return None
        return max(1, self.cpus // self.threads_per_core // ranks_per_node * self.threads_per_core)


@dataclass(frozen=True)
class Layout:
    """Nodes form groups of `width`. A group holds `lanes` slots side by side, and each spans all nodes of the group."""

    ranks: int  # per run
    width: int
    lanes: int
    slots: int
    ranks_per_node: int  # that a node has room for, in use or not
    cpus_per_rank: int | None
    on_gpus: bool

    @property
    def depth(self) -> int:
        """Return how many ranks a run has on each of its nodes."""
        return self.ranks // self.width

    @property
    def tasks_per_node(self) -> int:
        """Return how many ranks a node holds when all its slots are in use."""
        return self.lanes * self.depth

    @property
    def nodes(self) -> int:
        return -(-self.slots // self.lanes) * self.width

    def nodes_of(self, slot: int) -> slice:
        return slice(slot // self.lanes * self.width, (slot // self.lanes + 1) * self.width)

    def locate(self, node: int, task: int) -> tuple[int, int]:
        """Return the slot that a task of a node belongs to, and its rank there."""
        return node // self.width * self.lanes + task // self.depth, node % self.width * self.depth + task % self.depth


def _cut(machine: Machine, ranks: int, wanted: int, room: int, width: int | None) -> Layout:
    width = width or -(-ranks // room)
    if ranks % width:
        counts = range(1, ranks + width * room)
        even = [count for count in counts if count % -(-count // room) == 0]
        near = [count for count in even if count < ranks][-1:] + [count for count in even if count > ranks][:1]
        raise InputError(
            f"launch.ranks={ranks} does not spread evenly over {width} nodes with room for {room} each; "
            f"use {' or '.join(map(str, near))} ranks, or a launch.nodes_per_run that divides {ranks}"
        )
    if ranks // width > room:
        raise InputError(
            f"{ranks} ranks on {counted(width, 'node')} make {ranks // width} on each, and a node has room for "
            f"{room}; raise launch.nodes_per_run"
        )
    if machine.nodes is not None and width > machine.nodes:
        raise InputError(
            f"a run of {ranks} ranks needs {width} nodes with {ranks // width} on each, and {machine.origin} has "
            f"{machine.nodes}; lower launch.ranks, or use more nodes"
        )
    lanes = min(room // (ranks // width), wanted)
    slots = wanted if machine.nodes is None else min(wanted, machine.nodes // width * lanes)
    return Layout(ranks, width, lanes, slots, room, machine.cpus_per_rank(room), machine.gpus > 0)


def plan(machine: Machine, ranks: int, wanted: int, room: int | None = None, width: int | None = None) -> Layout:
    """Lay out `wanted` runs at once, or as many as fit. A node holds `room` ranks, and a run has `width` nodes."""
    if machine.gpus and (room or 0) > machine.gpus:
        raise InputError(
            f"site.ranks_per_node={room} is more than the GPUs of a node, {machine.gpus}; a rank needs one"
        )
    if room or machine.gpus:
        return _cut(machine, ranks, wanted, room or machine.gpus, width)
    if machine.nodes is None:
        return _cut(machine, ranks, wanted, max(1, ranks // (width or ranks)), width)
    # On CPUs: the fewest ranks per node, and so the most cores per rank, that hold the most runs.
    most = max(1, machine.cpus // machine.threads_per_core) if machine.cpus else ranks * wanted
    fitting, refusal = [], None
    for room in range(1, min(most, ranks * wanted) + 1):
        try:
            fitting.append(_cut(machine, ranks, wanted, room, width))
        except InputError as error:
            refusal = error
        if fitting and fitting[-1].slots == wanted:
            break
    if not fitting:
        assert refusal is not None
        raise refusal
    return max(fitting, key=lambda layout: layout.slots)
