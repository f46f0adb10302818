"""On a GPU, the ranks learn of a request two updates late, which may be after the epoch's last one."""

import json

import pytest

import mlhpc
from mlhpc.core.step import train_step
from mlhpc.diagnose.bench import rank, running
from mlhpc.diagnose.bench.task import Task
from tests.support.launches import here
from tests.support.steps import SMALL, Net, described
from tests.support.training import records

SMALL_COSMOFLOW = ["data.generate.side=8", "hparams.n_conv_layers=1", "hparams.conv_size=4", "device=cpu"]


@pytest.fixture(autouse=True)
def late(monkeypatch):
    for module in (train_step, rank):
        monkeypatch.setattr(module, "report_lag", lambda hardware: 2)


def test_a_checkpoint_that_falls_due_at_the_end_of_an_epoch_is_written_and_so_are_later_ones(tmp_path):
    settings = {**SMALL, "data.workers": 0, "cache.flush": False, "checkpoint.every": "0.00000001min"}
    mlhpc.train(described(Net), settings, out=tmp_path, max_epochs=3)  # an epoch has two updates
    saves = [record["metadata"]["epoch_num"] for record in records(tmp_path) if record["key"] == "save_stop"]
    assert saves == [1, 2, 3]


def timed_steps(tmp_path, monkeypatch, *words):
    monkeypatch.setattr(running.BenchRun, "_task", lambda self, scratch, ranks: Task(str(scratch), seconds=0))
    done = here("bench", "cosmoflow", *SMALL_COSMOFLOW, "cache.flush=false", *words, f"out={tmp_path / 'b'}", "--json")
    return json.loads(done.stdout)["sizes"][0]["steps"]


def test_a_bench_on_epochs_of_two_updates_ends_when_its_time_is_up(tmp_path, monkeypatch):
    here("data", "generate", "cosmoflow", tmp_path / "data", "side=8", "train=8", "validation=2", "--workers=1")
    assert timed_steps(tmp_path, monkeypatch, f"data.dir={tmp_path / 'data'}") == 6


def test_a_bench_ends_on_a_whole_round_of_its_workers(tmp_path, monkeypatch):
    assert timed_steps(tmp_path, monkeypatch, "data.workers=3", "data.generate.train=4") == 9
