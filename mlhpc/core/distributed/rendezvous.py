"""How the ranks of one launch find each other, with no fixed port and no wait without a deadline.

Each rank makes a few requests to rank 0's store and polls one key. Only rank 0 reads what all the others wrote.
"""

import contextlib
import json
import os
import resource
import secrets
import socket
import time
from collections.abc import Iterator
from dataclasses import astuple, dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch.distributed as dist

from mlhpc.cluster.rank_env import Placement
from mlhpc.cluster.waiting import Wait
from mlhpc.core.distributed.roster import Member, Roster, Route, check_devices, name_ranks, store_address
from mlhpc.errors import InputError, RunError
from mlhpc.utils.files import write_json

_CONNECT_SECONDS = 10
_POLLS_PER_SECOND = 4000  # of all ranks together
_GLOO_INTERFACE = "GLOO_SOCKET_IFNAME"
# By given port. A script's next run uses the same one, which the last run's store may not have let go of yet.
_SERVERS: dict[int, dist.TCPStore] = {}


def find_route(host: str, port: int) -> Route:
    """Connect to a store, and return the addresses that the connection took. Raise `OSError` if it does not answer."""
    with socket.create_connection((host, port), _CONNECT_SECONDS) as connection:
        return Route(connection.getsockname()[0], connection.getpeername()[0])


@dataclass(frozen=True)
class Address:
    host: str
    port: int
    token: str  # prefixes every key, so that a stranger on a reused port is never taken for our store

    def connect(self, timeout: float) -> dist.Store:
        store = dist.TCPStore(self.host, self.port, timeout=timedelta(seconds=_CONNECT_SECONDS), wait_for_workers=False)
        store.set_timeout(timedelta(seconds=timeout))
        return dist.PrefixStore(self.token, store)


class _Connection(NamedTuple):
    address: Address
    store: dist.Store
    heartbeat_store: dist.Store
    route: Route


@dataclass(frozen=True)
class Rendezvous:
    store: dist.Store
    heartbeat_store: dist.Store  # the same store over a second connection, which a wait on the first cannot block
    roster: Roster
    own_ip: str | None = None  # at which the other ranks can reach this one


def heartbeat_key(rank: int) -> str:
    return f"heartbeat/{rank}"


def host_of(store: dist.Store, rank: int) -> str:
    return Member(*json.loads(store.get(f"member/{rank}"))[0]).host


def reachable_ip(route: Route, public: str | None) -> str:
    """Return the address at which other ranks can reach this one. `public` is that of the store's node."""
    return public if route.is_loopback and public else route.own


@contextlib.contextmanager
def gloo_bound_to(ip: str | None) -> Iterator[None]:
    """Have Gloo listen on the interface that has this address, unless the user has named one.

    By itself it takes what the host's name resolves to, which on Debian is 127.0.1.1.
    """
    interfaces = psutil.net_if_addrs().items() if ip and _GLOO_INTERFACE not in os.environ else ()
    name = next((name for name, entries in interfaces if any(entry.address == ip for entry in entries)), None)
    if name is None:
        yield
        return
    os.environ[_GLOO_INTERFACE] = name
    try:
        yield
    finally:
        del os.environ[_GLOO_INTERFACE]


def _pause(place: Placement) -> float:
    return max(0.02, place.size / _POLLS_PER_SECOND)


def _serve(place: Placement, timeout: float) -> tuple[Address, dist.Store]:
    with contextlib.suppress(ValueError, OSError):  # two connections per rank outgrow the usual 1024 files
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    host, port = place.address or (socket.gethostname(), 0)
    try:
        server = _SERVERS.get(port) or dist.TCPStore("localhost", port, is_master=True, wait_for_workers=False)
    except RuntimeError as error:
        reason = str(error).splitlines()[0]
        raise RunError(f"rank 0 cannot listen on port {port} ({reason}); choose another MASTER_PORT") from None
    server.set_timeout(timedelta(seconds=timeout))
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


def _read_address(notice: Path) -> Address | None:
    try:
        list(notice.parent.iterdir())  # makes NFS forget that the file was absent
        host, port, token = json.loads(notice.read_text())
    except (OSError, ValueError):
        return None
    # A laptop's own name often does not resolve.
    return Address("localhost" if host == socket.gethostname() else host, port, token)


def _find(place: Placement, notice: Path, wait: Wait) -> _Connection:
    problem = f"it left no address in {notice.parent}, which all ranks must share"
    while not wait.is_over():
        if address := Address(*place.address, place.launch_id) if place.address else _read_address(notice):
            problem = f"it does not answer at {address.host}:{address.port}"
            with contextlib.suppress(OSError, RuntimeError, UnicodeError):  # the last is for a malformed host name
                route = find_route(address.host, address.port)  # torch would retry a closed port, with many warnings
                store = address.connect(wait.timeout)
                if place.launcher_hosts_store or store.check(["open"]):
                    return _Connection(address, store, address.connect(wait.timeout), route)
        wait.report("rank 0")
        time.sleep(max(0.1, _pause(place)))
    raise RunError(f"rank 0 did not arrive within {wait.timeout:g} s (timeout.start): {problem}")


def _absent(store: dist.Store, size: int) -> list[int]:
    present = set(map(int, store.get("present").split()))
    return [rank for rank in range(size) if rank not in present]


def _summarise(store: Any, size: int) -> dict[str, object]:
    """Read every rank's entry, write one for each node, and return what all ranks are to know. Rank 0 calls it."""
    entries = [json.loads(entry) for entry in store.multi_get([f"member/{rank}" for rank in range(size)])]
    members = [Member(*member) for member, _ in entries]
    try:
        check_devices(members)
    except InputError as error:
        return {"refusal": str(error)}
    nodes: dict[str, list[object]] = {}
    for rank, (fields, _) in enumerate(entries):
        nodes.setdefault(members[rank].host, []).append([rank, fields])
    store.multi_set([f"node/{host}" for host in nodes], list(map(json.dumps, nodes.values())))
    return {
        "shape": [size, len(nodes), max(map(len, nodes.values())), members[0].host],
        "public": store_address(Route(*route) for _, route in entries),
    }


def _register(place: Placement, store: Any, member: Member, route: Route) -> None:
    if store.add(f"claims/{place.rank}", 1) > 1:
        raise RunError(
            f"two processes claim to be rank {place.rank}, going by {place.source}; "
            "unset those if they are inherited, and give each launch its own out and MASTER_PORT"
        )
    store.multi_set([f"member/{place.rank}", heartbeat_key(place.rank)], [json.dumps([astuple(member), route]), ""])
    store.append("present", f"{place.rank} ")


def _gather(place: Placement, store: dist.Store, member: Member, route: Route, wait: Wait) -> tuple[Roster, str]:
    """Wait for rank 0's summary. Return the roster, and the address at which the others can reach this rank."""
    _register(place, store, member, route)
    has_called = False
    while not store.check(["summary"]):
        absent = _absent(store, place.size) if place.rank == 0 else None
        if absent == []:
            store.compare_set("summary", "", json.dumps(_summarise(store, place.size)))
            break
        if wait.is_over() and not has_called:
            has_called = True
            if store.add("roll call", 1) == 1:  # one rank looks for the absent ones, on behalf of all
                names = name_ranks(_absent(store, place.size) or [0])
                failure = f"{names} of {place.size} did not arrive within {wait.timeout:g} s (timeout.start)"
                store.compare_set("summary", "", json.dumps({"failure": failure}))
                break
        wait.report(name_ranks(absent) if absent else "the other ranks")
        time.sleep(_pause(place))
    summary = json.loads(store.get("summary"))
    if "shape" not in summary:
        if place.size > 1:
            time.sleep(1 + 4 * _pause(place))  # rank 0 takes the store with it; let the others read the reason first
        raise InputError(summary["refusal"]) if "refusal" in summary else RunError(summary["failure"])
    node = {rank: Member(*fields) for rank, fields in json.loads(store.get(f"node/{member.host}"))}
    return Roster(node, *summary["shape"]), reachable_ip(route, summary["public"])


def join(place: Placement, member: Member, folder: Path, timeout: float) -> Rendezvous:
    """Wait for every rank. Where the launcher names no address, rank 0 leaves its own in the shared `folder`."""
    wait, notice = Wait(place, timeout), folder / f".address-{place.launch_id}"
    if place.size == 1:
        store: dist.Store = dist.HashStore()
        return Rendezvous(store, store, _gather(place, store, member, Route(), wait)[0])
    with contextlib.ExitStack() as stack:
        if place.rank == 0 and not place.launcher_hosts_store:
            address, store = _serve(place, timeout)
            local = Address("localhost", address.port, address.token)
            connection = _Connection(local, store, local.connect(timeout), Route())
            if place.address is None:
                stack.enter_context(_published(address, notice))
        else:
            connection = _find(place, notice, wait)
        try:
            roster, own_ip = _gather(place, connection.store, member, connection.route, wait)
        except RuntimeError:
            address = connection.address
            raise RunError(f"lost rank 0 at {address.host}:{address.port} while waiting for the others") from None
    return Rendezvous(connection.store, connection.heartbeat_store, roster, own_ip)
