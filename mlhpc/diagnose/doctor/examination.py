"""What the leader has the ranks measure, and in which order. Whatever looks slow is measured again before it counts."""

import asyncio
import os
import statistics
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from mlhpc.cluster import cpus
from mlhpc.cluster.rank_env import CORES_VARIABLE, MPI_LAUNCHERS, Placement
from mlhpc.core.config.settings import GPU_BACKENDS
from mlhpc.diagnose.doctor.links import Message, RankLinks
from mlhpc.diagnose.doctor.options import DoctorOptions

Answers = dict[int, Message]  # by rank
SLOW = 0.7  # of the usual rate of computing
SLOW_LINK = 0.25  # of the usual bandwidth; a far switch may well cost half
_RETESTS = 3
_CLOCKS_AT_ONCE = 16  # more would lengthen each other's round trips


@dataclass
class ProbeAnswers:
    facts: Answers = field(default_factory=dict)
    clocks: dict[str, tuple[float, float]] = field(default_factory=dict)  # by node: (offset, uncertainty)
    folders: dict[str, Answers] = field(default_factory=dict)  # out, data, scratch, memory
    devices: Answers = field(default_factory=dict)
    compute: Answers = field(default_factory=dict)
    slow: dict[int, tuple[float, bool]] = field(default_factory=dict)  # (best ratio to its peers, beyond chance)
    links: dict[str, Message] = field(default_factory=dict)  # each node's best all-reduce with one other
    all_reduce: Message = field(default_factory=dict)
    mpi: Answers = field(default_factory=dict)


def good(answers: Mapping[int, Message]) -> Answers:
    return {rank: answer for rank, answer in answers.items() if "error" not in answer}


def shares(facts: Answers, ranks: Sequence[int]) -> dict[int, int]:
    """Return the cores that training would give each of a node's ranks."""
    masks = [facts[rank]["cores"] for rank in ranks]
    return {rank: cpus.share(facts[rank]["cores"], masks, facts[rank]["quota"]) for rank in ranks}


def beyond_chance(own: Message, peer: Message, apart: bool) -> bool:
    """Tell whether a test is too slow to be scheduling noise. `apart` means that the two share no hardware."""
    ratio = own["flops"] / peer["flops"]
    if ratio * peer["share"] < 0.5 * own["share"]:  # slow even for the time that it was given
        return True
    return ratio < (1 / 3 if peer["share"] < 0.9 else SLOW if apart else 0.45)


def pairings(nodes: Sequence[str], turn: int) -> list[tuple[str, str]]:
    """Return one round of a round robin, in which no two nodes are paired twice."""
    ring: list[str | None] = [*nodes, None] if len(nodes) % 2 else list(nodes)
    shift = turn % (len(ring) - 1)
    ring = [ring[0], *ring[1 + shift :], *ring[1 : 1 + shift]]
    pairs = zip(ring[: len(ring) // 2], reversed(ring), strict=False)
    return [(first, second) for first, second in pairs if first is not None and second is not None]


def weak_links(links: Mapping[str, Message]) -> list[str]:
    """Return the nodes that did badly with every partner, or none if all did."""
    rates = {node: link.get("bytes_per_second", 0.0) for node, link in links.items()}
    usual = statistics.median_high(rates.values()) if rates else 0
    return [node for node, rate in rates.items() if rate < SLOW_LINK * usual]


class Examination:
    def __init__(self, options: DoctorOptions, place: Placement, peers: RankLinks) -> None:
        self._options, self._place, self._peers = options, place, peers
        self._found = ProbeAnswers()
        self._work: Answers = {}  # the arguments of each rank's compute test
        self._groups = 0
        self._most = 2**20 if options.quick else 2**23  # numbers in an all-reduce

    async def _ask(self, probe: str, ranks: Iterable[int], **arguments: object) -> Answers:
        return await self._peers.ask(probe, dict.fromkeys(ranks, arguments), self._options.probe_seconds)

    async def run(self) -> ProbeAnswers:
        found, peers = self._found, self._peers
        await self._clocks()
        found.facts = await self._ask("node.facts", peers.ranks)
        await self._folders()
        found.devices = await self._ask("torch.devices", good(found.facts), wanted=self._options.settings.device)
        await self._compute()
        if self._options.settings.backend != "mpi":
            await self._network()
        await self._mpi()  # last: a launcher may take offence at it, and end the ranks
        return found

    async def _clocks(self) -> None:
        firsts = [(node, ranks[0]) for node, ranks in self._peers.by_node().items()]
        for start in range(0, len(firsts), _CLOCKS_AT_ONCE):
            some = dict(firsts[start : start + _CLOCKS_AT_ONCE])
            readings = await asyncio.gather(*map(self._peers.clock, some.values()))
            self._found.clocks |= {node: reading for node, reading in zip(some, readings, strict=True) if reading}

    async def _folders(self) -> None:
        data, folders = self._options.settings.data, self._found.folders
        firsts = [ranks[0] for ranks in self._peers.by_node().values()]
        folders["out"] = await self._ask("node.writing", firsts, folder=str(self._options.folder))
        if data.dir:
            folders["data"] = await self._ask("node.reading", firsts, folder=str(data.dir))
        folders["scratch"] = await self._ask("node.staging", firsts, folder=data.stage_dir and str(data.stage_dir))
        if os.path.isdir("/dev/shm"):
            folders["memory"] = await self._ask("node.writing", firsts, folder="/dev/shm")

    def _share_out(self) -> None:
        """Give each rank the cores that it would train on, or its part of the GPUs that it sees, to test."""
        found, seconds = self._found, 0.3 if self._options.quick else 1.0
        for ranks in self._peers.by_node(sorted(good(found.devices))).values():
            threads = shares(found.facts, ranks)
            for position, rank in enumerate(ranks):
                count = len(found.devices[rank]["gpus"])
                gpus = list(range(position % count, count, len(ranks))) if count else []
                own = self._options.settings.threads or min(threads[rank], int(os.environ.get(CORES_VARIABLE, 2**16)))
                self._work[rank] = {"gpus": gpus, "threads": own, "seconds": seconds}

    async def _multiply(self, ranks: Iterable[int]) -> Answers:
        answers = await self._peers.ask(
            "torch.compute", {rank: self._work[rank] for rank in ranks}, self._options.probe_seconds
        )
        for rank, answer in answers.items():
            kept = self._found.compute.setdefault(rank, answer)
            if "error" in answer or not answer["correct"] or (kept.get("correct") and answer["flops"] > kept["flops"]):
                self._found.compute[rank] = answer  # a fault stays, and otherwise the best
        return good(answers)

    async def _in_turn(self, ranks: Iterable[int]) -> Answers:
        """Test one rank of a machine at a time, so that none is slowed by another's test."""
        turns: dict[int, list[int]] = {}
        taken: Counter[str] = Counter()
        for rank in sorted(ranks):
            machine = self._found.facts[rank]["machine"]
            turns.setdefault(taken[machine], []).append(rank)
            taken[machine] += 1
        return {rank: answer for turn in turns.values() for rank, answer in (await self._multiply(turn)).items()}

    async def _compute(self) -> None:
        self._share_out()
        answers, kinds = await self._multiply(self._work), dict[str, list[int]]()
        for rank in sorted(answers, key=lambda rank: answers[rank]["flops"]):
            devices = self._found.devices[rank]
            kinds.setdefault(devices["gpus"][0]["name"] if devices["gpus"] else devices["processor"], []).append(rank)
        peers = {rank: ranks[len(ranks) // 2] for ranks in kinds.values() for rank in ranks}  # the median of its kind
        slow = dict.fromkeys(peers, (0.0, True))
        for retest in range(_RETESTS + 1):
            if retest:
                answers = await self._in_turn({*slow, *(peers[rank] for rank in slow)})
            compared, slow = slow, {}
            for rank, (best, sure) in compared.items():
                own, peer = answers.get(rank), answers.get(peers[rank])
                if own and peer and own["flops"] < SLOW * peer["flops"]:
                    machines = {self._found.facts[each]["machine"] for each in (rank, peers[rank])}
                    sure &= not retest or beyond_chance(own, peer, len(machines) > 1 or bool(self._work[rank]["gpus"]))
                    slow[rank] = max(best, own["flops"] / peer["flops"]), sure
        self._found.slow = slow

    async def _all_reduce(self, groups: Sequence[Sequence[int]]) -> list[Message]:
        """Time an all-reduce in each group at once. A group that loses a rank gives an empty answer."""
        backend, seconds = self._options.settings.backend, self._options.probe_seconds / 2
        stores, arguments = await self._ask("torch.open_store", [group[0] for group in groups]), {}
        for group in groups:
            self._groups += 1
            on_gpus = backend != "gloo" and all(self._work[rank]["gpus"] for rank in group)
            if "port" in stores.get(group[0], {}) and all(rank in self._peers.links for rank in group):
                shared = {**stores[group[0]], "name": str(self._groups), "size": len(group), "most": self._most}
                kind = self._found.devices[group[0]]["type"] if on_gpus else "cpu"
                shared |= {"backend": GPU_BACKENDS.get(kind, "gloo"), "seconds": seconds}
                for position, rank in enumerate(group):
                    arguments[rank] = {
                        **shared,
                        "rank": position,
                        "gpu": self._work[rank]["gpus"][0] if on_gpus else None,
                    }
        answers, outcomes = await self._peers.ask("torch.all_reduce", arguments, self._options.probe_seconds), []
        for group in groups:
            own = [answers.get(rank, stores.get(group[0], {})) for rank in group]
            worst = min(own, key=lambda answer: answer.get("bytes_per_second", 0))
            used = arguments.get(group[0], {}).get("backend")
            intact = all(rank in self._peers.links for rank in group)
            outcomes.append({**worst, "backend": used, "ranks": len(group)} if intact else {})
        return outcomes

    def _sound(self) -> list[int]:
        return sorted(self._peers.links.keys() & good(self._found.compute))

    async def _network(self) -> None:
        links = self._found.links
        rounds = 3 if len(self._peers.by_node(self._sound())) == 3 else 2  # or one node could be in every pair
        for turn in range(rounds + _RETESTS):
            nodes = self._peers.by_node(self._sound())
            if len(nodes) < 3:  # of two nodes, neither can be blamed
                break
            pairs = pairings(list(nodes), turn)
            if turn >= rounds:
                weak = [node for node in weak_links(links) if node in nodes]
                sound = [node for node in nodes if node not in weak]
                pairs = list(zip(sound[turn % len(sound) :] + sound, weak[: len(sound)], strict=False)) if sound else []
                if turn > rounds and all("error" in links[node] for node in weak):
                    break  # each further try would only wait out its deadline
            outcomes = await self._all_reduce([[nodes[node][0] for node in pair] for pair in pairs])
            for pair, outcome in zip(pairs, outcomes, strict=True):
                for node in pair if outcome else ():
                    links[node] = max(
                        links.get(node, outcome), outcome, key=lambda link: link.get("bytes_per_second", 0)
                    )
        weak = weak_links(links)
        for _ in range(2):  # once more if a rank is lost meanwhile
            ranks = [rank for rank in self._sound() if self._peers.nodes[rank] not in weak]
            if len(ranks) > 1 and not self._found.all_reduce:
                self._found.all_reduce = (await self._all_reduce([ranks]))[0]

    async def _mpi(self) -> None:
        peers, facts, needed = self._peers, good(self._found.facts), self._options.settings.backend == "mpi"
        if not needed and (self._options.quick or not all("mpi4py" in own["versions"] for own in facts.values())):
            return
        if peers.size == 1:
            self._found.mpi = await self._ask("node.mpi_library", peers.ranks)
        elif len(peers.links) == peers.size and self._place.launcher in MPI_LAUNCHERS:  # MPI waits for every rank
            self._found.mpi = await self._ask("node.mpi_world", peers.ranks, most=self._most if needed else 0)
            if sums := [answer["sums"] for answer in self._found.mpi.values() if "sums" in answer]:
                worst = min(sums, key=lambda answer: answer.get("bytes_per_second", 0))
                self._found.all_reduce = {**worst, "backend": "mpi", "ranks": len(sums)}
