"""What all checks share: the findings, and how to say which ranks and nodes they concern."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mlhpc.cluster.rank_env import Placement
from mlhpc.diagnose.doctor.examination import Answers, Findings, good
from mlhpc.diagnose.doctor.panel import Panel
from mlhpc.diagnose.doctor.plan import Plan

OK, SKIP, WARN, FAIL = STATUSES = "ok", "skip", "warn", "fail"
LEAVE_OUT = "leave the node out, and tell the site"


@dataclass(frozen=True)
class Remark:
    """A check is the worst of its remarks."""

    status: str
    detail: str
    remedy: str = ""
    exclude: Sequence[str] = ()


Remarks = Iterator[Remark]


def few(names: Iterable[object]) -> str:
    unique = list(map(str, dict.fromkeys(names)))
    return ", ".join(unique[:8]) + (f" and {len(unique) - 8} more" if len(unique) > 8 else "")


def grouped(values: Mapping[int, Any]) -> dict[Any, list[int]]:
    """The ranks that have each value, the commonest first."""
    groups: dict[Any, list[int]] = {}
    for rank, value in values.items():
        groups.setdefault(value, []).append(rank)
    return dict(sorted(groups.items(), key=lambda group: -len(group[1])))


def span(values: Iterable[float], form: str = "g") -> str:
    ordered = sorted(values)
    return " to ".join(dict.fromkeys(format(value, form) for value in (ordered[0], ordered[-1])))


class Case:
    """All that the checks go by."""

    def __init__(self, plan: Plan, place: Placement, panel: Panel, found: Findings) -> None:
        self.plan, self.place, self.panel, self.found = plan, place, panel, found
        self.facts, self.devices = good(found.facts), good(found.devices)
        self.node_count = len(panel.by_node(sorted({*panel.links, *panel.lost})))

    def nodes(self, ranks: Iterable[int]) -> list[str]:
        return list(dict.fromkeys(self.panel.nodes[rank] for rank in ranks if rank in self.panel.nodes))

    def where(self, ranks: Sequence[int]) -> str:
        nodes = self.nodes(ranks)
        return f"rank{'s' * (len(ranks) > 1)} {few(ranks)}{f' on {few(nodes)}' if nodes else ''}"

    def some(self, ranks: Iterable[int]) -> list[str]:
        """The nodes to leave out for a fault, which is not theirs if all have it."""
        nodes = self.nodes(ranks)
        return nodes if len(nodes) < self.node_count else []

    def errors(self, answers: Answers, what: str, remedy: str, status: str = FAIL) -> Remarks:
        failed = {rank: answer["error"] for rank, answer in answers.items() if "error" in answer}
        for error, ranks in list(grouped(failed).items())[:4]:
            yield Remark(status, f"{what} on {few(self.nodes(ranks))}: {error}", remedy, self.some(failed))

    def differences(self, name: str, values: Mapping[int, Any], status: str, remedy: str) -> Remarks:
        groups = grouped(values)
        if len(groups) > 1:
            usual, *others = groups.values()
            odd = self.some(rank for ranks in others for rank in ranks) if 2 * len(usual) > len(values) else []
            kinds = (f"{value} on {few(self.nodes(ranks))}" for value, ranks in list(groups.items())[:4])
            yield Remark(status, f"{name} differs: {', but '.join(kinds)}", remedy, odd)
