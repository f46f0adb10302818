"""Every value of parity/deepcam/golden.json."""

import h5py
import numpy as np
import pytest
import torch
from pytest import approx

from mlhpc import api
from mlhpc.benchmarks.deepcam.benchmark import DeepCam, iou
from mlhpc.benchmarks.deepcam.model import DeepLab
from mlhpc.benchmarks.deepcam.optimizer import learning_rate, make_optimizer
from mlhpc.cli.main import main
from mlhpc.core.config.settings import Batching
from mlhpc.core.data.sampler import validation_share
from mlhpc.core.kernels import convolution
from mlhpc.errors import InputError
from tests.support.commands import shared
from tests.support.training import (
    TWO_RANK_BACKEND,
    Built,
    each_way,
    evaluate,
    final_weights,
    golden,
    hparams,
    launcher,
    logged,
    metrics,
    norm,
    parity_weights,
    predicted_figures,
    records,
    settings_of,
    train,
)


def batches_of(*arguments, **named):
    return [draws[:, 0].tolist() for draws in DeepCam.sampler.shard(*arguments, **named)]


@pytest.fixture(scope="module")
def gold():
    return golden("deepcam")


@pytest.fixture(scope="module")
def initial():
    return {name: torch.from_numpy(value) for name, value in parity_weights("deepcam").items()}


@pytest.fixture(scope="module")
def given(initial, tmp_path_factory):
    path = tmp_path_factory.mktemp("deepcam") / "model_step_0.cpt"
    state = {f"module.{name}": value for name, value in initial.items()}
    torch.save({"step": 0, "epoch": 0, "model": state, "optimizer": {"state": {}, "param_groups": []}}, path)
    return [f"weights={path}", f"data.dir={shared('parity/deepcam/data')}"]


def check_logits(logits, wanted, tolerance, probes_only=False):
    logits = logits.detach().double()
    for probe in wanted["probes"]:
        assert logits[probe["sample"], :, probe["row"], probe["col"]].tolist() == approx(probe["logits"], abs=tolerance)
    if not probes_only:
        rows = logits.transpose(0, 1).flatten(1)
        found = {"mean": rows.mean(1), "std": rows.std(1, correction=0), "min": rows.amin(1), "max": rows.amax(1)}
        for name, values in found.items():
            assert values.tolist() == approx(wanted[f"class_{name}"], abs=tolerance)


def logits_of(built, source):
    with torch.no_grad(), built.hardware.autocast():
        return built.model(built.benchmark.normalised(built.batch(source)))


def test_files_and_inputs(gold, given):
    built, wanted = Built("deepcam", given[1]), gold["inputs"]
    assert [[path.rpartition("/")[2] for path in source.files()] for source in built.data.sources] == list(
        gold["files"].values()
    )
    assert built.data.facts["shape"][:2] == gold["size"]
    batch = built.batch(built.data.train)
    inputs = built.benchmark.normalised(batch).double()
    assert inputs.mean((0, 2, 3)).tolist() == approx(wanted["channel_mean"], abs=gold["tolerances"]["inputs_abs"])
    assert inputs[0, :, 0, 0].tolist() == approx(wanted["first_pixel"], abs=gold["tolerances"]["inputs_abs"])
    assert batch["labels"].flatten().bincount().tolist() == wanted["label_pixels"]


@pytest.mark.parametrize(("channels_last", "as_if_large"), [(True, False), (True, True), (False, False)])
def test_network(gold, given, initial, channels_last, as_if_large, monkeypatch):
    if as_if_large:
        monkeypatch.setattr(convolution, "_LEAST_MULTIPLICATIONS", 0)
        monkeypatch.setattr("mlhpc.benchmarks.deepcam.model._WORTH_REMAKING", 0)
    built, tolerances = Built("deepcam", *given, f"channels_last={channels_last}"), gold["tolerances"]
    model, validation, wanted = built.model.eval(), built.data.validation, gold["eval"]
    assert list(model.state_dict()) == list(initial)
    logits = logits_of(built, validation)
    check_logits(logits, wanted["logits"], tolerances["logits_abs"])
    pixels = logits.argmax(1).flatten().bincount().tolist()
    assert pixels == approx(wanted["predicted_pixels"], abs=tolerances["predicted_pixels_abs"])
    with torch.no_grad():
        scores = [built.benchmark.score(model, built.batch(validation, [index])) for index in range(3)]
        wide = np.random.RandomState(gold["seed"]).random_sample(gold["wide"]["shape"]).astype(np.float32)
        check_logits(model(torch.from_numpy(wide)), gold["wide"]["logits"], tolerances["logits_abs"])
    assert [score.loss.item() for score in scores] == approx(wanted["per_sample_loss"], rel=tolerances["loss_rel"])
    assert [score.metric.item() for score in scores] == approx(wanted["per_sample_iou"], abs=tolerances["iou_abs"])

    wanted = gold["gradient"]
    model.train()
    check_logits(logits_of(built, built.data.train), wanted["logits"], tolerances["logits_abs"])
    total, count, step_records = built.benchmark.loss(model, built.batch(built.data.train))
    (total / count).backward()
    assert (total / count).item() == approx(wanted["loss"], rel=tolerances["loss_rel"])
    assert step_records()[0].item() == approx(wanted["iou"], abs=tolerances["iou_abs"])
    norms = {name: norm(value.grad) for name, value in model.named_parameters()}
    assert norms == approx(wanted["norms"], rel=tolerances["gradient_norm_rel"])
    assert norm(list(norms.values())) == approx(wanted["global_norm"], rel=tolerances["global_norm_rel"])


def test_bfloat16_stays_near(gold, given):
    built, tolerances = Built("deepcam", *given, precision="bf16"), gold["tolerances"]
    built.model.eval()
    check_logits(logits_of(built, built.data.validation), gold["eval"]["logits"], tolerances["bf16_logits_abs"], True)
    for entry, source in (("eval", built.data.validation), ("gradient", built.data.train)):
        with torch.no_grad(), built.hardware.autocast():
            total, count, _ = built.benchmark.loss(built.model.train(entry == "gradient"), built.batch(source))
        assert (total / count).item() == approx(gold[entry]["loss"], rel=tolerances["bf16_loss_rel"])


@each_way
@pytest.mark.gpu
def test_evaluate_command(gold, given, extra):
    figures = evaluate("deepcam", *given, *extra, "precision=fp32", "eval_batch_size=2")
    assert figures["eval_loss"] == approx(gold["eval"]["loss"], rel=gold["tolerances"]["loss_rel"])
    assert figures["eval_metric"] == approx(gold["eval"]["iou"], abs=gold["tolerances"]["iou_abs"])


@pytest.mark.parametrize("name", ["adam", "adamw", "lamb", "accumulate", "two_ranks"])
@each_way
@pytest.mark.gpu
def test_training_run(gold, given, extra, initial, name, tmp_path):
    wanted, tolerances = gold["runs"][name], gold["tolerances"]
    values = dict(wanted["hyperparameters"])
    ranks, size, epochs = (values.pop(key) for key in ("ranks", "local_batch_size", "epochs"))
    accumulation = values["gradient_accumulation_frequency"]
    for epoch, orders in enumerate(wanted["order"]):
        for rank, names in enumerate(orders):
            batches = batches_of(4, Batching(ranks, size, accumulation), rank, epoch, seed=epoch)
            assert [gold["files"]["train"][index] for batch in batches for index in batch] == names

    words = [*given, *hparams(values), f"batch_size={size}", f"max_epochs={epochs}", "log_every=1", "precision=fp32"]
    words += [f"checkpoint.every={epochs}", f"warmup_batches={ranks - 1}"]  # one run shows that it leaves no trace
    words += [f"data.workers={accumulation % 2}"]  # some runs with loader workers, and some without
    words += [TWO_RANK_BACKEND]
    train("deepcam", tmp_path, *words, *extra, launcher=launcher("torchrun", ranks) if ranks > 1 else None)
    rates = [record for record in records(tmp_path) if record["key"] == "learning_rate"]
    rates = [record["value"] for record in rates if record["metadata"]["step_num"] % accumulation == 0]
    assert rates == approx(wanted["lr"], abs=tolerances["lr_abs"])
    assert logged(tmp_path, "train_loss") == approx(wanted["train_loss"], rel=tolerances["run_train_loss_rel"])
    assert logged(tmp_path, "train_accuracy") == approx(wanted["train_iou"], abs=tolerances["run_iou_abs"])
    lines = metrics(tmp_path)
    means = accumulation * np.reshape(wanted["train_loss"], (epochs, -1)).mean(1)
    assert [line["train_loss"] for line in lines] == approx(means.tolist(), rel=tolerances["run_train_loss_rel"])
    assert [line["eval_loss"] for line in lines] == approx(wanted["eval_loss"], rel=tolerances["run_eval_loss_rel"])
    assert [line["eval_metric"] for line in lines] == approx(wanted["eval_iou"], abs=tolerances["run_iou_abs"])
    final = final_weights(tmp_path)
    changes = {key: norm(final[key] - initial[key]) for key in wanted["change_norms"]}
    assert changes == approx(wanted["change_norms"], rel=tolerances["run_change_norm_rel"])


def test_learning_rates(gold):
    for table in gold["lr_tables"]:
        settings = settings_of("deepcam", *hparams({key: table[key] for key in table.keys() - {"updates", "lr"}}))
        rates = [learning_rate(settings.hparams, update) for update in table["updates"]]
        assert rates == approx(table["lr"], abs=gold["tolerances"]["lr_abs"])


def test_optimizers(gold):
    given = gold["optimizer_cases"]
    for case in given["cases"]:
        parameters = [torch.nn.Parameter(torch.tensor(values)) for values in given["parameters"]]
        settings = settings_of("deepcam", *hparams({key: case[key] for key in case.keys() - {"lr", "final"}}))
        optimizer = make_optimizer(parameters, settings.hparams)
        optimizer.param_groups[0]["lr"] = case["lr"]
        for gradients in given["gradients"]:
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.grad = torch.tensor(gradient)
            optimizer.step()
        for parameter, final in zip(parameters, case["final"], strict=True):
            assert parameter.tolist() == approx(final, abs=gold["tolerances"]["optimizer_cases_abs"])


def test_iou(gold):
    for case in gold["iou_cases"]:
        found = iou(torch.tensor(case["prediction"]), torch.tensor(case["label"])).mean().item()
        assert found == approx(case["iou"], abs=gold["tolerances"]["iou_cases_abs"])


def test_sharding(gold):
    wanted = gold["sharding"]
    ranks, batching = range(wanted["ranks"]), Batching(wanted["ranks"], wanted["local_batch_size"], 1)
    for epoch, orders in enumerate(wanted["train"]):
        assert [batches_of(wanted["train_files"], batching, rank, epoch, 5) for rank in ranks] == orders
    assert [validation_share(wanted["validation_files"], rank, len(ranks)) for rank in ranks] == wanted["validation"]


def test_fresh_weights_have_the_references_statistics(gold):
    torch.manual_seed(0)
    model = DeepLab(16)
    assert sum(parameter.numel() for parameter in model.parameters()) == 56_454_720
    for name, wanted in gold["init"].items():
        weight = model.get_parameter(name).detach()
        assert weight.std().item() == approx(wanted["std"], rel=gold["tolerances"]["init_std_rel"]), name
        assert weight.abs().max().item() == approx(wanted["absmax"], rel=0.25), name  # tells normal from uniform


@pytest.mark.slow
def test_the_references_checkpoint_needs_the_statistics_and_its_predictions_give_the_evaluation(given, tmp_path):
    weights, root = (word.partition("=")[2] for word in given)
    figures = api.evaluate("deepcam", {"weights": weights, "data.dir": root}, precision="fp32")
    model = api.load(weights, {"data.dir": root})
    metric, further = predicted_figures(model, api.dataset("deepcam", root, "validation"))
    assert [metric, *further] == approx([figures["eval_metric"], *figures["further_metrics"].values()], rel=1e-3)
    with pytest.raises(InputError, match=r"does not say how its input was scaled; give data\.dir"):
        api.load(weights)
    with pytest.raises(InputError, match=r"shape \(16, 32, 32\), and this model takes \(rows, columns, 16\)"):
        model.predict(np.zeros((16, 32, 32)))

    path = min(shared("parity/deepcam/data/validation").iterdir())
    assert main(["predict", weights, str(path), "--out", str(tmp_path)]) == 0  # with the statistics beside the input
    with h5py.File(tmp_path / f"{path.stem}.mask.h5") as written, h5py.File(path) as stored:
        fields = stored["climate/data"][()]
        assert np.array_equal(written["climate/labels_0"], model.predict(fields)["mask"])
        assert np.array_equal(fields, stored["climate/data"]) and (tmp_path / f"{path.stem}.png").exists()
