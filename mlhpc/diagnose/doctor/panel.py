"""The ranks as their leader sees them. One that stops answering is noted, and the rest go on."""

import asyncio
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from mlhpc.diagnose.doctor.links import Link, Lost, Message

_PINGS = 8


@dataclass
class Panel:
    size: int
    silence: float
    nodes: dict[int, str] = field(default_factory=dict)  # of every rank whose node is known, here or not
    links: dict[int, Link] = field(default_factory=dict)  # of the ranks that still answer
    lost: dict[int, Lost] = field(default_factory=dict)  # the ranks that came and went
    unreachable: dict[int, str] = field(default_factory=dict)  # those that could not connect, and why

    @property
    def ranks(self) -> list[int]:
        return sorted(self.links)

    @property
    def absent(self) -> list[int]:
        return [rank for rank in range(self.size) if rank not in self.links and rank not in self.lost]

    def by_node(self, ranks: list[int] | None = None) -> dict[str, list[int]]:
        nodes: dict[str, list[int]] = {}
        for rank in self.ranks if ranks is None else ranks:
            nodes.setdefault(self.nodes[rank], []).append(rank)
        return nodes

    async def _exchange(self, rank: int, message: Message, seconds: float) -> Message | None:
        if (link := self.links.get(rank)) is None:
            return None
        link.send(message)
        try:
            return await asyncio.wait_for(link.receive(), seconds + 2 * self.silence)
        except asyncio.TimeoutError:
            self.lost[rank] = Lost("stopped answering", frozen=True)
        except Lost as lost:
            self.lost[rank] = lost
        self.links.pop(rank).close()
        return None

    async def ask(self, probe: str, arguments: Mapping[int, Message], seconds: float) -> dict[int, Message]:
        """Run a probe on some ranks at once. A lost rank is missing from the answers."""
        messages = {rank: {"probe": probe, "arguments": own, "seconds": seconds} for rank, own in arguments.items()}
        answers = await asyncio.gather(*(self._exchange(rank, message, seconds) for rank, message in messages.items()))
        return {rank: answer for rank, answer in zip(messages, answers, strict=True) if answer is not None}

    async def clock(self, rank: int) -> tuple[float, float] | None:
        """How far a rank's clock is ahead of this one, and by how much that may be off: half the best round trip."""
        readings = []
        for _ in range(_PINGS):
            before = time.time()
            if (answer := await self._exchange(rank, {"clock": True}, 0)) is None:
                return None
            after = time.time()
            readings.append((answer["time"] - (before + after) / 2, abs(after - before) / 2))
        return min(readings, key=lambda reading: reading[1])

    def dismiss(self, ok: bool) -> None:
        for link in self.links.values():
            link.send({"ok": ok})
