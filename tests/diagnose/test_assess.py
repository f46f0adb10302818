"""`mlhpc assess`. The tree is tried on what `python -m perf faults --record` measured, and on changes to that."""

import dataclasses
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mlhpc.benchmarks.oc20 import synthetic
from mlhpc.benchmarks.oc20.data import to_sample
from mlhpc.cli.main import main
from mlhpc.core.config import registry
from mlhpc.core.config.settings import Batching
from mlhpc.core.distributed.collectives import Group
from mlhpc.core.distributed.device import Hardware
from mlhpc.diagnose.assess import computing, figures, measurements, operations, tree, verdict
from mlhpc.diagnose.assess import network as timing
from mlhpc.errors import InputError
from tests.support import cluster
from tests.support.commands import MLHPC, REPOSITORY, mlhpc_json
from tests.support.training import settings_of

RECORDED = Path(__file__).with_name("recorded")
SAMPLE = REPOSITORY / "tests" / "formats" / "assessment-1"
TOPICS = ["core", "intra_node", "inter_node", "io", "gpu"]
SMALL = ["data.generate.side=8", "hparams.n_conv_layers=1", "hparams.conv_size=4", "precision=fp32", "device=cpu"]


def recorded(name):
    return measurements.read(RECORDED / f"{name}.json")


def assessed(found):
    document = verdict.assess(found, Path("out"))
    assert verdict.as_text(json.loads(json.dumps(document, allow_nan=False)))
    return document


def names(found):
    return [cause["cause"] for cause in assessed(found)["causes"]]


def ideal(ranks=1, nodes=1, threads=1):
    """A run that loses nothing, with updates of 0.1 s."""
    base, counts = recorded("healthy-ranks"), sorted({1, threads})
    seats = [measurements.CpuShare(f"n{rank * nodes // ranks}", threads, 0, threads, threads) for rank in range(ranks)]
    times = [measurements.Updates(*([value] * 8 for value in (0, 0.09, 0.01, 0, 4, 100))) for _ in seats]
    return dataclasses.replace(
        base,
        operations=1.5e9,
        ranks=[measurements.Rank(seat, own, 0.1, 0.1, 0.01, 0.01) for seat, own in zip(seats, times, strict=True)],
        lone=measurements.Lone(counts, [0.1 * threads / count for count in counts], 1e11, 1e11, 16, None),
        network=measurements.NetworkTimes(10**7, 1e-4, 1e10, 0.0) if ranks > 1 else None,
    )


def change(found, ranks=None, **values):
    """Set fields of some ranks, their seats or their updates. A number stands for every update."""
    for rank in found.ranks if ranks is None else [found.ranks[number] for number in ranks]:
        for name, value in values.items():
            if hasattr(rank.updates, name):
                setattr(rank.updates, name, value if isinstance(value, list) else [value] * 8)
            else:
                setattr(rank.seat if hasattr(rank.seat, name) else rank, name, value)
    return found


def lone(found, **values):
    return dataclasses.replace(found, lone=dataclasses.replace(found.lone, **values))


def network(found, **values):
    return dataclasses.replace(found, network=dataclasses.replace(found.network, **values))


def on_gpu(found, **values):
    return dataclasses.replace(found, device="cuda", **values)


def straggling(**loads):
    found = change(ideal(2), [0], passes=[0.05, 0.13] * 4, exchange=[0.08, 0] * 4, **loads)
    return change(found, [1], passes=[0.13, 0.05] * 4, exchange=[0, 0.08] * 4)


def slowed(found, ranks, factor):
    change(found, exchange=0.1 * (factor - 1))
    return change(found, ranks, passes=0.1 * factor - 0.01, same_batch=0.1 * factor, exchange=0)


@pytest.mark.parametrize(
    ("name", "cause", "topic"),
    [
        ("loader", "slow_storage", "io"),
        ("threads", "too_many_threads", "intra_node"),
        ("slow-rank", "slow_rank", "intra_node"),
        ("link", "slow_link", "inter_node"),
    ],
)
def test_a_planted_fault_is_named_first_and_its_topic_scores_lowest(name, cause, topic):
    document = assessed(recorded(name))
    scores = {key: entry["score"] for key, entry in document["topics"].items() if entry["score"] is not None}
    assert [entry["cause"] for entry in document["causes"] if entry["fault"]] == [cause]
    assert (document["causes"][0]["cause"], document["worst"], min(scores, key=scores.get)) == (cause, topic, topic)
    assert document["topics"][topic]["colour"] != "green"


@pytest.mark.parametrize("name", ["healthy", "healthy-ranks", "healthy-nodes"])
def test_a_healthy_run_is_given_no_fault(name):
    document = assessed(recorded(name))
    assert not any(cause["fault"] for cause in document["causes"])
    assert "No fault was found" in verdict.as_text(document)


def test_a_loss_is_put_down_to_balance_or_to_communication():
    slow, link = (assessed(recorded(name)) for name in ("slow-rank", "link"))
    assert slow["scaling"]["load_balance"] < 0.9 < link["scaling"]["load_balance"]
    assert link["scaling"]["communication_efficiency"] < 0.3 and slow["scaling"]["communication_efficiency"] > 0.6
    assert "rank 1 (on " in slow["causes"][0]["evidence"]


CAUSES = {
    "starved_ranks": lambda: change(change(ideal(8, 4), exchange=0.1), [2, 3], wait=0.1, exchange=0),
    "slow_storage": lambda: change(ideal(), wait=0.05, read_cpu=0.001),
    "slow_loader": lambda: change(ideal(), wait=0.05),
    "slow_staging": lambda: dataclasses.replace(ideal(), staging=0.2),
    "too_many_threads": lambda: change(ideal(4), cpus=0.5, same_batch=0.2, same_batch_on_cores=0.2, passes=0.19),
    "threads_in_the_way": lambda: lone(ideal(threads=4), steps=[0.07, 0.1]),
    "busy_cores": lambda: change(ideal(threads=4), free_cpus=2),
    "idle_cores": lambda: lone(
        change(ideal(), cores=4, cpus=4, same_batch_on_cores=0.03), threads=[1, 4], steps=[0.1, 0.03]
    ),
    "shared_memory_system": lambda: lone(ideal(4), steps=[0.06]),
    "little_work_per_thread": lambda: lone(ideal(threads=4), steps=[0.15, 0.1]),
    "slow_rank": lambda: slowed(ideal(64, 16), [37], 1.3),
    "uneven_samples": lambda: straggling(load=[50, 150] * 4),
    "jitter": straggling,
    "slow_link": lambda: network(change(ideal(2, 2), exchange=0.05), latency=0.04),
    "little_work_per_exchange": lambda: change(ideal(2, 2), exchange=0.05),
    "costly_exchange_in_node": lambda: network(change(ideal(4, 2), exchange=0.05), within_node=0.048),
    "emulated_precision": lambda: lone(ideal(), peak=1e10),
    "optimizer_dominates": lambda: dataclasses.replace(change(ideal(), optimizer=0.09), operations=1e7),
    "slow_kernels": lambda: dataclasses.replace(ideal(), operations=1e7),
    "host_bound": lambda: on_gpu(lone(ideal(), gpu_idle=0.4)),
    "full_precision": lambda: on_gpu(lone(ideal(), gpu_idle=0.02), precision="fp32"),
}


@pytest.mark.parametrize("cause", tree.load()["causes"])
def test_each_cause_is_reached_by_its_own_symptoms_and_no_other_is(cause):
    assert names(CAUSES[cause]()) == [cause]


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 1, 8), (4, 1, 2), (8, 4, 1)])
def test_a_run_that_loses_nothing_has_full_scores_and_no_cause(shape):
    document = assessed(ideal(*shape))
    assert {topic["score"] for topic in document["topics"].values()} == {1, None}
    assert (document["causes"], document["worst"]) == ([], None)


def test_scores_follow_the_arithmetic():
    found = network(change(slowed(ideal(4, 2), [3], 2), exchange=0.15), within_node=0.01)
    document = assessed(change(change(found, [3], exchange=0.05), wait=0.05))  # an update takes 0.3 s
    scores = {key: topic["score"] for key, topic in document["topics"].items()}
    assert scores == pytest.approx(
        {"core": 1, "intra_node": 0.125 / 0.16, "inter_node": 0.16 / 0.25, "io": 0.25 / 0.3, "gpu": None}, abs=1e-3
    )
    assert [topic["colour"] for topic in document["topics"].values()] == ["green", "yellow", "yellow", "green", None]
    assert (document["scaling"]["load_balance"], document["scaling"]["communication_efficiency"]) == (0.625, 0.8)
    assert document["run"]["samples_per_second"] == pytest.approx(16 / 0.3, rel=1e-3)


def test_faults_come_before_tuning_and_the_costlier_fault_first():
    found = change(slowed(ideal(2, 2), [1], 1.3), exchange=0.2)
    assert names(found) == ["slow_rank", "little_work_per_exchange"]
    assert names(change(found, wait=0.2, read_cpu=0)) == ["slow_storage", "slow_rank", "little_work_per_exchange"]


def test_slow_ranks_are_found_where_they_are_the_majority_but_not_for_having_larger_batches():
    (cause,) = assessed(slowed(ideal(4, 4), [1, 2, 3], 2))["causes"]
    assert "site.exclude=n1,n2,n3 " in cause["remedy"]
    assert "slow_rank" not in names(change(slowed(ideal(2), [1], 2), same_batch=0.1))


def test_a_network_is_not_blamed_for_the_processors_that_drive_it():
    found = network(change(ideal(2, 2), exchange=0.05), bandwidth=3e8)
    assert names(found) == ["slow_link"]
    assert "slow_link" not in names(change(found, [1], free_cpus=0.3))


def test_what_was_not_measured_says_so():
    topics = assessed(recorded("healthy"))["topics"]
    assert list(topics) == TOPICS
    assert [key for key in TOPICS if topics[key]["score"] is None] == ["inter_node", "gpu"]
    assert topics["gpu"]["summary"].startswith("not measured") and topics["gpu"]["colour"] is None
    assert assessed(on_gpu(ideal()))["topics"]["core"]["score"] is None
    assert assessed(dataclasses.replace(ideal(), operations=0))["topics"]["core"]["score"] is None


@given(st.lists(st.lists(st.floats(1e-4, 10), min_size=3, max_size=3), min_size=4, max_size=4), st.integers(1, 4))
def test_the_shares_of_time_add_up_and_the_efficiencies_multiply(times, nodes):
    found = ideal(4, nodes)
    for number, (wait, passes, exchange) in enumerate(times):
        change(found, [number], wait=wait, passes=passes, exchange=exchange)
    document, derived = assessed(found), figures.derive(found)
    assert sum(document["time"].values()) == pytest.approx(1, abs=0.003) and min(document["time"].values()) >= 0
    by_level = derived["within_node_efficiency"] * derived["between_nodes_efficiency"]
    assert by_level == pytest.approx(document["scaling"]["parallel_efficiency"], abs=1e-3)


def test_a_gpu_is_idle_only_between_its_kernels():
    assert computing.idle_share([(5, 6), (0, 2), (1, 3), (1.5, 2.5)], 8) == 0.5
    assert computing.idle_share([(0, 4), (4, 8.1)], 8) == 0 and computing.idle_share([], 8) is None


@pytest.mark.parametrize(("peak", "reached"), [(200e9, 190e9), (1e8, 0.99e8)])
def test_bandwidth_is_measured_with_buffers_that_outgrow_the_latency(monkeypatch, peak, reached):
    sizes = []

    def best(world, work, most):
        sizes.append(work.args[0].nbytes)
        return 2e-4 + sizes[-1] / peak

    monkeypatch.setattr(timing, "_best", best)
    world = SimpleNamespace(group=SimpleNamespace(size=2, device="meta", all_reduce=print))
    assert reached < timing._bandwidth(world, timing._MOST_ON_GPUS) < peak
    assert max(sizes) / peak < 1  # a slow link is spared the large ones


def test_the_manual_draws_the_tree_as_it_is():
    assert f"```text\n{tree.drawing()}\n```" in (REPOSITORY / "docs/guides/diagnosis.md").read_text("utf-8")


def test_the_stored_samples_open(tmp_path):
    stored, fresh = (
        json.loads((SAMPLE / verdict.FILE).read_text()),
        assessed(measurements.read(SAMPLE / measurements.FILE)),
    )
    assert stored.keys() <= fresh.keys() and stored["causes"][0].keys() <= fresh["causes"][0].keys()
    assert stored["causes"][0]["title"] in verdict.as_text(stored)
    (tmp_path / "newer.json").write_text('{"format": 2}')
    with pytest.raises(InputError, match="has format 2"):
        measurements.read(tmp_path / "newer.json")


def benchmark(name, *pairs, **facts):
    kind = registry.find(name).benchmark()
    return kind(settings_of(name, *pairs), facts, Batching(1, 1, 1), Hardware(torch.device("cpu")), Group())


@pytest.mark.parametrize(
    ("name", "facts", "gflop"),
    [
        ("cosmoflow", {"shape": [128, 128, 128, 4]}, 192),
        ("deepcam", {"shape": [768, 1152, 16], "minval": [0.0] * 16, "maxval": [1.0] * 16}, 1965),
    ],
)
def test_a_full_size_sample_costs_what_the_reference_does(name, facts, gflop):
    built = benchmark(name, **facts)
    count, how = operations.per_sample(built, [built.made_up(np.random.RandomState(0))])
    assert (count / 1e9, how) == (pytest.approx(gflop, rel=0.02), "plain")


def test_opencatalysts_wide_layers_cost_what_the_references_do_but_for_the_rewrite(monkeypatch):
    """30 GFLOP for the mean real frame, of 65 atoms and 2,150 edges. Only the triplets' products are batched."""
    frame, picks = to_sample(synthetic.frame(np.random.RandomState(0), 65)), np.arange(2150)
    frame["edge_index"] = frame["edge_index"].take(picks, 1, mode="wrap")
    frame["cell_offsets"] = frame["cell_offsets"].take(picks, 0, mode="wrap")
    monkeypatch.delitem(operations._FORMULAS, torch.ops.aten.bmm)
    count, how = operations.per_sample(benchmark("oc20", atoms=65), [frame])
    spared = 3 * 2 * (2 * 192 * 192) * (2150 - 65)  # two parts of emb.lin meet atoms, not edges, in three passes
    assert ((count + spared) / 1e9, how) == (pytest.approx(30, rel=0.02), "plain")


def test_a_model_whose_shapes_depend_on_values_is_counted_as_it_executes():
    plain = benchmark("cosmoflow", *SMALL, shape=[8, 8, 8, 4])

    class Choosy(type(plain)):
        def loss(self, model, batch):
            return super().loss(model, {name: tensor[batch["y"][:, 0] > -2] for name, tensor in batch.items()})

    choosy = Choosy(plain.settings, plain.facts, plain.batching, plain.hardware, plain.group)
    samples = [plain.made_up(np.random.RandomState(0))]
    assert operations.per_sample(choosy, samples) == (
        pytest.approx(operations.per_sample(plain, samples)[0]),
        "executed",
    )


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["launch.ranks=[1,2]"], 2, "one size"),
        (["treads=2"], 2, "did you mean threads"),
        (["data.dir=/no/such/folder"], 2, "does not exist"),
        (["launch.ranks=2", "backend=mpi"], 2, "needs an MPI launcher"),
        (["site.wrapper=sh -c 'kill -9 $$'"], 3, "was killed by SIGKILL"),
        (["site.wrapper=sh -c 'sleep 60'", "timeout.start=1"], 3, "did not start within 1 s"),
        (["site.python=/no/python"], 3, "/no/python"),
    ],
)
def test_a_failure_is_named_and_leaves_no_assessment(words, status, message, tmp_path, capfd):
    assert main(["assess", "cosmoflow", "device=cpu", f"out={tmp_path}", *words]) == status
    assert message in capfd.readouterr().err
    assert not list(tmp_path.iterdir())


def test_a_plug_in_is_assessed_with_the_settings_as_given_beside_an_earlier_assessment(tmp_path):
    shutil.copytree(REPOSITORY / "examples" / "plugin" / "mlhpc_example", tmp_path / "mlhpc_example")
    (info := tmp_path / "mlhpc_example-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: mlhpc-example\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[mlhpc.benchmarks]\npendulum = mlhpc_example:PENDULUM\n")
    shutil.copytree(SAMPLE, tmp_path / "out")
    (tmp_path / "ours.yaml").write_text("batch_size: 2\nhparams: {gradient_accumulation_frequency: 2}\n")
    words = ["--config=ours.yaml", "out=out", "device=cpu", "data.workers=1", "data.stage_dir=stage", "rules=2.0.0"]
    document = mlhpc_json("assess", "pendulum", *words, cwd=tmp_path, launcher=MLHPC)
    assert document == json.loads((tmp_path / "out-2" / verdict.FILE).read_text())
    assert (tmp_path / "out" / verdict.FILE).read_bytes() == (SAMPLE / verdict.FILE).read_bytes()
    assert [document["run"][key] for key in ("ranks", "workers", "batch_size", "accumulation")] == [1, 1, 2, 2]
    assert 0 < document["topics"]["io"]["score"] <= 1 and "staging" in document["topics"]["io"]["summary"]
    assert document["operations"]["per_sample"] > 0 and not list((tmp_path / "stage").iterdir())


@pytest.mark.slow
def test_from_a_login_node_it_submits_a_job_on_two_nodes_and_waits(tmp_path):
    if obstacle := cluster.obstacle():
        pytest.skip(obstacle)
    with cluster.running(2) as slurm:
        words = [*SMALL, "site=slurm", "threads=1", "batch_size=16", f"out={tmp_path}"]
        document = mlhpc_json("assess", "cosmoflow", *words, launcher=[*slurm.login, *MLHPC])
    found = measurements.read(tmp_path / measurements.FILE)
    assert [rank.seat.host for rank in found.ranks] == ["n1", "n2"]
    assert all(sum(rank.updates.exchange) > 0 and set(rank.updates.samples) == {16} for rank in found.ranks)
    assert 0 < document["topics"]["inter_node"]["score"] < 1 and document["run"]["site"] == "slurm"
