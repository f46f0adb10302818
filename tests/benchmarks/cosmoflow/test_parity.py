"""Every value of parity/cosmoflow/golden.json."""

import hashlib

import h5py
import numpy as np
import pytest
import torch
from pytest import approx

from mlhpc import api
from mlhpc.benchmarks.cosmoflow import pooling, tfrecord
from mlhpc.benchmarks.cosmoflow.data import read_file
from mlhpc.benchmarks.cosmoflow.model import normalised
from mlhpc.core.kernels import convolution
from tests.support.commands import mlhpc, shared
from tests.support.training import (
    Built,
    each_way,
    evaluate,
    golden,
    hparams,
    logged,
    metrics,
    norm,
    parity_weights,
    predicted_figures,
    settings_of,
    train,
)


@pytest.fixture(scope="module")
def gold():
    return golden("cosmoflow")


@pytest.fixture(scope="module")
def given(gold, tmp_path_factory):
    path, weights = tmp_path_factory.mktemp("cosmoflow") / "checkpoint-001.h5", parity_weights("cosmoflow")
    layers = [*dict.fromkeys(name.partition("/")[0] for name in weights), "lambda"]
    with h5py.File(path, "w") as file:
        root = file.create_group("model_weights")
        root.attrs["layer_names"] = layers
        for layer in layers:
            own = [name for name in weights if name.startswith(f"{layer}/")]
            root.create_group(layer).attrs["weight_names"] = np.array(own, "S") if own else np.zeros(0)
            for name in own:
                root[layer][name] = weights[name]
    values = dict(gold["hyperparameters"])
    others = {"batch_size": "batch_size", "n_epochs": "max_epochs", "sample_shape": "data.sample_shape"}
    others |= {"n_train": "data.train_samples", "n_valid": "data.eval_samples"}
    words = [f"{key}={values.pop(name)}" for name, key in others.items()]
    return [
        f"weights={path}",
        f"data.dir={shared('parity/cosmoflow/data')}",
        *words,
        *hparams(values),
        "precision=fp32",
    ]


def test_samples(gold):
    tolerances = gold["tolerances"]
    for wanted in gold["samples"]:
        path = shared(f"parity/cosmoflow/{wanted['file']}")
        counts, targets = read_file(path)
        batch = torch.from_numpy(counts.reshape(1, *wanted["shape"]))
        logs = normalised(batch, True)[0].double().numpy()
        along = [logs.sum(tuple({0, 1, 2, 3} - {axis})) @ np.arange(logs.shape[axis]) for axis in range(3)]
        assert {
            "file": wanted["file"],
            "gzip": path.read_bytes()[:2] == b"\x1f\x8b",
            "shape": list(logs.shape),
            "record_bytes": len(tfrecord.read_payload(path)),
            "x_sha256": hashlib.sha256(counts).hexdigest(),
            "x_sum": counts.sum(),
            "x_max": counts.max(),
            "y": [np.float32(value) for value in targets],
            "log_sum_per_channel": approx(logs.sum((0, 1, 2)).tolist(), rel=tolerances["log_sum_rel"]),
            "log_first_moment_per_axis": approx(along, rel=tolerances["log_sum_rel"]),
            "mean_normalised_max": approx(
                normalised(batch, False).max().item(), rel=tolerances["mean_normalised_max_rel"]
            ),
        } == wanted


def test_cutting_a_universe_gives_the_references_records(tmp_path):
    mlhpc("data", "convert", "cosmoflow", shared("parity/cosmoflow/data/universe"), tmp_path, "--side=8", "--no-gzip")
    theirs = sorted(shared("parity/cosmoflow/data/uncompressed").iterdir())
    assert sorted(path.name for path in (tmp_path / "train").iterdir()) == [path.name for path in theirs]
    for path in theirs:
        ours = tmp_path / "train" / path.name
        assert ours.stat().st_size == path.stat().st_size
        np.testing.assert_equal(read_file(ours), read_file(path))


def predict(built, source):
    with torch.no_grad():
        return built.model.eval()(normalised(built.batch(source)["x"], True)).numpy()


@pytest.mark.parametrize(("channels_last", "as_if_large"), [(True, False), (True, True), (False, False)])
def test_initial_predictions_and_gradients(gold, given, channels_last, as_if_large, monkeypatch):
    if as_if_large:
        monkeypatch.setattr(convolution, "_LEAST_MULTIPLICATIONS", 0)
        monkeypatch.setattr(pooling, "_SLAB_ELEMENTS", 0)
    built = Built("cosmoflow", *given, f"channels_last={channels_last}")
    initial, tolerances = gold["initial"], gold["tolerances"]
    parameters = dict(zip(initial["weight_norms"], built.model.parameters(), strict=True))
    norms = {name: norm(value.detach()) for name, value in parameters.items()}
    assert norms == approx(initial["weight_norms"], rel=tolerances["weight_norm_rel"])
    for split, source in (("train", built.data.train), ("validation", built.data.validation)):
        np.testing.assert_allclose(
            predict(built, source), initial[f"{split}_predictions"], 0, tolerances["prediction_abs"]
        )
    assert built.benchmark.penalty(built.model).item() == approx(initial["l2_penalty"], rel=tolerances["loss_rel"])

    total, count, _ = built.benchmark.loss(built.model.train(), built.batch(built.data.train))
    assert (total / count).item() == approx(initial["train_loss"], rel=tolerances["loss_rel"])
    (total / count).backward()
    optimizer = built.benchmark.optimizer(list(parameters.values()), built.model)
    for group in optimizer.param_groups:
        group["lr"] = 1.0
    optimizer.step()  # the first velocity is then minus the gradient, with the penalty's
    norms = {name: norm(optimizer.state[value]["velocity"]) for name, value in parameters.items()}
    assert norms == approx(initial["gradient_norms"], rel=tolerances["gradient_norm_rel"])


@each_way
@pytest.mark.gpu
def test_evaluate_command(gold, given, extra):
    figures = evaluate("cosmoflow", *given, *extra, "eval_batch_size=3")
    assert figures["eval_loss"] == approx(gold["initial"]["eval_loss"], rel=gold["tolerances"]["loss_rel"])
    assert figures["eval_metric"] == approx(gold["initial"]["eval_mae"], abs=gold["tolerances"]["mae_abs"])


@each_way
@pytest.mark.gpu
def test_training_run(gold, given, extra, tmp_path):
    tolerances = gold["tolerances"]
    train("cosmoflow", tmp_path, *given, *extra, "data.workers=2")
    for line, error, step in zip(metrics(tmp_path), logged(tmp_path, "train_mae"), gold["steps"], strict=True):
        assert line["epoch"] == step["epoch_num"]
        assert line["lr"] == approx(step["lr"], rel=tolerances["lr_rel"])
        assert line["train_loss"] == approx(step["train_loss"], rel=tolerances["run_loss_rel"])
        assert line["eval_loss"] == approx(step["eval_loss"], rel=tolerances["run_loss_rel"])
        assert (error, line["eval_metric"]) == approx(
            (step["train_mae"], step["eval_mae"]), abs=tolerances["run_mae_abs"]
        )
    before, after = Built("cosmoflow", *given), Built("cosmoflow", *given, f"weights={tmp_path / 'checkpoint.pt'}")
    wanted = gold["final"]
    np.testing.assert_allclose(
        predict(after, after.data.validation), wanted["validation_predictions"], 0, tolerances["run_prediction_abs"]
    )
    pairs = zip(wanted["update_norms"], before.model.parameters(), after.model.parameters(), strict=True)
    changes = {name: norm((new - old).detach()) for name, old, new in pairs}
    assert changes == approx(wanted["update_norms"], rel=tolerances["run_update_norm_rel"])


def test_learning_rates(gold):
    for table in gold["lr_tables"]:
        values = dict(table["settings"])
        batch = values.pop("global_batch_size")
        schedule = settings_of("cosmoflow", *hparams({"lr_schedule": values})).hparams.lr_schedule
        rates = [schedule.rate(batch, epoch) for epoch in range(len(table["lr"]))]
        assert rates == approx(table["lr"], rel=gold["tolerances"]["lr_rel"])


@pytest.mark.slow
def test_the_references_checkpoint_loads_alone_and_its_predictions_give_the_evaluation(given):
    weights, root = (word.partition("=")[2] for word in given[:2])
    figures = api.evaluate(
        "cosmoflow", {"weights": weights, "data.dir": root, "data.eval_samples": 1}, precision="fp32"
    )
    metric, further = predicted_figures(api.load(weights), [api.dataset("cosmoflow", root, "validation")[0]])
    assert [metric, *further] == approx([figures["eval_metric"], *figures["further_metrics"].values()], rel=1e-4)
