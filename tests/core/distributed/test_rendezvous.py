"""The rendezvous, with threads for ranks."""

import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest import mock

import pytest
import torch.distributed as dist

from mlhpc.cluster import waiting
from mlhpc.cluster.rank_env import Placement
from mlhpc.core.distributed import rendezvous
from mlhpc.core.distributed.roster import Member, Route
from mlhpc.errors import InputError, RunError
from tests.support import cluster


def join_all(members, folder, size=None, timeout=60):
    """Each rank's rendezvous, or its error."""
    places = [Placement("srun", rank, size or len(members), "id", source="THESE") for rank in range(len(members))]
    with ThreadPoolExecutor(len(members)) as pool:
        futures = [pool.submit(rendezvous.join, *pair, folder, timeout) for pair in zip(places, members, strict=True)]
    return [future.exception() or future.result() for future in futures]


def test_a_rank_learns_its_own_node_and_the_shape_of_the_job(tmp_path):
    members = [Member(host, 1 << rank) for rank, host in enumerate("abaac")]
    rosters = [joined.roster for joined in join_all(members, tmp_path)]
    assert [list(roster.node) for roster in rosters] == [[0, 2, 3], [1], [0, 2, 3], [0, 2, 3], [4]]
    assert rosters[2].node[3] == members[3]
    assert {(r.size, r.node_count, r.ranks_per_node, r.root_host) for r in rosters} == {(5, 3, 3, "a")}


@pytest.mark.parametrize(
    ("odd", "said"),
    [
        (Member("n2", 1), "ranks 1 (on n2), 2 (on n2) found no cuda device, but 1 other"),
        (Member("n2", 1, problem="no GPU is visible"), "ranks 1 (on n2), 2 (on n2): no GPU is visible"),
    ],
)
def test_every_rank_names_the_node_without_its_gpus(odd, said, tmp_path):
    for error in join_all([Member("n1", 1, "cuda"), odd, odd], tmp_path):
        assert isinstance(error, InputError) and said in str(error)


def test_a_wait_is_announced_and_an_absent_rank_costs_each_of_the_others_a_few_requests(tmp_path, monkeypatch, capsys):
    size, shared = 48, dist.HashStore()
    stores = [mock.Mock(wraps=shared) for _ in range(size - 1)]
    monkeypatch.setattr(waiting, "_QUIET_SECONDS", 0.3)
    monkeypatch.setattr(rendezvous, "_pause", lambda place: 0.2)
    monkeypatch.setattr(rendezvous, "_find", lambda p, *_: rendezvous._Connection(None, stores[p.rank], None, Route()))
    monkeypatch.setattr(rendezvous.Address, "connect", lambda *_: None)
    monkeypatch.setattr(rendezvous, "_serve", lambda *_: (rendezvous.Address("n1", 1, ""), stores[0]))
    for error in join_all([Member("n1", 1)] * len(stores), tmp_path, size, timeout=3):
        assert isinstance(error, RunError) and "rank 47 of 48 did not arrive" in str(error)
    polls = 3 / 0.2 + 3
    assert sum(len(store.method_calls) for store in stores) < size * (polls + 6)
    said = capsys.readouterr().err
    assert "this is rank 0 of 48, going by THESE" in said and said.count("waiting up to 3 s") < len(stores)


def test_a_scripts_second_run_on_one_port_has_its_own_timeout(monkeypatch):
    monkeypatch.setattr(rendezvous, "_SERVERS", {})
    with socket.create_server(("localhost", 0)) as probe:
        port = probe.getsockname()[1]
    for seconds in (5, 70):
        rendezvous._serve(Placement("torchrun", 0, 2, str(seconds), ("localhost", port)), seconds)
        assert rendezvous._SERVERS[port].timeout == timedelta(seconds=seconds)


def test_the_users_choice_of_gloos_interface_stands(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "ib0")
    with rendezvous.gloo_bound_to("127.0.0.1"):
        assert rendezvous.os.environ["GLOO_SOCKET_IFNAME"] == "ib0"


OWN_NAME_IS_LOOPBACK = """
{ echo "127.0.1.1 $(hostname)"; grep -v " $(hostname)$" /etc/hosts; } > "hosts.$SLURM_PROCID"
exec unshare --mount sh -c 'mount --bind "hosts.$SLURM_PROCID" /etc/hosts && exec "$@"' - "$@"
"""
SUM = """
from mlhpc.core.config.settings import Settings
from mlhpc.core.distributed.world import join
with join(Settings(device="cpu")) as world:
    print(world.group.count(True), world.node_count)
"""


@pytest.mark.slow
@pytest.mark.skipif(bool(cluster.obstacle()), reason="needs the test cluster")
def test_gloo_works_between_nodes_whose_own_names_resolve_to_loopback():
    with cluster.running(2) as slurm:
        said = slurm.run("srun", "-N2", "-n2", "bash", "-c", OWN_NAME_IS_LOOPBACK, "-", sys.executable, "-c", SUM)
    assert said.split() == ["2"] * 4
