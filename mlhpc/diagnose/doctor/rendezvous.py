"""The doctor's rendezvous: a rank finds the others, and then leads them or answers their leader.

Rank 0 leads. It leaves its address in a shared folder, and goes on without the ranks that do not come. If it is rank 0
that is frozen, the first of the others to notice takes over. No collective is involved, since one rank can hang those.
"""

import asyncio
import contextlib
import os
import resource
import secrets
import socket
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from mlhpc.cluster.rank_env import Placement
from mlhpc.cluster.waiting import Wait
from mlhpc.diagnose.doctor.links import LONGEST, Link, Lost, Message, RankLinks, aside
from mlhpc.diagnose.doctor.options import DoctorOptions, node_name
from mlhpc.diagnose.doctor.prober import Prober
from mlhpc.errors import InputError
from mlhpc.formats import notes
from mlhpc.utils.text import counted

T = TypeVar("T")
FIRST, SUBSTITUTE = "first", "substitute"


class DoctorRendezvous:
    def __init__(self, options: DoctorOptions, place: Placement) -> None:
        self._options, self._place = options, place
        self._folder, self._prefix = options.folder, f".doctor-{place.launch_id}-"
        self._node = node_name(place, options.nodes)
        self._prober = Prober()
        self._own: list[Path] = []
        self._server: asyncio.AbstractServer | None = None
        self._self_service: asyncio.Future[bool] | None = None
        self._arrivals: list[Link] = []
        self.saw_leader = False

    def _path(self, name: object) -> Path:
        return self._folder / f"{self._prefix}{name}"

    async def _on_disk(self, work: Callable[[], T]) -> T | None:
        with contextlib.suppress(OSError):
            return await aside(work, self._options.silence)
        return None

    def _create(self, name: object, note: Message, flags: int = 0) -> bool:
        os.close(os.open(self._path(name), os.O_WRONLY | os.O_CREAT | flags, 0o600))  # a leader's holds its token
        self._own.append(self._path(name))
        return notes.write(self._path(name), note)

    def _listing(self) -> list[str]:
        """List this doctor's notes. Listing also makes NFS forget that a file was absent."""
        return [name.removeprefix(self._prefix) for name in os.listdir(self._folder) if name.startswith(self._prefix)]

    def _notice(self, terms: tuple[str, ...]) -> tuple[str, Message] | None:
        there = self._listing()
        found = ((term, notes.read(self._path(term))) for term in terms if term in there)
        return next(((term, note) for term, note in found if note), None)

    async def claim(self) -> bool:
        """Try to become the substitute for rank 0, which only one rank can."""
        return bool(await self._on_disk(lambda: self._create(SUBSTITUTE, {}, os.O_EXCL)))

    def _publish(self, term: str, address: Message) -> None:
        if term == FIRST:
            self._path(SUBSTITUTE).unlink(missing_ok=True)  # of a doctor that was killed
        if not self._create(term, address):
            raise OSError(None, "the write failed")

    async def lead(self, term: str) -> RankLinks:
        """Wait for the other ranks, for as long as `timeout.start` allows."""
        options, place, token = self._options, self._place, secrets.token_hex(16)
        peers, complete, admitting = RankLinks(place.size, options.silence), asyncio.Event(), True

        async def admit(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            self._arrivals.append(link := Link(reader, writer, options.silence))
            with contextlib.suppress(Lost):
                hello = await link.receive()
                if admitting and hello.get("token") == token and hello["rank"] not in peers.links:
                    peers.nodes |= dict.fromkeys([*hello["neighbours"], hello["rank"]], hello["node"])
                    peers.links[hello["rank"]] = link
                    if len(peers.links) >= place.size - (term == SUBSTITUTE and 0 not in peers.links):
                        complete.set()
                    return
            link.close()

        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        near, far = socket.socketpair()
        self._self_service = asyncio.ensure_future(self._serve(*await asyncio.open_connection(sock=near), token))
        await admit(*await asyncio.open_connection(sock=far, limit=LONGEST))
        if place.size == 1:
            return peers
        both = socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both else socket.AF_INET
        listener = socket.create_server(("", 0), family=family, dualstack_ipv6=both)
        self._server = await asyncio.start_server(admit, sock=listener, limit=LONGEST, backlog=4096)
        address = {"host": socket.gethostname(), "port": listener.getsockname()[1], "token": token}
        try:
            await aside(lambda: self._publish(term, address), options.patience)
        except OSError as error:
            remedy = "give the doctor out=FOLDER, one that all nodes share"
            raise InputError(f"cannot write to {self._folder}: {error.strerror}; {remedy}") from None
        wait = Wait(place, options.patience)
        while not complete.is_set() and not wait.is_over():
            wait.report(counted(place.size - len(peers.links), "other rank"))
            await asyncio.sleep(0.05)
        admitting = False
        await self.read_unreachable(peers)
        return peers

    async def read_unreachable(self, peers: RankLinks) -> None:
        """Learn of the ranks that see the folder, but cannot reach their leader."""

        def read() -> dict[int, Message]:
            ranks = [int(name) for name in self._listing() if name.isdecimal()]
            return {rank: notes.read(self._path(rank)) for rank in ranks if rank not in peers.links}

        if len(peers.links) < peers.size:
            for rank, note in (await self._on_disk(read) or {}).items():
                if note and rank < peers.size:
                    peers.nodes[rank], peers.unreachable[rank] = note["node"], note["reason"]

    async def _note_unreachable(self, reason: str) -> None:
        await self._on_disk(lambda: self._create(self._place.rank, {"node": self._node, "reason": reason}))

    async def follow(self, terms: tuple[str, ...]) -> bool:
        """Answer the leader of the first of `terms` that has one, and return its verdict."""
        options, reason = self._options, ""
        wait = Wait(self._place, options.patience)
        while not wait.is_over():
            if found := await self._on_disk(lambda: self._notice(terms)):
                self.saw_leader, address = True, found[1]
                # A laptop's own name often does not resolve.
                host = "localhost" if address["host"] == socket.gethostname() else address["host"]
                try:
                    opening = asyncio.open_connection(host, address["port"])
                    return await self._serve(*await asyncio.wait_for(opening, options.silence), address["token"])
                except (OSError, asyncio.TimeoutError) as error:
                    number = getattr(error, "errno", None) or 0
                    cause = os.strerror(number) if number > 0 else error
                    first, reason = not reason, f"cannot be reached at {host} ({str(cause) or 'no answer'})"
                    if first:
                        await self._note_unreachable(reason)
                except Lost as lost:
                    await self._note_unreachable(f"on {address['host']} {lost}")
                    raise Lost(f"on {address['host']} {lost}") from None
            wait.report("rank 0")
            await asyncio.sleep(max(0.05, self._place.size / 1000))
        raise Lost(reason or f"left no address in {self._folder} within {options.patience:g} s (timeout.start)")

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, token: str) -> bool:
        tasks = os.environ.get("SLURM_GTIDS", "") if self._place.launcher == "srun" else ""
        neighbours = [int(task) for task in tasks.split(",") if task.isdecimal()]
        with contextlib.closing(Link(reader, writer, self._options.silence)) as link:
            link.send({"token": token, "rank": self._place.rank, "node": self._node, "neighbours": neighbours})
            while "ok" not in (message := await link.receive()):
                if "clock" in message:
                    link.send({"time": time.time()})
                else:
                    link.send(await self._prober.ask(message["probe"], message["arguments"], message["seconds"]))
        return bool(message["ok"])

    async def close(self, sweep: bool = False) -> None:
        """Remove this rank's notes and, with `sweep`, those of other ranks, which may not live to do so."""

        def tidy() -> None:
            for path in map(self._path, self._listing()) if sweep else self._own:
                path.unlink(missing_ok=True)

        if self._own:
            await self._on_disk(tidy)
        if self._server is not None:
            self._server.close()
        if self._self_service is not None:
            self._self_service.cancel()
            await asyncio.gather(self._self_service, return_exceptions=True)
        for link in self._arrivals:
            link.close()
        await self._prober.close()
