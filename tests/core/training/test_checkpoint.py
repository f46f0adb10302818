"""A checkpoint knows its model and its data."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from torch import nn

import mlhpc
from mlhpc.core.config import loader
from mlhpc.core.training import checkpoint
from mlhpc.core.training.evaluate import evaluate
from mlhpc.errors import InputError
from mlhpc.formats import checkpoint_header
from tests.support.commands import REPOSITORY
from tests.support.training import settings_of

COSMOFLOW = mlhpc.find("cosmoflow")
RUN = {"max_epochs": 1, "seed": 1, "precision": "fp32", "warmup_batches": 0, "threads": 1}
CUBES = {"data.generate": {"train": 8, "validation": 4, "side": 4}, "hparams": {"n_conv_layers": 1, "conv_size": 2}}


def evaluated(description, *words):
    with torch.random.fork_rng(devices=[]):
        settings = loader.load_for_evaluation(description, None, [*words, "precision=fp32", "threads=1"])
        return evaluate(description, settings)


def content(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    out = tmp_path_factory.mktemp("checkpoint") / "run"
    mlhpc.train("cosmoflow", {**CUBES, **RUN, "hparams.apply_log": False, "hparams.l2": 0.5}, out=out)
    return out


def test_evaluate_gives_the_runs_figures_from_the_checkpoint_alone(run, tmp_path):
    result, moved = json.loads((run / "result.json").read_text()), shutil.copy(run / "checkpoint.pt", tmp_path)
    for words in ([f"weights={run}"], [f"weights={moved}", f"data.dir={run / 'generated-data'}"]):
        figures = evaluated(COSMOFLOW, *words)
        assert [figures[key] for key in ("eval_metric", "eval_loss")] == pytest.approx(
            [result["eval_metric"], result["eval_loss"]], rel=1e-6
        )
    with pytest.raises(InputError, match=r"was trained with hparams\.apply_log=false, not true"):
        evaluated(COSMOFLOW, f"weights={run}", "hparams.apply_log=true")


def test_weights_bring_the_model_but_not_the_recipe(run, tmp_path, capsys):
    settings = settings_of("cosmoflow", f"weights={run}")
    assert (settings.weights, settings.data.generate.side) == (run / "checkpoint.pt", 4)
    assert (settings.hparams.apply_log, settings.hparams.conv_size, settings.hparams.l2) == (False, 2, 0)
    mlhpc.train("cosmoflow", {**CUBES, **RUN, "hparams.apply_log": True}, weights=run, out=tmp_path)
    first_line, warning, *_ = capsys.readouterr().err.splitlines()
    assert "preset mini" in first_line and "was trained with hparams.apply_log=false" in warning
    program = "import sys; from mlhpc.cli.main import main; main(sys.argv[1:]); sys.exit('torch' in sys.modules)"
    words = [sys.executable, "-c", program, "train", "cosmoflow", f"weights={run}", "--cfg"]
    assert "conv_size: 2\n" in subprocess.run(words, capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize(
    ("name", "trained"),
    [
        ("oc20", {"target_mean": -80.0, "grad_target_std": 1.0}),
        ("openfold", {"num_recycling_iters": 1, "max_templates": 0, "masked_msa_replace_fraction": 0.5}),
    ],
)
def test_weights_bring_the_units_and_the_inputs_which_a_run_may_still_change(name, trained, tmp_path):
    stored = {f"hparams.{key}": value for key, value in trained.items()}
    checkpoint.save(path := tmp_path / "model.pt", name, {"settings": stored})
    assert trained.items() <= vars(settings_of(name, f"weights={path}").hparams).items()
    changed = settings_of(name, f"weights={path}", f"{next(iter(stored))}=2")
    assert not checkpoint.review_settings(path, mlhpc.find(name), changed, strict=True)


def test_the_preset_is_in_the_first_line_even_if_more_samples_are_generated(tmp_path, capsys):
    mlhpc.train("cosmoflow", {**CUBES, **RUN}, batch_size=3, out=tmp_path)
    first_line, second, *_ = capsys.readouterr().err.splitlines()
    assert "preset mini" in first_line and "generated 9 training samples, not 8" in second


def test_a_checkpoint_of_the_first_release_goes_by_the_config_beside_it(tmp_path):
    old = REPOSITORY / "tests" / "formats" / "run-1"
    figures = evaluated(COSMOFLOW, f"weights={old}", f"data.dir={old / 'generated-data'}")
    assert figures["eval_metric"] == pytest.approx(json.loads((old / "result.json").read_text())["eval_metric"], 1e-5)
    alone = tmp_path / shutil.copy(old / "checkpoint.pt", tmp_path)
    assert "not beside it" in checkpoint.review_settings(alone, COSMOFLOW, settings_of("cosmoflow"), strict=True)[0]


def test_a_plug_ins_own_hyperparameters_come_with_its_checkpoint(tmp_path):
    class Own:
        gain: float = 1.0
        noise: float = mlhpc.setting(0.0, "only of training", shapes_model=False)

    class Scaled(mlhpc.Benchmark):
        def model(self):
            return nn.Linear(2, 1)

        def loss(self, model, batch):
            return mlhpc.Loss(model(self.settings.hparams.gain * batch["x"]).abs().sum(), len(batch["x"]))

        def score(self, model, batch):
            total, count, *_ = self.loss(model, batch)
            return mlhpc.Totals(total, total, count)

    parts = {"metric": "error", "target": 0, "hparams": Own, "generate": lambda random: {"x": random.rand(2)}}
    scaled = mlhpc.define("scaled", "", benchmark=Scaled, **parts)
    result = mlhpc.train(scaled, RUN, hparams={"gain": 9, "noise": 1}, out=tmp_path)
    assert evaluated(scaled, f"weights={tmp_path}")["eval_metric"] == pytest.approx(result["eval_metric"], rel=1e-6)
    hparams = loader.load(scaled, None, [f"weights={tmp_path}"]).hparams
    assert (hparams.gain, hparams.noise) == (9, 0)


def test_deepcams_input_is_scaled_as_in_its_training(tmp_path):
    trained = {"shape": [32, 32, 2], "minval": [0.0, 1.0], "maxval": [2.0, 3.0]}
    checkpoint.save(tmp_path / "model.pt", "deepcam", {"facts": trained, "model": nn.Linear(1, 1).state_dict()})
    other = {"shape": [64, 64, 2], "minval": [5.0, 5.0], "maxval": [6.0, 6.0]}
    assert checkpoint.trained_facts(tmp_path / "model.pt", mlhpc.find("deepcam"), other) == trained | {
        "shape": [64, 64, 2]
    }
    with pytest.raises(InputError, match="has the shape"):
        checkpoint.trained_facts(tmp_path / "model.pt", mlhpc.find("deepcam"), other | {"minval": [5.0]})


def test_reading_a_header_runs_no_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"format": 1, "benchmark": "oc20", "model": Trap()}, tmp_path / "trap.pt")
    assert checkpoint_header.read(tmp_path / "trap.pt")["benchmark"] == "oc20" and not (tmp_path / "ran").exists()


@pytest.mark.parametrize("first_release", [False, True])
def test_a_resume_takes_moved_data_refuses_other_data_and_keeps_the_first_record(first_release, run, tmp_path):
    out = shutil.copytree(REPOSITORY / "tests" / "formats" / "run-1" if first_release else run, tmp_path / "run")
    before, data = content(out), shutil.copytree(out / "generated-data", tmp_path / "data")
    for split in ("train", "validation"):
        other = shutil.copytree(data, tmp_path / split)
        first, second, *_ = sorted((other / split).iterdir())
        shutil.copy(first, second)
        with pytest.raises(InputError, match=f"other data: sample 1 of the {split} split differs"):
            mlhpc.train("cosmoflow", {"data.dir": other}, out=out, resume=True, max_epochs=2)
    assert content(out) == before
    assert mlhpc.train("cosmoflow", {"data.dir": data}, out=out, resume=True, max_epochs=2)["epochs"] == 2
    for kept, name in (("config.1.yaml", "config.yaml"), ("result.1.json", "result.json")):
        assert (out / kept).read_bytes() == before[out / name]
