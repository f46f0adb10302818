"""The package in examples/plugin, installed with pip. Commands run where it lies, which puts it on their path."""

import json
import shlex
import shutil

import pytest
import torch

from tests.support import forking
from tests.support.commands import REPOSITORY, install, mlhpc, mlhpc_json, shared
from tests.support.training import final_weights, launcher, logged, metrics, train


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    source, site = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("site")
    skipped = shutil.ignore_patterns("build", "*.egg-info")
    shutil.copytree(REPOSITORY / "examples" / "plugin", source, ignore=skipped, dirs_exist_ok=True)
    install(source, site)
    return site


def test_they_are_listed_with_their_settings_and_without_torch(site):
    listed = {entry["name"]: entry for entry in mlhpc_json("list", cwd=site)["benchmarks"]}
    assert listed["cosmoflow-pooled"]["presets"] == listed["cosmoflow"]["presets"]
    assert (listed["pendulum"]["official"], listed["pendulum"]["tunable"]) == (False, [])
    done = mlhpc("list", "pendulum", cwd=site, env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert "hparams.width=64" in done.stdout and "hparams.learning_rate=0.003" in done.stdout
    assert "mlhpc.core.config.schema" in done.stderr and "torch" not in done.stderr


@pytest.mark.slow
def test_the_changed_model_meets_cosmoflows_target_on_cosmoflows_packed_data(site, tmp_path):
    mlhpc("data", "generate", "cosmoflow", tmp_path / "data", "side=16", "--workers=1")
    mlhpc("data", "convert", "cosmoflow", tmp_path / "data", tmp_path / "packed", "--workers=1")
    result = train("cosmoflow-pooled", tmp_path / "run", f"data.dir={tmp_path / 'packed'}", "seed=1", cwd=site)
    assert (result["status"], result["target"], result["official"]) == ("success", 0.124, False)
    assert logged(tmp_path / "run", "submission_division") == ["open"]
    (scored,) = mlhpc_json("score", tmp_path / "run", cwd=site)["results"]
    assert scored["benchmark"] == "cosmoflow-pooled"


@pytest.mark.slow
def test_the_pyg_model_on_real_frames_and_two_ranks_equals_one_rank_with_twice_the_batch(site, tmp_path):
    for split in ("train", "val"):
        (tmp_path / "raw" / split).mkdir(parents=True)
        for name in ("3.extxyz.xz", "3.txt.xz") if split == "train" else ("1.extxyz.xz", "1.txt.xz"):
            (tmp_path / "raw" / split / name).symlink_to(shared(f"real/oc20/{split}/{name}"))
    mlhpc("data", "convert", "oc20", tmp_path / "raw", tmp_path / "data", "--workers=1")
    words = [f"data.dir={tmp_path / 'data'}", "data.train_samples=16", "data.eval_samples=5", "preset=mini", "seed=1"]
    words += ["max_epochs=2", "hparams.width=16", "hparams.energy_coefficient=1", "precision=fp32", "device=cpu"]
    one, two = tmp_path / "one", tmp_path / "two"
    train("oc20-schnet", one, *words, "batch_size=4", cwd=site)
    train("oc20-schnet", two, *words, "batch_size=2", cwd=site, launcher=launcher("mpiexec", 2))
    for key in ("train_loss", "eval_loss", "eval_metric"):
        assert [line[key] for line in metrics(two)] == pytest.approx([line[key] for line in metrics(one)], rel=1e-4)
    assert metrics(one)[1]["train_loss"] < metrics(one)[0]["train_loss"] and logged(two, "number_of_ranks") == [2]
    torch.testing.assert_close(final_weights(two), final_weights(one), atol=1e-5, rtol=0)


@pytest.mark.slow
def test_the_new_benchmark_meets_its_target(site, tmp_path):
    result = train("pendulum", tmp_path, "seed=1", cwd=site)
    assert result["status"] == "success" and result["eval_metric"] <= 0.06 and result["epochs"] > 1


@pytest.mark.slow
def test_the_new_benchmark_launches_scores_reports_and_packages(site, tmp_path):
    python, out = tmp_path / "python", tmp_path / "tts"
    python.write_text(f'#!/bin/sh\nexec {shlex.join(forking.python())} "$@"\n')
    python.chmod(0o755)
    words = ["data.generate.train=64", "data.generate.validation=8", "target=0.4", "seed=1", f"site.python={python}"]
    mlhpc("launch", "tts", "pendulum", f"out={out}", *words, cwd=site)
    seconds = sorted(json.loads(path.read_text())["seconds"] for path in out.glob("runs/*/result.json"))
    (scored,) = mlhpc_json("score", out, cwd=site)["results"]
    assert len(seconds) == 5 and (scored["benchmark"], scored["division"]) == ("pendulum", "open")
    assert scored["tts_minutes"] == pytest.approx(sum(seconds[1:-1]) / 180)

    mlhpc("report", out, "--out", tmp_path / "report.html", cwd=site)
    page = (tmp_path / "report.html").read_text()
    assert "pendulum" in page and "mean absolute error" in page

    entry = {"title": "Swings", "kind": "science", "authors": ["A. Student"], "organisation": "A university"}
    entry |= {"licence": "CC-BY-4.0", "write_up": "write-up.md", "dataset": "generated swings"}
    entry |= {"metric": "mean absolute error", "hardware": "a laptop"}
    (tmp_path / "entry.yaml").write_text(json.dumps(entry))
    (tmp_path / "write-up.md").write_text("A network of three layers.\n")
    words = ["--division=research", "--metadata", tmp_path / "entry.yaml", "--out", tmp_path / "bundles"]
    (packaged,) = mlhpc_json("package", out, *words, cwd=site)["results"]
    assert packaged["benchmark"] == "pendulum" and packaged["quality"] <= 0.4
