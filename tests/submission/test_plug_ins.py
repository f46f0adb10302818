"""A benchmark that MLCommons does not know is valid when its log is whole and converged, and always unofficial."""

import pytest

import mlhpc
from mlhpc.formats.mllog import RunLog
from mlhpc.rules import BenchmarkRules, Target
from mlhpc.submission.reading import run
from tests.support.logs import ORIGIN_MS
from tests.support.steps import SMALL
from tests.support.training import TINY, train

RULES = BenchmarkRules(Target("eval_skill", "skill", 0.5, True), 3)
PLUG_IN = """
import dataclasses
from mlhpc.benchmarks.cosmoflow.spec import COSMOFLOW
from mlhpc.rules import BenchmarkRules, Target
RULES = BenchmarkRules(Target("eval_misfit", "misfit", 9.0, False), 3)
TIDES = dataclasses.replace(COSMOFLOW, name="tides", rules=RULES)
"""


def write_logs(folder, qualities, stated=RULES, whole=True):
    for index, quality in enumerate(qualities):
        with (folder / f"result_{index}.txt").open("w") as stream:
            log, header = RunLog(stream), {"submission_benchmark": "waves", "submission_division": "open"}
            for key, value in {**header, "seed": index, "number_of_nodes": 1, "accelerators_per_node": 0}.items():
                log.event(key, value, time_ms=ORIGIN_MS)
            log.eligibility([], stated)
            log.start("run_start", time_ms=ORIGIN_MS)
            log.event("eval_skill", quality, time_ms=ORIGIN_MS + 1, epoch_num=1)
            if whole:
                log.end("run_stop", time_ms=ORIGIN_MS + 60_000 * (index + 1), status="success")
    return folder


@pytest.mark.parametrize("installed", [True, False])
@pytest.mark.parametrize(("metric", "field", "minutes"), [("tts", "tts_minutes", 2), ("throughput", "ttta_minutes", 3)])
def test_whole_and_converged_logs_pass_and_are_unofficial(
    tmp_path, cli, monkeypatch, installed, metric, field, minutes
):
    if installed:
        monkeypatch.setattr(run, "rules_of", {"waves": RULES}.get)
    write_logs(tmp_path, [0.6, 0.7, 0.8], None if installed else RULES)
    (result,) = cli("check", tmp_path, "--metric", metric, "--json").json["results"]
    assert (result[field], result["unofficial"], result["errors"]) == (minutes, True, [])
    assert (result["noncompliant_scored_logs"], result["rcp"]) == ([], None) and "checkers" not in result
    if metric == "throughput":
        cli("prune", tmp_path)


@pytest.mark.parametrize(
    ("code", "logs"),
    [
        ("not-converged", {"qualities": [0.6, 0.4, 0.4]}),
        ("too-few-runs", {"qualities": [0.6, 0.6]}),
        ("log-truncated", {"qualities": [0.6] * 3, "whole": False}),
        ("unknown-benchmark", {"qualities": [0.6] * 3, "stated": None}),
    ],
)
def test_other_logs_have_no_score(tmp_path, cli, code, logs):
    (result,) = cli("score", write_logs(tmp_path, **logs), "--metric", "tts", "--json", status=1).json["results"]
    assert code in result["errors"] and result["unofficial"]


def test_a_real_run_is_checked_where_its_plug_in_is_not_installed(tmp_path, cli):
    (tmp_path / "tides.py").write_text(PLUG_IN)
    (metadata := tmp_path / "tides-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: tides\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[mlhpc.benchmarks]\ntides = tides:TIDES\n")
    trained = train("tides", tmp_path / "run", *TINY["cosmoflow"], cwd=tmp_path)  # python -m looks there
    (result,) = cli("check", tmp_path / "run", "--json").json["results"]
    assert "tides is not an MLPerf HPC benchmark" in result["unofficial_because"]
    assert result["runs"][0]["minutes"] == pytest.approx(trained["seconds"] / 60)
    assert result["peak_host_memory_bytes"] == trained["peak_host_memory_bytes"] > 0


def test_the_leaderboard_ranks_a_derived_run_with_its_base_where_its_plug_in_is_not_installed(tmp_path, cli):
    derived = mlhpc.derive("narrow", "", base="cosmoflow", benchmark=mlhpc.find("cosmoflow").benchmark())
    for seed, benchmark in enumerate([derived, "cosmoflow"]):
        mlhpc.train(benchmark, SMALL, out=tmp_path / str(seed), seed=seed, target=9, hparams={"conv_size": 1})
    (board,) = cli("leaderboard", tmp_path / "0", tmp_path / "1", "--out", tmp_path / "site", "--json").json["boards"]
    assert (board["benchmark"], len(board["rows"])) == ("cosmoflow", 2)
