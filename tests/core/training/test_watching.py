"""Following a run, and keeping its best weights."""

import json
import math
import re
import socket
import time

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import mlhpc
from mlhpc.cli.main import main
from mlhpc.core.metrics import curves
from mlhpc.core.training import monitor
from mlhpc.formats import notes
from mlhpc.launch import status
from mlhpc.utils import progress
from tests.support.steps import SMALL, Net, described
from tests.support.training import final_weights, metrics

RUN = {**SMALL, "data.workers": 0, "warmup_batches": 0, "max_epochs": 3, "cache.flush": False}


def scalars(out):
    reader = EventAccumulator(str(out / "tensorboard")).Reload()
    return {tag: [(event.step, event.value) for event in reader.Scalars(tag)] for tag in reader.Tags()["scalars"]}


def test_tensorboard_has_the_values_of_metrics_jsonl_however_the_run_was_broken(tmp_path):
    class Recording(Net):
        step_records = ("train_mae",)

        def loss(self, model, batch):
            return super().loss(model, batch)._replace(records=lambda: [torch.tensor(0.25)])

    net, out = described(Recording), tmp_path / "a run, é=1"
    mlhpc.train(net, RUN, out=out, max_epochs=1)
    kept = (out / "checkpoint.pt").read_bytes()
    mlhpc.train(net, out=out, resume=True, max_epochs=3, tensorboard=True)
    (out / "checkpoint.pt").write_bytes(kept)  # as if it had been killed after two epochs that it had not saved
    mlhpc.train(net, out=out, resume=True, max_epochs=4)
    found, lines = scalars(out), metrics(out)
    for key in ("train_loss", "eval_loss", "eval_metric", "lr", "samples_per_second", "data_wait_seconds"):
        assert found[key] == [(line["updates"], pytest.approx(line[key], rel=1e-6)) for line in lines]
    assert found["step/train_mae"] == [(4, 0.25), (6, 0.25), (8, 0.25)] and found["step/lr"][0][0] == 3


def test_a_missing_tensorboard_is_refused_before_the_run(tmp_path, monkeypatch):
    find = curves.importlib.util.find_spec
    monkeypatch.setattr("importlib.util.find_spec", lambda name, *rest: find(name) if name != "tensorboard" else None)
    with pytest.raises(mlhpc.InputError, match="pip install tensorboard"):
        mlhpc.train(described(Net), RUN, out=tmp_path / "run", tensorboard=True)
    assert not (tmp_path / "run").exists()


def test_lines_and_status_keep_coming_during_one_long_step(tmp_path, capfd, monkeypatch):
    monkeypatch.setattr(monitor, "_NOTE_SECONDS", 0.01)
    monkeypatch.setattr(progress, "_LINE_SECONDS", 0.02)
    seen = []

    class Slow(Net):
        def learning_rate(self, update, epoch):
            if update == 3:
                time.sleep(0.5)
                seen.append(notes.read(tmp_path / ".progress"))
            return 0.125

    mlhpc.train(described(Slow), RUN, out=tmp_path)
    line = r"epoch 2/3  step 1/2  loss [\d.]+  lr 0.125  [\d,.]+ samples/s  .+ left in the epoch, at most .+ in the run"
    assert len(re.findall(line, capfd.readouterr().err)) > 1
    assert main(["status", str(tmp_path), "--json", "--watch"]) == 0
    ended = json.loads(capfd.readouterr().out)
    assert (ended["state"], ended["epochs"], ended["progress"]) == ("finished", metrics(tmp_path), None)

    (tmp_path / "result.json").unlink()
    cases = [("elsewhere", 1, "running"), ("elsewhere", 60, "silent"), ("elsewhere", 900, "lost")]
    for host, age, state in [*cases, (socket.gethostname(), 1, "killed")]:
        (tmp_path / ".claim").write_text(host)
        notes.write(tmp_path / ".progress", {**seen[0], "time": time.time() - age})
        assert main(["status", str(tmp_path)]) == (0 if status.is_ongoing(status.read(tmp_path)) else 1)
        text = capfd.readouterr().out
        assert f"net in {tmp_path}: {state}" in text and re.search(line, text)


class Worsening(Net):
    """Descends for an epoch, and then climbs."""

    def optimizer(self, parameters, model):
        return torch.optim.SGD(parameters)

    def learning_rate(self, update, epoch):
        return math.nan if epoch == 5 else -0.02 if epoch else 0.02


def test_the_best_weights_outlast_worse_epochs_a_resume_and_a_failure(tmp_path):
    net, best = described(Worsening), {"checkpoint": {"best": True}}
    mlhpc.train(net, RUN, out=tmp_path / "first", max_epochs=1)
    mlhpc.train(net, RUN, out=tmp_path / "resumed", max_epochs=2, **best)
    mlhpc.train(net, out=tmp_path / "resumed", resume=True, max_epochs=3)
    with pytest.raises(mlhpc.RunError, match="not finite"):
        mlhpc.train(net, RUN, out=tmp_path / "failed", max_epochs=9, checkpoint={"best": True, "every": "never"})
    assert not (tmp_path / "first/best.pt").exists()
    for name in ("resumed", "failed"):
        saved = torch.load(tmp_path / name / "best.pt", weights_only=True)
        assert (saved["epoch"], saved["eval_metric"]) == (
            1,
            min(line["eval_metric"] for line in metrics(tmp_path / name)),
        )
        torch.testing.assert_close(saved["model"], final_weights(tmp_path / "first"), rtol=0, atol=0)
