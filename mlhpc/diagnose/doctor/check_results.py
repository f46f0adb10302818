"""What all checks share: the probes' answers, and how to say which ranks and nodes they concern."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mlhpc.cluster.rank_env import Placement
from mlhpc.diagnose.doctor.examination import Answers, ProbeAnswers, good
from mlhpc.diagnose.doctor.links import RankLinks
from mlhpc.diagnose.doctor.options import DoctorOptions

OK, SKIP, WARN, FAIL = STATUSES = "ok", "skip", "warn", "fail"
LEAVE_OUT = "leave the node out, and tell the site"


@dataclass(frozen=True)
class CheckResult:
    """One result of a check. The check's status is that of its worst result."""

    status: str
    detail: str
    remedy: str = ""
    exclude: Sequence[str] = ()


CheckResults = Iterator[CheckResult]


def few(names: Iterable[object]) -> str:
    unique = list(map(str, dict.fromkeys(names)))
    return ", ".join(unique[:8]) + (f" and {len(unique) - 8} more" if len(unique) > 8 else "")


def name_ranks(ranks: Sequence[int], nodes: Sequence[str]) -> str:
    named = f"ranks {few(ranks)}" if len(ranks) > 1 else f"rank {few(ranks)}"
    return f"{named} on {few(nodes)}" if nodes else named


def grouped(values: Mapping[int, Any]) -> dict[Any, list[int]]:
    """Return the ranks that have each value, the commonest first."""
    groups: dict[Any, list[int]] = {}
    for rank, value in values.items():
        groups.setdefault(value, []).append(rank)
    return dict(sorted(groups.items(), key=lambda group: -len(group[1])))


def span(values: Iterable[float], form: str = "g") -> str:
    ordered = sorted(values)
    return " to ".join(dict.fromkeys(format(value, form) for value in (ordered[0], ordered[-1])))


class Evidence:
    """All the measurements that the checks are based on."""

    def __init__(self, options: DoctorOptions, place: Placement, peers: RankLinks, found: ProbeAnswers) -> None:
        self.options, self.place, self.peers, self.found = options, place, peers, found
        self.facts, self.devices = good(found.facts), good(found.devices)
        self.node_count = len(peers.by_node(sorted({*peers.links, *peers.lost})))

    def nodes(self, ranks: Iterable[int]) -> list[str]:
        return list(dict.fromkeys(self.peers.nodes[rank] for rank in ranks if rank in self.peers.nodes))

    def where(self, ranks: Sequence[int]) -> str:
        return name_ranks(ranks, self.nodes(ranks))

    def some(self, ranks: Iterable[int]) -> list[str]:
        """Return the nodes to leave out for a fault, or none if all nodes have it."""
        nodes = self.nodes(ranks)
        return nodes if len(nodes) < self.node_count else []

    def errors(self, answers: Answers, what: str, remedy: str, status: str = FAIL) -> CheckResults:
        failed = {rank: answer["error"] for rank, answer in answers.items() if "error" in answer}
        for error, ranks in list(grouped(failed).items())[:4]:
            yield CheckResult(status, f"{what} on {few(self.nodes(ranks))}: {error}", remedy, self.some(failed))

    def differences(self, name: str, values: Mapping[int, Any], status: str, remedy: str) -> CheckResults:
        groups = grouped(values)
        if len(groups) > 1:
            usual, *others = groups.values()
            odd = self.some(rank for ranks in others for rank in ranks) if 2 * len(usual) > len(values) else []
            kinds = (f"{value} on {few(self.nodes(ranks))}" for value, ranks in list(groups.items())[:4])
            yield CheckResult(status, f"{name} differs: {', but '.join(kinds)}", remedy, odd)
