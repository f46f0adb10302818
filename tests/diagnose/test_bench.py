"""`mlhpc bench`: its arithmetic, its verdicts, its search, and the whole command on real ranks."""

import copy
import dataclasses
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from mlhpc.core.config import registry, schema
from mlhpc.core.config.settings import Batching
from mlhpc.core.distributed import device
from mlhpc.core.metrics import step_figures
from mlhpc.core.metrics.step_timer import Window
from mlhpc.core.training.measure import Cycling
from mlhpc.diagnose.bench import parity, record, text, tuning
from mlhpc.diagnose.bench.baseline import Baseline
from mlhpc.diagnose.bench.rank import _staged_steps
from mlhpc.diagnose.bench.task import Answer, Task
from mlhpc.errors import RunError
from mlhpc.formats import bench_record
from mlhpc.launch.modes import single
from mlhpc.launch.supervisor.loop import Stop
from tests.support import cluster
from tests.support.commands import MLHPC, REPOSITORY, forked, mlhpc, mlhpc_json
from tests.support.launches import asked, eventually, forked_ranks, here, processes_of
from tests.support.training import launcher, settings_of

SAMPLE = REPOSITORY / "tests/formats/bench-1/bench.json"
SMALL = ["data.generate.side=8", "hparams.n_conv_layers=1", "hparams.conv_size=4", "device=cpu"]  # as in the sample


def stored():
    return json.loads(SAMPLE.read_text())


def saved(document, folder):
    (folder / "before.json").write_text(json.dumps(document))
    return folder / "before.json"


@pytest.fixture
def planted(tmp_path):
    """A folder in which the plug-in `planted` is installed."""
    shutil.copy(Path(__file__).with_name("planted.py"), tmp_path)
    parts = "benchmark='planted:Planted', generate='planted:generate', metric='error', target=0, batch_size=2"
    (tmp_path / "planted_entry.py").write_text(f"import mlhpc\nPLANTED = mlhpc.define('planted', 'a test', {parts})\n")
    (info := tmp_path / "planted-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: planted\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[mlhpc.benchmarks]\nplanted = planted_entry:PLANTED\n")
    return tmp_path


@given(st.lists(st.floats(0.01, 9), min_size=2, max_size=9), st.integers(1, 4), st.integers(1, 3))
def test_the_figures_follow_from_the_updates(seconds, ranks, accumulation):
    whole, ones = np.array(seconds), np.ones(len(seconds))
    table = np.array([0.1 * whole, 0.5 * whole, 0.1 * whole, 0.3 * whole, 4 * accumulation * ones, ones])
    timing = step_figures.summarise(["n1"] * ranks, [table] * ranks, [accumulation] * len(seconds), 99)
    assert timing.samples_per_second == approx(4 * ranks / timing.step_seconds)
    assert (timing.seconds, timing.data_wait_share, timing.rank_wait_share) == approx((sum(seconds), 0.1, 0.3))
    assert timing.step_seconds_spread == approx(np.std(seconds, ddof=1) / accumulation, abs=1e-9)


def test_noise_is_the_means_confidence_interval_but_for_work_that_differs_by_design():
    assert step_figures.noise_of(np.array([0.9, 1.0, 1.1])) == approx(4.303 * 0.1 / 3**0.5, rel=1e-3)
    assert step_figures.noise_of(np.array([1.0, 2, 3, 4, 4, 2, 1, 3]), period=4) == 0
    assert step_figures.noise_of(np.array([1.0])) is None


@given(st.integers(2, 9), st.integers(1, 4), st.data())
def test_one_slow_rank_names_its_node_and_no_other(nodes, depth, data):
    rank, hosts = data.draw(st.integers(0, nodes * depth - 1)), [f"n{r // depth}" for r in range(nodes * depth)]
    compute = np.random.RandomState(rank).uniform(0.97, 1.03, (nodes * depth, 8))
    load = np.ones_like(compute)
    assert step_figures.slow_nodes(hosts, compute, load) == []
    compute[rank, :3] *= 9  # a passing delay
    assert step_figures.slow_nodes(hosts, compute, load) == []
    compute[rank, 3:] *= 1.5
    assert [(node["host"], node["rank"]) for node in step_figures.slow_nodes(hosts, compute, load)] == [
        (hosts[rank], rank)
    ]
    assert step_figures.slow_nodes(hosts, compute, compute) == []  # its batches were that much larger


def test_a_node_that_stalls_in_every_fifth_update_is_named():
    compute = np.ones((3, 80))
    compute[1, ::5] = 6
    assert step_figures.slow_nodes("abc", compute, np.ones((3, 80))) == [{"host": "b", "rank": 1, "slowness": 2}]


def test_a_gpus_spans_are_read_from_its_events():
    waited = []

    def event(milliseconds):
        return SimpleNamespace(at=milliseconds, synchronize=lambda: waited.append(milliseconds))

    began, ended = event(100), event(350)
    began.elapsed_time = lambda other: other.at - began.at
    assert device.seconds_in([(began, ended), (1.0, 3.0)]) == 2.25 and waited == [350]
    assert isinstance(device.moment(torch.device("cpu")), float)


@given(st.integers(1, 9), st.integers(1, 9), st.sampled_from([1, 2, 4]))
def test_a_few_samples_fill_every_batch_and_an_update_does_not_depend_on_its_split(count, ranks, size):
    def updates(batching):
        shards = [Cycling(length=12 * ranks).shard(count, batching, rank, 0, 1) for rank in range(ranks)]
        assert all(shard.batch_sizes == {batching.size} for shard in shards)
        return np.sort(np.concatenate([shard.indices.reshape(3, 4) for shard in shards], axis=1)).tolist()

    assert updates(Batching(ranks, size, 4 // size)) == updates(Batching(ranks, 4, 1))


@pytest.mark.parametrize("name", ["cosmoflow", "deepcam", "oc20", "openfold"])
def test_it_starts_from_the_reference_in_the_open_division_on_a_few_official_samples(name):
    settings = asked(metric="bench", benchmark=name).settings
    recipe = settings.data.generate
    assert (settings.preset, settings.submission.division) == ("reference", "open")
    assert recipe.OFFICIAL_SIZE and recipe.OFFICIAL_SIZE.items() <= vars(recipe).items() and recipe.train <= 64
    assert asked("preset=mini", "data.generate.train=3", metric="bench", benchmark=name).settings.preset == "mini"


def projected(name, batch, *words, shapes=None):
    description, settings = registry.find(name), settings_of(name, "preset=reference", *words)
    world = SimpleNamespace(size=16, hardware=SimpleNamespace(on_gpu=True))
    data = SimpleNamespace(deviations=[])
    setup = SimpleNamespace(description=description, settings=settings, world=world, data=data)
    sampler = SimpleNamespace(epoch_length=lambda count: 40 * batch if name == "openfold" else count)
    figures = {"global_batch_size": batch, "samples_per_second": 1000, "validation_samples_per_second": 4000}
    return record.projection(setup, sampler, {"shapes": shapes}, figures)


def test_the_projection_takes_the_references_epochs_where_a_convergence_point_applies():
    found = projected("cosmoflow", 64)
    assert 17 <= found["projected_minutes"] * 60 / (524.288 + 65.536 / 4) <= 20
    assert found["published_h100_samples_per_second"] == 224 and "batch of 64" in found["projected_from"]
    assert projected("cosmoflow", 2**20)["projected_minutes"] is None
    assert projected("cosmoflow", 64, "hparams.conv_size=8")["projected_minutes"] is None
    assert 8e4 < projected("openfold", 128)["projected_minutes"] * 60 * 1000 < 1e5  # its points count samples


@pytest.mark.parametrize(
    ("change", "noise", "is_slower"), [(-0.04, 0.01, False), (-0.06, 0.01, True), (-0.06, 0.05, False), (1, 0, False)]
)
def test_a_size_is_slower_only_beyond_both_the_tolerance_and_the_noise(change, noise, is_slower):
    before = stored()
    before["sizes"][1]["noise"] = noise
    now = copy.deepcopy(before["sizes"])
    now[1]["samples_per_second"] *= 1 + change
    now[1]["hosts"], now[1]["hardware"]["gpu_driver"] = ["n1", "n7"], "580.1"
    found = Baseline(SAMPLE, before, 0.05).compare(now, before["work"])
    assert [size["slower"] for size in found["sizes"]] == [False, is_slower, False] and found["passed"] != is_slower
    shown = text.as_text({**before, "sizes": now, "baseline": found})
    assert "gpu_driver: unset -> 580.1 (with 2 rank(s))" in shown and 'nodes: ["n2"] -> ["n7"]' in shown


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["oc20"], "it is of cosmoflow, and this is oc20"),
        (["cosmoflow", *SMALL, "data.generate.side=16"], "data.generate.side was 8 and is 16"),
        (["cosmoflow", *SMALL, "hparams.conv_size=8"], "hparams.conv_size was 4 and is 8"),
        (["cosmoflow", *SMALL, "batch_size=2"], "the global batch on 1 rank was 4 and is 2"),
        (["cosmoflow", *SMALL, "launch.ranks=5"], "none of this bench's sizes"),
    ],
)
def test_unlike_work_is_refused_before_anything_runs(words, message, tmp_path):
    assert message in here("bench", *words, "--baseline", SAMPLE, f"out={tmp_path / 'out'}", status=2).stderr
    assert not list(tmp_path.iterdir())


def test_a_noisy_baseline_does_not_excuse_any_loss():
    before, now = stored(), stored()["sizes"][:1]
    before["sizes"][0]["noise"], now[0]["noise"] = 1.0, 0.01  # its steps took at most twice their mean
    for slowness, passed in ((1.9, True), (2.1, False)):
        now[0]["samples_per_second"] = before["sizes"][0]["samples_per_second"] / slowness
        assert Baseline(SAMPLE, before, 0.05).compare(now, before["work"])["passed"] == passed


def test_a_comparison_names_a_size_without_a_verdict_and_another_way_of_timing():
    before, now = stored(), stored()
    del before["sizes"][2]
    now["sizes"][0]["epochs"], now["sizes"][1]["steps"] = 2, 7777
    shown = text.as_text({**now, "baseline": Baseline(SAMPLE, before, 0.05).compare(now["sizes"], now["work"])})
    assert "3 ranks: no verdict" in shown and "bench.epochs: unset -> 2 (with 1 rank(s))" in shown
    assert f"bench.steps: {before['sizes'][1]['steps']} -> 7777 (with 2 rank(s))" in shown


def test_data_with_samples_of_another_shape_gets_no_verdict():
    before = stored()
    work = {**before["work"], "generated": None, "shapes": {"x": [16, 16, 16, 4], "y": [4]}}
    assert "the shape of x was [8,8,8,4]" in Baseline(SAMPLE, before, 0.05).compare(before["sizes"], work)["refused"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (SAMPLE.read_text()[:500], "it is damaged"),
        ("[]", "it is damaged"),
        ('{"format": 1, "benchmark": "cosmoflow", "sizes": []}', "sizes is absent or not usable"),
        (SAMPLE.read_text().replace('"samples_per_second": ', '"samples_per_second": -'), "samples_per_second"),
        (SAMPLE.read_text().replace('"seed": 1', '"seed": 1e999'), "a number is absent or not usable"),
        (SAMPLE.read_text().replace('"format": 1', '"format": 2'), "upgrade mlhpc"),
    ],
    ids=["cut", "list", "empty", "negative", "infinite", "newer"],
)
def test_a_damaged_or_newer_baseline_is_named(content, message, tmp_path):
    (tmp_path / "old.json").write_text(content)
    said = here("bench", "cosmoflow", "--baseline", tmp_path / "old.json", status=2).stderr
    assert message in said and "old.json" in said


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["bench", "cosmoflow", "bench.steps=2", "bench.epochs=2"], "give one of them"),
        (["bench", "cosmoflow", "bench.step=2"], "or bench.steps?"),
        (["bench", "cosmoflow", "--tolerance=0.1"], "add --baseline"),
        (["bench", "cosmoflow", "--tune=t.yaml", "launch.ranks=1,2"], "one size"),
        (["bench", "cosmoflow", "--tune=t.yaml", "bench.keep=presicion"], "did you mean precision"),
        (["bench", "cosmoflow", f"--tune={__file__}"], "which it did not write"),
        (["bench", "cosmoflow", "global_batch_size=4", "batch_size=auto", "launch.ranks=1,3"], "at 3 ranks"),
        (["launch", "tts", "cosmoflow", "bench.steps=2"], "is for `mlhpc bench`"),
    ],
)
def test_bad_input_is_refused(words, message, tmp_path):
    assert message in here(*words, f"out={tmp_path / 'out'}", status=2).stderr
    assert not list(tmp_path.iterdir())


def test_the_tuned_settings_replace_neither_a_pipe_nor_the_benchs_own_files(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name in ("pipe", "a", "a/out", "a/out/bench.json"):
        words = [f"--tune={tmp_path / name}", f"out={tmp_path / 'a/out'}", "--dry-run"]
        assert "name another" in here("bench", "cosmoflow", *words, status=2).stderr


def test_against_a_faster_baseline_it_fails_and_shows_the_setting(tmp_path):
    before = stored()
    before["sizes"][0] |= {"samples_per_second": 1e9, "noise": 0, "steps": 120}
    before["sizes"][0]["settings"]["threads"] = 2
    shutil.copytree(SAMPLE.parent, tmp_path / "out")
    words = [*SMALL, "threads=1", f"out={tmp_path / 'out'}", "--baseline", saved(before, tmp_path)]
    done = mlhpc("bench", "cosmoflow", *words, "cache.command=drop-caches hunter2", status=1)
    assert "hunter2" not in done.stdout + (tmp_path / "out-2/bench.json").read_text()
    assert "decay_schedule" not in done.stdout  # a table, whose keys JSON has turned into text
    assert "threads: 2 -> 1" in done.stdout and "SLOWER" in done.stdout and "Storage was not measured" in done.stdout
    (size,) = bench_record.read(tmp_path / "out-2/bench.json")["sizes"]
    assert (size["ranks"], size["steps"], size["projected_minutes"]) == (1, 120, None)
    assert size["samples_per_second"] == approx(4 / size["step_seconds"]) and size["peak_host_memory_bytes"] > 1e7
    assert size.keys() >= before["sizes"][0].keys() and os.listdir(tmp_path / "out-2") == ["bench.json"]
    assert (tmp_path / "out/bench.json").read_bytes() == SAMPLE.read_bytes()


def test_under_a_launcher_it_times_whole_epochs_of_given_data(tmp_path):
    here("data", "generate", "oc20", tmp_path / "data", "train=10", "validation=3", "--workers=1")
    words = ["hparams.hidden_channels=8", "hparams.num_blocks=1", "batch_size=2", f"data.dir={tmp_path / 'data'}"]
    words += ["bench.epochs=2", f"out={tmp_path / 'out'}"]
    document = mlhpc_json("bench", "oc20", *words, launcher=launcher("mpich", 2))
    (size,) = document["sizes"]
    assert document == json.loads((tmp_path / "out/bench.json").read_text()) and document["work"]["generated"]
    assert (size["ranks"], size["steps"]) == (2, 6) and size["rank_wait_share"] > 0
    assert size["samples_per_second"] * size["epoch_seconds"] == approx(10)  # the last step has only two samples


@pytest.mark.parametrize(
    ("size", "words", "number"),
    [(1, [], signal.SIGUSR1), (2, [], signal.SIGINT), (1, ["launch.ranks=1"], signal.SIGTERM)],
    ids=["alone", "ranks", "launch"],
)
def test_a_stop_signal_gives_its_exit_status_and_leaves_nothing(size, words, number, tmp_path):
    out = tmp_path / "out"
    command = [*forked(), "bench", "cosmoflow", *SMALL, *words, "bench.steps=1000000", f"out={out}"]
    command += forked_ranks() if words else []
    places = [{"PMI_RANK": str(rank), "PMI_SIZE": str(size)} for rank in range(size)]
    ranks = [subprocess.Popen(command, stdin=subprocess.DEVNULL, env=os.environ | place) for place in places]
    try:
        eventually(lambda: any(out.glob(".bench-*/data/train")))
    finally:
        for rank in ranks:
            rank.send_signal(number)
    assert [rank.wait(120) for rank in ranks] == [128 + number] * size and not out.exists()


def test_an_epoch_of_generated_samples_fills_every_batch(tmp_path):
    words = ["hparams.hidden_channels=8", "hparams.num_blocks=1", "data.generate={train: 2, validation: 2}"]
    done = here("bench", "oc20", *words, "batch_size=3", "bench.epochs=2", f"out={tmp_path}", "--json")
    (size,) = json.loads(done.stdout)["sizes"]
    assert size["samples_per_second"] == approx(3 / size["step_seconds"]) and "very short" in done.stdout


def answer_of(settings, rate, loss=1.0, has_batch_norm=False):
    size = {**stored()["sizes"][0], "settings": settings, "samples_per_second": rate, "noise": 0.01}
    size |= {"batch_size": settings["batch_size"], "accumulation": settings["hparams.gradient_accumulation_frequency"]}
    size |= {"validation_samples_per_second": min(settings["eval_batch_size"], 16)}
    size["hardware"] = {**size["hardware"], "cores_per_rank": 8}
    return Answer(size, stored()["work"], None, [loss, 0.9, 0.8], 1.0, has_batch_norm)


def searched(tmp_path, *words, has_batch_norm=False, seconds_ago=0, fitting=8):
    """Search on an imagined GPU, where graphs and a larger batch gain, bfloat16 is wrong, and compiling fails.

    It has room for `fitting` samples in float32.
    """

    def start(plan, task, label, seconds):
        settings = schema.flat(plan.request.settings) | {"device": "cuda"}
        usual = {"precision": "fp16", "threads": 2, "data.workers": 6, "eval_batch_size": 8, "batch_size": 2}
        usual["hparams.gradient_accumulation_frequency"] = 4
        settings |= {key: value for key, value in usual.items() if settings[key] in (None, "auto")}
        if settings["compile"] or (settings["precision"] == "fp32" and settings["batch_size"] > fitting):
            raise RunError("out of memory")
        rate = {"fp32": 30, "fp16": 100, "bf16": 500}[settings["precision"]] * (1.5 if settings["gpu.graphs"] else 1)
        rate *= (1.2 if settings["batch_size"] == 4 else 1) * (2 if settings["data.on_device"] else 1)
        rate *= 1.02 if settings["threads"] == 1 else 1
        loss = (1.1 if settings["precision"] == "bf16" else 1.0) * (settings["batch_size"] if has_batch_norm else 1)
        return answer_of(settings, rate, loss, has_batch_norm)

    request = asked("batch_size=auto", "global_batch_size=8", f"out={tmp_path}", *words, metric="bench")
    began = time.monotonic() - seconds_ago
    search = tuning.Search(single.plan(request, print), "", began, start, Stop(), lambda line: None)
    tuning.write_config(tmp_path / "tuned.yaml", request, search.run())
    return search.document(tmp_path / "tuned.yaml")


def test_the_search_keeps_each_real_gain_and_writes_settings_that_train_and_launch_take(tmp_path):
    document = searched(tmp_path)
    split = {"batch_size": 4, "hparams.gradient_accumulation_frequency": 2}
    assert document["tuned"]["settings"] == {"gpu.graphs": True, **split, "eval_batch_size": 16}
    assert document["tuned"]["speed_up"] == approx(1.8)
    wrong, failed, narrowed = (trial["reason"] for trial in document["trials"] if not trial["accepted"])
    assert "1.1 against 1" in wrong and failed == "out of memory" and "+100%, but is not written" in narrowed
    settings = asked("preset=rcp-32", metric="tts", file=tmp_path / "tuned.yaml").settings
    assert (settings.precision, settings.gpu.graphs, settings.data.on_device) == ("fp16", True, False)
    assert "gpu.graphs=true" in text.as_text({**stored(), **document})


def test_the_search_spares_batch_norm_and_kept_settings_and_replaces_given_ones_that_are_wrong(tmp_path):
    document = searched(tmp_path, "bench.keep=gpu.graphs", "precision=bf16", has_batch_norm=True)
    assert not document["trials"][0]["accepted"]
    assert document["tuned"]["settings"] == {"precision": "fp16", "eval_batch_size": 16}
    late = searched(tmp_path, seconds_ago=3600)
    assert len(late["trials"]) == 2 and late["tuned"]["settings"] == {} and len(late["tuned"]["untried"]) > 5


@pytest.mark.parametrize("has_batch_norm", [False, True])
@pytest.mark.parametrize("fitting", [2, 1])
def test_if_plain_float32_does_not_fit_the_trials_are_checked_in_smaller_batches(fitting, has_batch_norm, tmp_path):
    words = ["batch_size=4", "hparams.gradient_accumulation_frequency=2"]
    document = searched(tmp_path, *words, has_batch_norm=has_batch_norm, fitting=fitting)
    assert document["tuned"]["settings"] == {"gpu.graphs": True, "eval_batch_size": 16}
    plain = next(one for one in document["trials"][1:] if one["samples_per_second"])
    assert plain["settings"]["batch_size"] == fitting and plain["accepted"] != has_batch_norm
    (wrong,) = (one for one in document["trials"] if one["settings"] == {"precision": "bf16"})
    assert not wrong["accepted"] and "do not agree" in wrong["reason"]


def test_given_settings_that_do_not_fit_are_split_unless_batch_norm_would_change(tmp_path):
    words = ["precision=fp32", "bench.keep=precision", "batch_size=8", "hparams.gradient_accumulation_frequency=1"]
    assert searched(tmp_path, *words, fitting=4)["tuned"]["settings"]["batch_size"] == 4
    with pytest.raises(RunError, match=r"change batch norm.*out of memory"):
        searched(tmp_path, *words, fitting=4, has_batch_norm=True)


def test_a_trial_never_gets_an_earlier_ones_answer_so_without_plain_float32_nothing_is_written(tmp_path, monkeypatch):
    def run(plan, command, answer, stop, seconds):
        if plan.request.settings.precision == "bf16":
            answer.parent.mkdir()
            settings = stored()["sizes"][0]["settings"] | {"precision": "bf16"}
            answer.write_text(json.dumps(vars(answer_of(settings, 1))))
        if not answer.exists():
            raise RunError("out of memory")

    monkeypatch.setattr(single, "run", run)
    words = [*SMALL, "precision=bf16", f"--tune={tmp_path / 'tuned.yaml'}", f"out={tmp_path / 'out'}"]
    assert "plain float32, and that did not run: out of" in here("bench", "cosmoflow", *words, status=3).stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("share", [6, 1024])
def test_all_trials_stage_the_same_samples_and_enough_for_the_compared_updates(share):
    def staged(size, warmup):
        batching = Batching(3, size, share // size)
        setup = SimpleNamespace(description=registry.find("cosmoflow"), benchmark=SimpleNamespace(batching=batching))
        return _staged_steps(Task("", is_trial=True), setup, Window(warmup, 8)) * batching.per_step

    assert staged(1, 2) == staged(2, 12) == staged(share, 4) >= 3 * 3 * share


def test_parity_allows_rounding_but_no_other_gradient_and_no_other_validation():
    plain = answer_of(stored()["sizes"][0]["settings"], 1)
    assert parity.disagreement(dataclasses.replace(plain, losses=[1.00001, 0.901]), plain) is None
    assert "update 3" in parity.disagreement(dataclasses.replace(plain, losses=[1, 0.9, 0.85]), plain)
    assert "validation" in parity.disagreement(dataclasses.replace(plain, validation_loss=1.01), plain)
    assert "not finite" in parity.disagreement(dataclasses.replace(plain, losses=[]), plain)

    wild = dataclasses.replace(plain, losses=[2.225596, 4.07737, 1.117574], validation_loss=475_224)  # DeepCAM's
    assert parity.disagreement(dataclasses.replace(wild, losses=[2.225593, 4.06546, 1.096862]), wild) is None
    assert "update 2" in parity.disagreement(dataclasses.replace(wild, losses=[2.225596] * 3), wild)
    half = answer_of(plain.size["settings"] | {"precision": "fp16"}, 1).size
    assert parity.disagreement(dataclasses.replace(wild, size=half, validation_loss=None), wild) is None


@pytest.mark.slow
def test_tuning_rejects_a_wrong_a_crashing_and_a_hanging_path_and_leaves_no_process(planted):
    """The ranks get interpreters of their own, since a forked rank's children do not descend from its agent."""
    words = ["--tune=tuned.yaml", "out=out", "bench.steps=8", "device=cpu", "precision=fp32"]
    words += ["threads=1", "bench.keep=threads,precision,eval_batch_size,data.on_device"]
    faults = {"PLANTED": "wrong=channels_last hang=workers fast=split crash=compile"}
    document = mlhpc_json("bench", "planted", *words, cwd=planted, env=faults, launcher=MLHPC)
    given, wrong, hung, fast, crashed = document["trials"]
    assert [trial["accepted"] for trial in document["trials"]] == [True, False, False, True, False]
    assert wrong["settings"] == {"channels_last": False} and "do not agree" in wrong["reason"]
    assert "timed out" in hung["reason"] and "SIGKILL" in crashed["reason"] and crashed["samples_per_second"] is None
    assert given["settings"] == {} and fast["settings"]["batch_size"] == 1  # which agrees, in spite of the dropout
    assert not processes_of(planted / "out")
    trained = mlhpc_json("train", "planted", "--config=tuned.yaml", "max_steps=2", "out=run", cwd=planted)
    assert trained["effective_batch_size"] == 2


@pytest.mark.slow
def test_from_a_login_node_one_command_gives_three_sizes_and_names_the_slow_node(planted):
    if obstacle := cluster.obstacle():
        pytest.skip(obstacle)
    words = ["site=slurm", "launch.ranks=1,2,3", "device=cpu", "threads=1", "bench.steps=8", f"out={planted / 'out'}"]
    with cluster.running(3) as slurm:
        start = [*slurm.login, "env", f"PYTHONPATH={planted}", "PLANTED=slow=n3", *MLHPC]
        sizes = mlhpc_json("bench", "planted", *words, launcher=start)["sizes"]
    assert [(size["ranks"], size["hosts"][-1]) for size in sizes] == [(1, "n1"), (2, "n2"), (3, "n3")]
    assert sizes[2]["efficiency"] == approx(sizes[2]["samples_per_second"] / sizes[0]["samples_per_second"] / 3)
    assert sizes[2]["slow_nodes"][0]["host"] == "n3"


@pytest.mark.slow
def test_a_size_that_fails_costs_only_itself(tmp_path):
    (wrapper := tmp_path / "wrapper").write_text('[ "$MLHPC_RANKS" = 1 ] || { echo no room; exit 9; }; exec "$@"')
    forking = json.loads(forked_ranks()[0].partition("=")[2])
    words = [*SMALL, "launch.ranks=1,2", "bench.steps=2", f"site.wrapper={json.dumps(['sh', str(wrapper), *forking])}"]
    done = here("bench", "cosmoflow", *words, f"out={tmp_path / 'out'}", "--json", status=3)
    assert [size["ranks"] for size in json.loads(done.stdout)["sizes"]] == [1] and "status 9" in done.stderr
    assert "no room" in (tmp_path / "out/output-ranks-2.txt").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("accepted", [1e-3, pytest.param(1e9, marks=pytest.mark.exhaustive)])
def test_the_example_runs_under_reframe(accepted, tmp_path):
    pytest.importorskip("reframe", reason="needs ReFrame (pip install reframe-hpc)")
    programs = Path(sys.executable).parent
    words = [programs / "reframe", "-c", REPOSITORY / "examples/reframe/mlhpc_bench.py", "-n", "%benchmark=cosmoflow"]
    words += ["-S", f"settings={','.join([*SMALL, 'bench.steps=4'])}", "-S", f"accepted_rates=cosmoflow:{accepted}"]
    words += ["-r", "--report-file=report.json", "--performance-report"]
    environment = {**os.environ, "PATH": f"{programs}:{os.environ['PATH']}", "HOME": str(tmp_path)}
    done = subprocess.run(words, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == (accepted > 1), done.stdout + done.stderr
    (case,) = json.loads((tmp_path / "report.json").read_text())["runs"][0]["testcases"]
    rate, reference, *_ = case["perfvalues"]["generic:default:rate_per_device"]
    assert rate > 0 and reference == accepted and case["fail_phase"] == ("performance" if accepted > 1 else None)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "words"),
    [("deepcam", ["data.generate.height=32", "data.generate.width=48"]), ("openfold", ["preset=mini"])],
)
def test_the_other_benchmarks_are_timed_with_workers_and_accumulation(name, words, tmp_path):
    words = [*words, "data.workers=1", "hparams.gradient_accumulation_frequency=2", "bench.steps=3", f"out={tmp_path}"]
    (size,) = mlhpc_json("bench", name, *words)["sizes"]
    assert size["steps"] == 4 and size["samples_per_second"] == approx(size["batch_size"] / size["step_seconds"])
