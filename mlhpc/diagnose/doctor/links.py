"""Connections between the doctor's ranks, on which a frozen peer shows as silence."""

import asyncio
import contextlib
import json
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

T = TypeVar("T")
Message = dict[str, Any]
_PINGS = 8
LONGEST = 2**24  # bytes of a message


class Lost(Exception):
    """The peer is gone. The message completes a sentence that begins with its name."""

    def __init__(self, reason: str, frozen: bool = False) -> None:
        super().__init__(reason)
        self.frozen = frozen


class Link:
    """A line of JSON is a message, and an empty line a heartbeat."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, silence: float) -> None:
        self._reader, self._writer, self._silence = reader, writer, silence
        self._beating = asyncio.ensure_future(self._beat())

    async def _beat(self) -> None:
        while not self._writer.is_closing():
            self._writer.write(b"\n")
            await asyncio.sleep(self._silence / 5)

    def send(self, message: Message) -> None:
        if not self._writer.is_closing():
            self._writer.write(json.dumps(message).encode() + b"\n")

    async def receive(self) -> Message:
        try:
            while (line := await asyncio.wait_for(self._reader.readline(), self._silence)) == b"\n":
                pass
            message = json.loads(line)
        except asyncio.TimeoutError:
            raise Lost(f"gave no sign of life for {self._silence:g} s (timeout.silence)", frozen=True) from None
        except (OSError, ValueError, RecursionError):
            message = None
        if not isinstance(message, dict):
            raise Lost("died, or its connection broke")
        return message

    def close(self) -> None:
        self._beating.cancel()
        self._writer.close()


async def aside(work: Callable[[], T], seconds: float) -> T:
    """Do what a dead file server could block for good, in a thread that nothing waits for."""
    loop = asyncio.get_running_loop()
    outcome: asyncio.Future[T] = loop.create_future()

    def settle(setter: Callable[[Any], None], value: Any) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has ended
            loop.call_soon_threadsafe(lambda: None if outcome.done() else setter(value))

    def run() -> None:
        try:
            settle(outcome.set_result, work())
        except Exception as error:
            settle(outcome.set_exception, error)

    threading.Thread(target=run, daemon=True).start()
    try:
        return await asyncio.wait_for(outcome, seconds)
    except asyncio.TimeoutError:
        raise OSError(None, f"no answer within {seconds:g} s") from None


@dataclass
class RankLinks:
    """The ranks as their leader sees them. One that stops answering is noted, and the rest go on."""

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

    async def _request(self, rank: int, message: Message, seconds: float) -> Message | None:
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
        answers = await asyncio.gather(*(self._request(rank, message, seconds) for rank, message in messages.items()))
        return {rank: answer for rank, answer in zip(messages, answers, strict=True) if answer is not None}

    async def clock(self, rank: int) -> tuple[float, float] | None:
        """Return how far a rank's clock is ahead of this one, and the uncertainty: half the best round trip."""
        readings = []
        for _ in range(_PINGS):
            before = time.time()
            if (answer := await self._request(rank, {"clock": True}, 0)) is None:
                return None
            after = time.time()
            readings.append((answer["time"] - (before + after) / 2, abs(after - before) / 2))
        return min(readings, key=lambda reading: reading[1])

    def dismiss(self, ok: bool) -> None:
        for link in self.links.values():
            link.send({"ok": ok})
