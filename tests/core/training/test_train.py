"""Whole runs: convergence, the log, the folder, and refusals."""

import json
import os
import pty
import shutil
import subprocess

import pytest
import torch

from mlhpc import rules
from tests.support.commands import REPOSITORY, forked, mlhpc, mlhpc_json
from tests.support.training import TINY, Built, final_weights, logged, metrics, official_checker, records, train

BENCHMARKS = ["cosmoflow", "deepcam", "oc20"]


def trivial_score(benchmark, data):
    """Of predicting zero, or background everywhere."""
    built = Built(benchmark, f"data.dir={data}")
    batch = built.batch(built.data.validation)
    if benchmark == "deepcam":
        return (batch["labels"] == 0).float().mean().item() / 3
    return (batch["y"] if benchmark == "cosmoflow" else batch["force"][~batch["fixed"]]).abs().mean().item()


@pytest.mark.parametrize("benchmark", BENCHMARKS)
@pytest.mark.slow
def test_the_default_run_meets_the_target_and_its_log_passes_the_official_checker(benchmark, tmp_path):
    words = ["checkpoint.every=never"] * (benchmark == "deepcam")  # it would write 0.7 GB in each epoch
    result, target = train(benchmark, tmp_path, "seed=1", *words), rules.OFFICIAL[benchmark].target
    assert (result["status"], result["official"], result["target"]) == ("success", False, target.value)
    assert target.met_by(result["eval_metric"]) and not any(
        target.met_by(line["eval_metric"]) for line in metrics(tmp_path)[:-1]
    )
    assert "the data is generated" in logged(tmp_path, "mlhpc_run")[0]["reasons"]
    accepted, complaints = official_checker(tmp_path / "mllog.txt")
    assert accepted, complaints
    trivial = trivial_score(benchmark, tmp_path / "generated-data")
    assert trivial < target.value / 2 if target.higher_is_better else trivial > 3 * target.value


@pytest.mark.parametrize(
    ("benchmark", "preset"), [("cosmoflow", "rcp-32"), ("deepcam", "rcp-256"), ("oc20", "rcp-256")]
)
def test_a_closed_run_passes_the_official_checker_but_for_counts_and_target(benchmark, preset, tmp_path):
    out, official = tmp_path / "run", rules.OFFICIAL[benchmark]
    words = [f"preset={preset}", "global_batch_size=8", "max_epochs=1", f"data.stage_dir={tmp_path / 'local'}"]
    words += ["rules=2.0.0", "checkpoint.every=never"]
    assert train(benchmark, out, *TINY[benchmark], *words)["status"] == "aborted"
    assert logged(out, "submission_division") == ["closed"]
    assert not official_checker(out / "mllog.txt")[0]
    met = {"train_samples": official.train_samples, "eval_samples": official.eval_samples}
    met[official.target.key] = official.target.value
    lines = [
        f":::MLLOG {json.dumps({**record, 'value': met.get(record['key'], record['value'])})}\n"
        for record in records(out)
    ]
    (tmp_path / "mended.txt").write_text("".join(lines))
    for rule_set in rules.RULE_SETS:
        accepted, complaints = official_checker(tmp_path / "mended.txt", rule_set)
        assert accepted, complaints


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    out = tmp_path_factory.mktemp("run") / "données = a, 'b'"
    words = [word for word in TINY["cosmoflow"] if not word.startswith(("seed", "warmup"))]
    train("cosmoflow", out, *words, "max_epochs=2", "hparams.dropout=0.5")
    return out


def test_the_saved_config_repeats_the_run_and_warm_up_leaves_no_trace(run, tmp_path):
    train("cosmoflow", tmp_path, "--config", run / "config.yaml", "warmup_batches=0")
    torch.testing.assert_close(final_weights(tmp_path), final_weights(run), rtol=0, atol=0)


def test_the_log_tells_the_truth(run):
    found = {record["key"]: record for record in records(run)}
    order = [
        key
        for key in found
        if key in ("init_start", "init_stop", "cache_clear", "run_start", "epoch_start", "run_stop")
    ]
    assert order == ["init_start", "init_stop", "cache_clear", "run_start", "epoch_start", "run_stop"]
    result = json.loads((run / "result.json").read_text())
    assert found["run_stop"]["metadata"]["status"] == result["status"] == "aborted"
    assert result["seconds"] == (found["run_stop"]["time_ms"] - found["run_start"]["time_ms"]) / 1000
    assert found["seed"]["value"] == result["seed"] > 0
    assert found["accelerators_per_node"]["value"] == (result["hardware"]["device"] == "cuda")


def test_each_run_gets_a_fresh_seed_and_an_unflushed_cache_is_logged(run, tmp_path):
    words = [word for word in TINY["cosmoflow"] if not word.startswith("seed")]
    result = train("cosmoflow", tmp_path, *words, "max_steps=1", "cache.flush=false")
    assert [result["seed"]] != logged(run, "seed")
    assert logged(tmp_path, "cache_clear") == [False] and "caches were not flushed" in result["unofficial_because"]


def test_a_terminal_gets_a_progress_bar(tmp_path):
    reader, terminal = pty.openpty()
    words = ["train", "cosmoflow", f"out={tmp_path}", *TINY["cosmoflow"], "max_epochs=1"]
    subprocess.run(
        [*forked(), *words], stderr=terminal, stdout=subprocess.DEVNULL, check=True, env={**os.environ, "TERM": "xterm"}
    )
    assert "━" in os.read(reader, 2**16).decode(errors="replace")


@pytest.mark.slow
def test_refusals_are_short_and_leave_everything_as_it_was(run, tmp_path):
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    torch.save({"state_dict": {"weight": os.getcwd}}, tmp_path / "code.pt")
    cases = [
        (["cosmoflow", "hparams.dropuot=0.1"], "did you mean hparams.dropout?"),
        (["cosmoflow", "hparams.dropout=1"], "hparams.dropout must be at least 0 and below 1"),
        (["cosmoflow", f"data.dir={tmp_path / 'absent'}"], "absent does not exist"),
        (["oc20", *TINY["oc20"], f"weights={run / 'checkpoint.pt'}"], "is a checkpoint of cosmoflow, not of oc20"),
        (["oc20", *TINY["oc20"], f"weights={tmp_path / 'code.pt'}"], "it asks to run code"),
        (["cosmoflow", "device=cuda"], "device=cuda, but"),
        (["cosmoflow", f"out={run}"], "already holds a run"),
        (["cosmoflow", f"out={run}", "resume=true", "batch_size=2"], "cannot resume with 2"),
        (["cosmoflow", f"data.dir={run / 'generated-data'}", "batch_size=3"], "do not divide into global batches of 3"),
    ]
    for words, said in cases:
        done = mlhpc(
            "train", words[0], f"out={tmp_path / 'out'}", *words[1:], status=2, env={"CUDA_VISIBLE_DEVICES": ""}
        )
        assert said in done.stderr and done.stderr.count("\n") == 1, done.stderr
    assert {path: path.read_bytes() for path in run.rglob("*") if path.is_file()} == before
    assert not (tmp_path / "out" / "mllog.txt").exists()


def test_a_run_folder_of_format_1_resumes(tmp_path):
    out = shutil.copytree(REPOSITORY / "tests" / "formats" / "run-1", tmp_path / "run")
    (first,) = metrics(out)
    figures = mlhpc_json(
        "evaluate",
        "cosmoflow",
        "--config",
        out / "config.yaml",
        f"weights={out / 'checkpoint.pt'}",
        f"data.dir={out / 'generated-data'}",
    )
    assert figures["eval_metric"] == pytest.approx(first["eval_metric"], rel=1e-5)
    assert train("cosmoflow", out, "resume=true", "max_epochs=2")["steps"] == 4
    assert metrics(out)[0] == first
