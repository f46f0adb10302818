"""The doctor on real launchers with planted faults, and its judgement on synthetic machines."""

import asyncio
import itertools
import json
import random
import re
import socket
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlhpc.cluster.rank_env import Placement
from mlhpc.core.config.settings import Settings
from mlhpc.diagnose.doctor.examination import Examination, pairings
from mlhpc.diagnose.doctor.links import RankLinks
from mlhpc.diagnose.doctor.options import DoctorOptions, absent_nodes, node_name
from mlhpc.diagnose.doctor.prober import Prober
from mlhpc.diagnose.doctor.report import conclude
from mlhpc.diagnose.doctor.starting import examine
from mlhpc.errors import InputError
from mlhpc.launch.supervisor.health import report_in
from tests.support import cluster as clusters
from tests.support.commands import MLHPC, mlhpc

MPIEXEC = Path(sys.executable).with_name("mpiexec")
needs_mpich = pytest.mark.skipif(not MPIEXEC.exists(), reason="needs the mpich wheel")

# Runs at the start of every interpreter.
FAULTS = """
import os, sys, time
node, probing = os.environ.get("SLURMD_NODENAME"), "mlhpc.diagnose.doctor.prober" in sys.orig_argv
if node == "n1":
    true_time = time.time
    time.time = lambda: true_time() + 30
if node == "n2" and probing:
    import torch
    true_mm = torch.mm
    def mm(*factors, **options):
        product = true_mm(*factors, **options)
        product[5, 7] += 1
        return product
    torch.mm = mm
"""
# Spares the tests that do not need torch its import, and freezes a rank once the examination is under way.
BROKEN_TORCH = """
import os, signal
if os.environ["PMI_RANK"] == os.environ["FREEZE"]:
    os.kill(os.getppid(), signal.SIGSTOP)
raise ImportError("libcudart.so: no such file")
"""


@pytest.fixture(autouse=True)
def _outside_any_job(monkeypatch):
    for name in ("SLURM_JOB_ID", "SLURM_JOB_NODELIST", "SLURM_STEP_NODELIST"):
        monkeypatch.delenv(name, raising=False)


def checks(report):
    assert all(check["remedy"] for check in report["checks"] if check["status"] in ("warn", "fail"))
    return {check["name"]: check for check in report["checks"]}


def failed(report):
    return {name for name, check in checks(report).items() if check["status"] == "fail"}


@pytest.mark.slow
def test_in_an_allocation_it_names_a_wrong_clock_wrong_arithmetic_and_a_slow_link(tmp_path):
    if obstacle := clusters.obstacle():
        pytest.skip(obstacle)
    (tmp_path / "sitecustomize.py").write_text(FAULTS)
    with clusters.running(3) as cluster:
        limit = ["tc", "qdisc", "add", "dev", "eth0", "root", "tbf", "rate", "10mbit", "burst", "32kb", "latency", "1s"]
        cluster.run("env", "PATH=/usr/sbin:/sbin:/usr/bin:/bin", "ip", "netns", "exec", "n3", *limit)
        start = [*cluster.login, "salloc", "--quiet", "--nodes=3", *MLHPC]
        words = ["doctor", "--quick", "--json", f"out={tmp_path}/later", f"site.env.PYTHONPATH={tmp_path}"]
        report = json.loads(mlhpc(*words, launcher=start, status=1).stdout)
    found = checks(report)
    assert failed(report) == {"clocks", "compute", "all_reduce"}, (found["all_reduce"], report["nodes"])
    assert "n1 by +30 s" in found["clocks"]["detail"]
    assert "wrong results from rank 1 on n2" in found["compute"]["detail"]
    assert "n3 reaches" in found["all_reduce"]["detail"]
    assert report["exclude"] == ["n1", "n2", "n3"]
    assert report["clock_skew_seconds"] == pytest.approx(30, abs=1)
    assert not list(tmp_path.glob(".doctor*")) and not (tmp_path / "later").exists()


@needs_mpich
def test_a_healthy_machine_passes_through_the_mpiexec_of_its_site(tmp_path):
    site = ["site=mpi", f"site.mpiexec={MPIEXEC}", "site.ranks_per_node=2", "backend=mpi", "device=cpu"]
    report = json.loads(mlhpc("doctor", "--quick", "--json", *site, cwd=tmp_path).stdout)
    assert (report["ok"], report["exclude"], report["ranks"], report["clock_skew_seconds"]) == (True, [], 2, 0)
    assert checks(report)["mpi"]["status"] == "ok"
    assert checks(report)["all_reduce"]["detail"].startswith("mpi sums")
    assert not list(tmp_path.iterdir())


@needs_mpich
def test_under_mpiexec_every_rank_takes_leave_of_the_launcher(tmp_path):
    said = mlhpc("doctor", "--quick", "backend=mpi", launcher=[MPIEXEC, "-verbose", "-n", 2, *MLHPC], cwd=tmp_path)
    assert "ready" in said.stdout and len(re.findall(r"downstream \S+\s+cmd=finalize", said.stdout)) == 2


@needs_mpich
@pytest.mark.parametrize("frozen", [0, 2])
def test_a_frozen_rank_is_named_and_the_launcher_returns(tmp_path, frozen):
    (tmp_path / "torch.py").write_text(BROKEN_TORCH)
    environment = {"PYTHONPATH": str(tmp_path), "FREEZE": str(frozen)}
    words = ["doctor", "--quick", "--json", "timeout.silence=3"]
    done = mlhpc(*words, launcher=[MPIEXEC, "-n", 3, *MLHPC], env=environment, cwd=tmp_path, status=1, timeout=100)
    report = json.loads(done.stdout)
    assert failed(report) == {"ranks", "devices"}
    assert f"rank {frozen}" in checks(report)["ranks"]["detail"]
    assert "libcudart.so" in checks(report)["devices"]["detail"]
    assert not list(tmp_path.glob(".doctor*"))


def test_a_probe_that_hangs_is_given_up_and_the_next_one_runs(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("import time; time.sleep(600)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))

    async def ask():
        prober = Prober()
        hung = await prober.ask("torch.devices", {"wanted": "auto"}, 0.5)
        absent = await prober.ask("node.reading", {"folder": str(tmp_path / "absent")}, 60)
        in_a_file = await prober.ask("node.writing", {"folder": str(tmp_path / "torch.py/scratch")}, 60)
        await prober.close()
        return [answer["error"] for answer in (hung, absent, in_a_file)]

    assert asyncio.run(ask()) == ["no answer within 0.5 s", "No such file or directory", "Not a directory"]


class Synthetic(RankLinks):
    """Healthy nodes n0, n1, ..., but for `changes`: by probe, a function of the rank that gives what differs."""

    def __init__(self, nodes, each=1, **changes):
        ranks = range(nodes * each)
        super().__init__(len(ranks), 1, {rank: f"n{rank // each}" for rank in ranks}, dict.fromkeys(ranks))
        self._each, self._changes = each, changes

    async def clock(self, rank):
        return self._changes.get("clock", lambda rank: (0.0, 0.001))(rank)

    async def ask(self, probe, arguments, seconds):
        name = probe.partition(".")[2].replace("staging", "writing")
        changes = {rank: self._changes.get(name, lambda rank: {})(rank) for rank in arguments}
        return {rank: own if "error" in own else self._usual(name, rank) | own for rank, own in changes.items()}

    def _usual(self, name, rank):
        facts = {"versions": {"torch": "2.13.0"}, "cores": 0xF << 4 * (rank % self._each), "node_cores": 4 * self._each}
        return {
            "facts": facts | {"quota": None, "memory": 10**11, "gpu_driver": False, "machine": self.nodes[rank]},
            "writing": {"path": "/tmp", "free": 10**12, "kind": "ext4"},
            "devices": {"processor": "EPYC", "type": "cuda", "runtime": None, "gpus": []},
            "compute": {"flops": 1e11, "share": 1.0, "correct": True},
            "open_store": {"host": "n0", "port": 1},
            "all_reduce": {"bytes": 10**6, "bytes_per_second": 1e9},
            "mpi_world": {"library": "MPICH", "rank": rank, "size": self.size},
        }[name]

    def report(self, **settings):
        options, place = DoctorOptions(Settings(**settings), quick=True), Placement("srun", 0, self.size)
        return conclude(options, place, self, asyncio.run(Examination(options, place, self).run()))


def on(rank, **answer):
    return lambda own: answer if own == rank else {}


def gpus(*ids):
    return [{"name": "H100", "id": str(each)} for each in ids]


@pytest.mark.parametrize(
    ("changes", "check", "exclude"),
    [
        ({"compute": on(5, flops=6e10)}, "compute", ["n2"]),
        ({"compute": on(5, flops=5e10, share=0.5)}, "compute", ["n2"]),
        ({"compute": on(0, correct=False)}, "compute", ["n0"]),
        ({"compute": on(2, error="uncorrectable ECC error")}, "compute", ["n1"]),
        ({"facts": on(7, versions={"torch": "2.12.0"})}, "versions", ["n3"]),
        ({"facts": lambda rank: {"versions": {"torch": "2.3.1"}}}, "versions", []),
        ({"facts": lambda rank: {"cores": 1}}, "binding", []),
        ({"devices": lambda rank: {"gpus": gpus(0) if rank // 2 == 1 else gpus(0, 1)}}, "devices", ["n1"]),
        ({"devices": lambda rank: {"gpus": gpus(0)}}, "devices", []),
        ({"all_reduce": on(0, error="timed out")}, "all_reduce", ["n0"]),
        ({"all_reduce": lambda rank: {"error": "no route"}}, "all_reduce", []),
        ({"clock": lambda rank: (0.0 if rank == 0 else 4.0, 0.001)}, "clocks", ["n0"]),
    ],
)
def test_a_fault_fails_its_own_check_and_excludes_only_its_own_node(changes, check, exclude):
    report = Synthetic(4, 2, **changes).report()
    assert (report["ok"], failed(report), report["exclude"]) == (False, {check}, exclude)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"devices": lambda rank: {"gpus": gpus(rank)}},
        {"devices": on(3, processor="Xeon"), "compute": on(3, flops=3e10)},
        {"clock": lambda rank: (1.5 * (rank == 2), 2.0)},
        {"all_reduce": on(2, bytes_per_second=5e8)},
    ],
)
def test_what_is_no_fault_passes(changes):
    report = Synthetic(4, 2, **changes).report()
    assert (report["ok"], report["exclude"]) == (True, [])


@pytest.mark.parametrize(("machine", "shares"), [("one", (0.5, 0.67, 1.0)), (None, (0.3, 0.5, 0.67))])
def test_a_busy_machine_is_not_failed_by_chance(machine, shares):
    chance = random.Random(0)

    def compute(rank):
        share = chance.choice(shares)
        return {"flops": 1e11 * share * chance.uniform(0.7, 1), "share": share}

    facts = {"facts": lambda rank: {"machine": machine or str(rank)}}
    assert all(Synthetic(4, compute=compute, **facts).report()["ok"] for _ in range(100))


@pytest.mark.parametrize("nodes", range(3, 8))
def test_a_slow_link_is_found_on_whichever_node(nodes):
    for rank in range(nodes):
        assert Synthetic(nodes, all_reduce=on(rank, bytes_per_second=1e8)).report()["exclude"] == [f"n{rank}"]


def test_a_node_that_was_slow_only_once_passes():
    rates = itertools.chain([1e10], itertools.repeat(1e11))
    assert Synthetic(3, compute=lambda rank: {"flops": next(rates)} if rank == 1 else {}).report()["ok"]


def test_settings_that_the_nodes_cannot_honour_fail():
    assert failed(Synthetic(2).report(device="cuda")) == {"devices"}
    assert failed(Synthetic(2, mpi_world=lambda rank: {"rank": 0, "size": 1}).report(backend="mpi")) == {"mpi"}
    full = Synthetic(3, writing=on(1, error="No space left on device")).report()
    assert (failed(full), full["exclude"]) == ({"shared_folders", "scratch_folders"}, ["n1"])


@pytest.mark.parametrize(("came", "exclude"), [([0, 1, 3], ["n2"]), ([0], [])])
def test_absent_nodes_are_excluded_unless_most_are_absent(monkeypatch, came, exclude):
    monkeypatch.setenv("SLURM_STEP_NODELIST", "n[0-3]")
    peers = Synthetic(4)
    peers.links, peers.nodes = dict.fromkeys(came), {rank: f"n{rank}" for rank in came}
    report = peers.report()
    assert (failed(report), report["exclude"]) == ({"ranks"}, exclude)


def test_nodes_have_slurms_names(monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "n2.cluster.example")
    inherited = {"SLURMD_NODENAME": "n1", "SLURM_JOB_NODELIST": "n[1-3]"}
    assert node_name(Placement("MPICH"), (), inherited) == "n2"
    assert node_name(Placement("srun"), (), {"SLURMD_NODENAME": "alias7"}) == "alias7"
    options = DoctorOptions(Settings())
    assert absent_nodes(options, Placement("MPICH", 0, 3), {0: "n1", 2: "n3"}, inherited) == ["n2"]
    assert absent_nodes(options, Placement("MPICH", 0, 2), {0: "n1"}, inherited) == []


@given(st.integers(3, 40))
def test_two_rounds_give_every_node_a_partner_and_repeat_no_pair(count):
    nodes = [f"n{index}" for index in range(count)]
    rounds = [pairings(nodes, turn) for turn in range(2)]
    for pairs in rounds:
        assert len({node for pair in pairs for node in pair}) == count - count % 2
    pairs = [frozenset(pair) for pair in itertools.chain(*rounds)]
    assert len(set(pairs)) == len(pairs) and set().union(*pairs) == set(nodes)


def test_the_report_is_found_among_a_launchers_lines():
    report = Synthetic(2).report()
    assert report_in(f"Loading modules\n{{\n{json.dumps(report, indent=2)}\n= BAD TERMINATION\n") == report
    assert report_in(json.dumps(report, indent=2)[:-20]) is None


@pytest.mark.parametrize(
    ("pair", "message"),
    [
        ("max_epochs=3", "no use for max_epochs"),
        ("devise=cpu", "did you mean device"),
        ("site=slurm", "salloc"),
        ("site=nowhere.yaml", "neither a file nor a known site"),
    ],
)
def test_bad_input_is_refused(pair, message):
    with pytest.raises(InputError, match=message):
        examine([pair], True, (), print, print)
