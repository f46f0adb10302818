"""Connections between the doctor's ranks, on which a frozen peer shows as silence."""

import asyncio
import contextlib
import json
import threading
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")
Message = dict[str, Any]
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
