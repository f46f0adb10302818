"""How the ranks of one launch find each other, with no fixed port and no wait without a deadline."""

import contextlib
import json
import resource
import secrets
import socket
import time
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from mlhpc.cluster.cpus import Member, this_member
from mlhpc.cluster.rank_env import Placement
from mlhpc.errors import InputError, RunError
from mlhpc.utils.files import write_json

_CONNECT_SECONDS = 10
# By given port. A script's next run uses the same one, which the last run's store may not have let go of yet.
_SERVERS: dict[int, dist.TCPStore] = {}


@dataclass(frozen=True)
class Address:
    host: str
    port: int
    token: str  # prefixes every key, so that a stranger on a reused port is never taken for our store

    def connect(self, timeout: float) -> dist.Store:
        # torch would retry a closed port itself, with a page of warnings each time.
        socket.create_connection((self.host, self.port), _CONNECT_SECONDS).close()
        store = dist.TCPStore(self.host, self.port, timeout=timedelta(seconds=_CONNECT_SECONDS), wait_for_workers=False)
        store.set_timeout(timedelta(seconds=timeout))
        return dist.PrefixStore(self.token, store)


@dataclass(frozen=True)
class Rendezvous:
    address: Address
    store: dist.Store
    members: list[Member]  # by rank


def name_ranks(ranks: Sequence[int], members: Sequence[Member] = ()) -> str:
    named = [f"{rank} (on {members[rank].host})" if members else str(rank) for rank in ranks[:8]]
    more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    return f"rank{'s' if len(ranks) > 1 else ''} {', '.join(named)}{more}"


def _serve(place: Placement, timeout: float) -> tuple[Address, dist.Store]:
    with contextlib.suppress(ValueError, OSError):  # two connections per rank outgrow the usual 1024 files
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    host, port = place.address or (socket.gethostname(), 0)
    try:
        server = _SERVERS.get(port) or dist.TCPStore(
            "localhost", port, is_master=True, wait_for_workers=False, timeout=timedelta(seconds=timeout)
        )
    except RuntimeError as error:
        reason = str(error).splitlines()[0]
        raise RunError(f"rank 0 cannot listen on port {port} ({reason}); choose another MASTER_PORT") from None
    if port:
        _SERVERS[port] = server
    address = Address(host, server.port, place.launch_id if place.address else secrets.token_hex(8))
    store = dist.PrefixStore(address.token, server)
    store.set("open", "")
    return address, store


@contextlib.contextmanager
def _published(address: Address, notice: Path) -> Iterator[None]:
    folder, existed = notice.parent, notice.parent.exists()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        write_json(notice, astuple(address))
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}; choose an out that all ranks share") from None
    try:
        yield
    finally:
        notice.unlink(missing_ok=True)
        if not existed and folder.name != "runs":  # other launches may be about to use that one
            with contextlib.suppress(OSError):
                folder.rmdir()


def _find(place: Placement, notice: Path, timeout: float, deadline: float) -> tuple[Address, dist.Store]:
    problem = ""
    while time.monotonic() < deadline:
        if place.address:
            address = Address(*place.address, place.launch_id)
        else:
            try:
                list(notice.parent.iterdir())  # makes NFS forget that the file was absent
                host, port, token = json.loads(notice.read_text())
            except (OSError, ValueError):
                problem = f"it left no address in {notice.parent}, which all ranks must share"
                time.sleep(0.1)
                continue
            # A laptop's own name often does not resolve.
            address = Address("localhost" if host == socket.gethostname() else host, port, token)
        problem = f"it does not answer at {address.host}:{address.port}"
        with contextlib.suppress(OSError, RuntimeError):
            store = address.connect(timeout)
            if place.launcher_hosts_store or store.check(["open"]):
                return address, store
        time.sleep(0.2)
    raise RunError(f"rank 0 did not arrive within {timeout:g} s (timeout.start): {problem}")


def _gather(place: Placement, store: dist.Store, timeout: float, deadline: float) -> list[Member]:
    if store.add(f"seat/{place.rank}", 1) > 1:
        raise RunError(f"two processes claim to be rank {place.rank}; give each launch its own out and MASTER_PORT")
    store.set(f"member/{place.rank}", json.dumps(astuple(this_member())))
    store.add("arrived", 1)
    pause = max(0.02, place.size / 4000)
    while not store.check(["roster"]):
        if place.rank == 0 and store.add("arrived", 0) == place.size:
            members = [json.loads(store.get(f"member/{rank}")) for rank in range(place.size)]
            store.compare_set("roster", "", json.dumps({"members": members}))
        elif time.monotonic() > deadline:
            absent = [rank for rank in range(place.size) if not store.check([f"member/{rank}"])]
            store.compare_set("roster", "", json.dumps({"absent": absent or [0]}))
        else:
            time.sleep(pause)
    roster = json.loads(store.get("roster"))
    if "absent" in roster:
        time.sleep(1 + 4 * pause)  # rank 0 takes the store with it; let the others read the list first
        raise RunError(
            f"{name_ranks(roster['absent'])} of {place.size} did not arrive within {timeout:g} s (timeout.start)"
        )
    return [Member(*member) for member in roster["members"]]


def join(place: Placement, folder: Path, timeout: float) -> Rendezvous:
    """Wait for every rank. Where the launcher names no address, rank 0 leaves its own in the shared `folder`."""
    deadline, notice = time.monotonic() + timeout, folder / f".address-{place.launch_id}"
    with contextlib.ExitStack() as stack:
        if place.rank == 0 and not place.launcher_hosts_store:
            address, store = _serve(place, timeout)
            if place.address is None:
                stack.enter_context(_published(address, notice))
            address = Address("localhost", address.port, address.token)
        else:
            address, store = _find(place, notice, timeout, deadline)
        try:
            return Rendezvous(address, store, _gather(place, store, timeout, deadline))
        except RuntimeError:
            raise RunError(f"lost rank 0 at {address.host}:{address.port} while waiting for the others") from None
