"""What the ranks tell rank 0 at the rendezvous, and what each learns in return."""

import ipaddress
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from mlhpc.errors import InputError

_MOST_NAMED = 8


class Route(NamedTuple):
    """The IP addresses at the two ends of a rank's connection to the store."""

    own: str = "127.0.0.1"
    store: str = "127.0.0.1"

    @property
    def is_loopback(self) -> bool:
        return ipaddress.ip_address(self.own).is_loopback


def store_address(routes: Iterable[Route]) -> str | None:
    """Return the address at which other nodes reach the store, or None if all ranks are on its node."""
    return next((route.store for route in routes if not route.is_loopback), None)


@dataclass(frozen=True)
class Member:
    """One rank's account of itself. Sets of CPUs are bit masks."""

    host: str
    cores: int  # the physical cores that it may run on
    device: str = "cpu"
    gpu_cpus: list[int] = field(default_factory=list)  # for each GPU that it sees, the CPUs near it; 0 if unknown
    problem: str = ""  # why it cannot compute as the settings ask


@dataclass(frozen=True)
class Roster:
    """What one rank knows of the others. It does not grow with their number."""

    node: dict[int, Member]  # by rank: those on this rank's node
    size: int
    node_count: int
    ranks_per_node: int  # on the node that has the most
    root_host: str


def name_ranks(ranks: Sequence[int], host_of: Callable[[int], str] | None = None) -> str:
    named = [f"{rank} (on {host_of(rank)})" if host_of else str(rank) for rank in ranks[:_MOST_NAMED]]
    more = f" and {len(ranks) - _MOST_NAMED} more" if len(ranks) > _MOST_NAMED else ""
    return f"rank{'s' if len(ranks) > 1 else ''} {', '.join(named)}{more}"


def check_devices(members: Sequence[Member]) -> None:
    """Refuse ranks that could not form one process group, and name their hosts."""

    def name(ranks: list[int]) -> str:
        return name_ranks(ranks, lambda rank: members[rank].host)

    if problem := next((member.problem for member in members if member.problem), None):
        ranks = [rank for rank, member in enumerate(members) if member.problem == problem]
        raise InputError(problem if len(ranks) == len(members) else f"{name(ranks)}: {problem}")
    kinds = Counter(member.device for member in members)
    if len(kinds) > 1:
        usual = next(kind for kind, _ in kinds.most_common() if kind != "cpu")
        others = [rank for rank, member in enumerate(members) if member.device != usual]
        raise InputError(
            f"{name(others)} found no {usual} device, but {kinds[usual]} other rank(s) did; "
            "leave out the nodes without working GPUs, or set device=cpu"
        )
