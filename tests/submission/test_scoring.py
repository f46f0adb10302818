"""The rules' arithmetic, and `mlhpc score`."""

import csv
import io
import itertools
import json
import math
import re
import statistics
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from mlperf_logging.rcp_checker import rcp_checker

from mlhpc.rules import OFFICIAL
from mlhpc.submission import has_convergence_point, score
from mlhpc.submission.reading import records
from mlhpc.submission.scoring import arithmetic, rcp, tables
from tests.support.commands import mlhpc, mlhpc_json
from tests.support.logs import errors, found, log_text, system, write_launch, write_log, write_runs, write_tree

CRASHED = {"status": None}


@given(st.lists(st.integers(1, 50) | st.just(math.inf), min_size=5, max_size=12))
def test_the_median_window_has_the_median_score(times):
    def olympic(window):
        return math.inf if window.count(math.inf) > 1 else sum(sorted(window)[1:4]) / 3

    scores = [olympic(times[first : first + 5]) for first in range(len(times) - 4)]
    assert arithmetic.olympic_mean(times[arithmetic.median_window(times, 5)]) == statistics.median_high(scores)


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(1, 5)), max_size=8))
def test_most_at_once_is_the_count_at_the_busiest_moment(runs):
    spans = [(start, start + length) for start, length in runs]
    assert arithmetic.most_at_once(spans) == max(sum(a < moment + 0.5 < b for a, b in spans) for moment in range(15))


@pytest.mark.parametrize(("benchmark", "rule_set"), [(name, v) for name in OFFICIAL for v in OFFICIAL[name].rule_sets])
def test_reference_points_are_those_of_the_official_checker(benchmark, rule_set):
    checker = rcp_checker.RCP_Checker("hpc", rule_set, benchmark, False)
    points = list(checker.pruned_rcp_data.values())
    between = [checker._create_interp_rcp(low["BS"] + 7, low, high)[1] for low, high in itertools.pairwise(points)]
    for point in points + between:
        ours = rcp.reference(benchmark, rule_set, point["BS"])
        assert (ours.mean, ours.limit) == pytest.approx((point["RCP Mean"], point["Min Epochs"]), rel=1e-9)
    assert has_convergence_point(benchmark, 1, rule_set) and has_convergence_point(
        benchmark, points[-1]["BS"], rule_set
    )
    assert not has_convergence_point(benchmark, points[-1]["BS"] + 1, rule_set)


def test_time_to_solution_is_raw_as_packaged_and_normalised(tmp_path):
    folder = write_tree(tmp_path, runs=[{"epochs": epochs} for epochs in (6, 6, 7, 7, 9)])
    (folder / "scaling.json").write_text('{"scaling_factor": 1.5}')
    (result,) = score(tmp_path)
    figures = result.figures
    assert (figures.tts_raw_minutes, figures.tts_minutes, figures.scale) == (12, 18, 8)
    assert figures.tts_rcp_normalised_minutes == pytest.approx(12 * (125 / 18) / (20 / 3))
    assert result.passed and found(result, "scaling-mismatch")


@pytest.mark.parametrize(
    "content", ["", "[]", '{"scaling_factor": "x"}', '{"scaling_factor": NaN}', '{"scaling_factor": 0}']
)
def test_an_unusable_scaling_file_is_an_error(tmp_path, content):
    (write_runs(tmp_path) / "scaling.json").write_text(content)
    assert errors(score(tmp_path, "tts")[0]) == ["scaling-invalid"]


def test_one_invalid_run_takes_the_slowest_place_and_two_leave_no_result(tmp_path):
    (one,) = score(write_runs(tmp_path, [CRASHED, {}, {}, {}, {}]), "tts")
    assert one.passed and one.figures.tts_raw_minutes == 13 and found(one, "log-truncated")
    (two,) = score(write_runs(tmp_path, [CRASHED, CRASHED, {}, {}, {}]), "tts")
    assert two.figures.tts_raw_minutes is None and "too-many-failures" in errors(two)


def test_extra_runs_are_ordered_by_their_start_and_the_slower_middle_window_counts(tmp_path):
    minutes = [10, 10, 10, 10, 13, 16, 19, 22]  # the windows score 10, 11, 13 and 16
    (result,) = score(
        write_runs(tmp_path, [{"start": -100 * i, "minutes": m} for i, m in enumerate(minutes[::-1])]), "tts"
    )
    assert result.figures.tts_raw_minutes == 13
    assert result.figures.window == [f"result_{index}.txt" for index in (5, 4, 3, 2, 1)]


@pytest.mark.parametrize("metric", ["tts", "throughput"])
@pytest.mark.parametrize(
    ("code", "runs"),
    [
        ("no-logs", []),
        ("too-few-runs", [{}] * 4),
        ("too-few-runs", [{"benchmark": "cosmoflow"}] * 9),
        ("mixed-benchmarks", [{}] * 5 + [{"benchmark": "oc20"}]),
        ("mixed-divisions", [{}] * 4 + [{"submission_division": "open"}]),
    ],
)
def test_a_folder_that_can_have_no_score_says_why(tmp_path, cli, metric, code, runs):
    (result,) = cli("score", write_runs(tmp_path, runs), "--metric", metric, "--json", status=1).json["results"]
    assert result["errors"] == [code] and result.get("tts_raw_minutes") is result.get("ttta_minutes") is None


@pytest.mark.parametrize("metric", ["tts", "throughput"])
def test_equal_seeds_are_an_error_however_they_are_spelt(tmp_path, metric):
    (result,) = score(write_runs(tmp_path, [{}, {}, {}, {}, {"seed": "2"}], benchmark="oc20"), metric)
    assert errors(result) == ["seed-duplicate"] and "result_1.txt" in found(result, "seed-duplicate")[0].message


def test_throughput_of_a_launch_counts_only_valid_runs_at_one_moment_as_proof(tmp_path):
    folder = write_launch(tmp_path, "throughput", [{}] * 5 + [{"start": 14, "minutes": 6}])
    write_log(folder / "pruned_results/result_6.txt", seed=7, minutes=90)
    figures = score(folder)[0].figures
    assert (figures.T, figures.S, figures.M_scored, figures.ttta_minutes) == (64, 8, 6, 20)
    assert (figures.models_per_minute, figures.proven_scale) == (0.3, 48)


@pytest.mark.parametrize(
    "text",
    [
        log_text(seed=9, status=None),
        log_text(seed=9, status="aborted"),
        log_text(seed=9, quality=0.5),
        log_text(seed=9, opt_name="SGD"),
        log_text(seed=9, train_samples=64, reasons=["generated data"]),
        log_text("oc20", seed=9),
        "slurmstepd: error: node failure\n",
        "",
    ],
    ids=["crashed", "aborted", "off target", "non-compliant", "trial", "other benchmark", "junk", "empty"],
)
@pytest.mark.parametrize(("rule_set", "severity"), [("3.0.0", "error"), ("2.0", "warning"), ("v1", "warning")])
def test_an_invalid_pruned_log_is_named_and_proves_nothing(tmp_path, text, rule_set, severity):
    path = write_log(write_launch(tmp_path, "throughput") / "pruned_results/result_5.txt")
    path.write_text(text)
    (result,) = score(tmp_path, rule_set=rule_set)
    assert [(finding.file, finding.severity) for finding in found(result, "pruned-invalid")] == [(path, severity)]
    assert (result.figures.proven_scale, result.figures.invalid_pruned_logs) == (40, ["pruned_results/result_5.txt"])


def test_a_copy_among_the_pruned_logs_proves_no_more(tmp_path):
    original = write_launch(tmp_path, "throughput") / "result_0.txt"
    write_log(tmp_path / "pruned_results/result_9.txt").write_bytes(original.read_bytes())
    assert score(tmp_path)[0].figures.proven_scale == 40


def test_instances_that_share_a_cpu_node_have_a_fraction_for_a_size(tmp_path):
    laptop = system(1, accelerators_per_node="0")
    (result,) = score(write_launch(tmp_path, "throughput", 5, laptop, number_of_nodes=1, accelerators_per_node=0))
    assert (result.figures.S, result.figures.S_source) == (0.2, "upper_bound") and found(result, "shared-node")
    assert not found(result, "scale-exceeds-system")


def test_convergence_is_judged_by_the_effective_batch_where_the_log_states_it(tmp_path):
    (ours,) = score(write_runs(tmp_path, gradient_accumulation_frequency=8, effective_batch_size=1024), "tts")
    assert (ours.rcp.batch_size, ours.rcp.verdict) == (1024, "fail") and found(ours, "rcp-batch-differs")
    (theirs,) = score(write_runs(tmp_path, gradient_accumulation_frequency=8), "tts")
    assert (theirs.rcp.batch_size, theirs.rcp.verdict) == (128, "pass") and found(theirs, "rcp-batch-differs")


def test_a_trial_is_timed_to_its_own_target_and_labelled(tmp_path, cli):
    write_runs(tmp_path, quality=0.75, target_accuracy_reached=0.75, reasons=["the target is 0.75"])
    assert "unofficial" in cli("score", tmp_path, "--metric", "tts").out
    assert "noncompliant" in cli("check", tmp_path, "--metric", "tts", "--json", status=1).json["results"][0]["errors"]
    write_runs(tmp_path, quality=0.75, target_accuracy_reached=0.75)
    assert not score(tmp_path, "tts")[0].has_score


def test_run_folders_are_single_runs_or_with_a_metric_one_result(tmp_path):
    for index in range(5):
        write_log(tmp_path / f"run{index}/mllog.txt", seed=index + 1, minutes=10 + index)
    assert [result.runs[0].minutes for result in score(tmp_path)] == [10, 11, 12, 13, 14]
    assert [result.figures.tts_raw_minutes for result in score(tmp_path, "tts")] == [12]


def test_runs_that_the_score_would_overlook_are_reported(tmp_path):
    (write_launch(tmp_path, "throughput", 6) / "result_5.txt").rename(tmp_path / "result_5.log")
    (result,) = score(tmp_path)
    assert "instance 5" in found(result, "log-absent")[0].message
    assert found(result, "log-misnamed")[0].file.name == "result_5.log"


def test_the_rule_set_comes_from_the_option_then_a_parents_name(tmp_path):
    folder = write_tree(tmp_path / "hpc_results_v2.0" / "ACME", name="torch_v1.0")
    assert [score(folder, None, given)[0].folder.rule_set for given in (None, "1.0.0")] == ["2.0.0", "1.0.0"]


def test_a_bare_folder_needs_a_metric_and_has_null_sizes(tmp_path, cli):
    assert "--metric" in cli("score", write_runs(tmp_path), status=2).err
    (result,) = cli("score", tmp_path, "--metric", "throughput", "--json").json["results"]
    assert (result["T"], result["S"], result["proven_scale"], result["ttta_minutes"]) == (None, None, None, 14)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["absent"], "no such file"),
        ([".", "--rules", "4"], "rule set"),
        ([".", "--metric", "throughput"], "holds a tts"),
    ],
)
def test_bad_input_names_its_cause(tmp_path, cli, words, cause):
    assert cause in cli("score", write_launch(tmp_path, "tts") / words[0], *words[1:], status=2).err


@pytest.mark.parametrize("content", ["{", "[]", '{"format": 99}', '{"metric": [1]}', '{"metric": "tts", "rules": 7}'])
def test_a_broken_launch_file_is_bad_input(tmp_path, cli, content):
    (write_runs(tmp_path) / "launch.json").write_text(content)
    assert str(tmp_path) in cli("score", tmp_path, status=2).err


def test_text_from_logs_stays_text_in_csv_and_on_the_terminal(tmp_path, cli):
    write_runs(tmp_path / "@folder", submission_benchmark="=1+1;-2", submission_division="\x1b[2J,\n+x")
    (row,) = csv.DictReader(io.StringIO(cli("score", tmp_path, "--metric", "tts", "--csv", status=1).out))
    assert (row["folder"], row["benchmark"], row["division"]) == ("'@folder", "'=1+1;'-2", "\\x1b[2J,\\n+x")
    assert "\x1b" not in cli("check", tmp_path, "--metric", "tts", status=1).out


def test_csv_has_the_figures_and_never_replaces_a_log(tmp_path, cli):
    folder = write_launch(tmp_path / "launch", "tts")
    assert "Unverified" in cli("score", folder, "--csv", tmp_path / "scores.csv").out
    (row,) = csv.DictReader(io.StringIO((tmp_path / "scores.csv").read_text()))
    assert (row["tts_minutes"], row["rcp_verdict"], row["T"]) == ("12.0", "pass", "")
    assert "not a .csv" in cli("score", folder, "--csv", folder / "result_0.txt", status=2).err


@pytest.mark.parametrize("command", ["score", "check"])
def test_the_answer_is_the_same_twice_and_needs_no_torch(tmp_path, command):
    folder = write_launch(tmp_path / "launch", "tts", benchmark="oc20")
    lines = [line for line in log_text("oc20").splitlines(True) if "epoch_s" not in line]
    extra = [line.replace("0.004", rate) for line in lines if "base_learning" in line for rate in ("0.1", "0.2")]
    (folder / "result_0.txt").write_text("".join(extra + lines))
    launcher = [sys.executable, "-X", "importtime", "-m", "mlhpc"]
    first, second = (
        mlhpc(command, folder, "--json", launcher=launcher, env={"PYTHONHASHSEED": seed}, cwd=tmp_path) for seed in "12"
    )
    assert first.stdout == second.stdout and "noncompliant" in json.loads(first.stdout)["results"][0]["warnings"]
    assert " torch\n" not in first.stderr and " mlhpc.submission\n" in first.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["launch"]


def test_a_name_that_the_file_system_refuses_is_bad_input(tmp_path, cli):
    assert "too long" in cli("score", write_launch(tmp_path, "tts"), "--csv", tmp_path / ("x" * 300), status=2).err


def test_a_real_run_is_scored_at_the_time_that_it_reports(tmp_path):
    settings = ["target=100", "max_steps=1", "data.generate.train=8", "data.generate.validation=4", "threads=1"]
    reported = mlhpc_json("train", "cosmoflow", *settings, f"out={tmp_path}")
    (result,) = score(tmp_path)
    (run,) = result.runs
    assert (run.minutes, run.seed) == (pytest.approx(reported["seconds"] / 60), reported["seed"])
    assert result.unofficial_because == reported["unofficial_because"] and run.batch == reported["effective_batch_size"]
    assert records.record_of(run, tmp_path).section("versions") == reported["versions"]


def test_csv_before_the_path_prints_and_takes_no_folder_for_its_file(tmp_path, cli):
    folder = write_launch(tmp_path / "runs.csv", "tts")
    assert cli("score", "--csv", folder).out == cli("score", folder, "--csv").out
    assert cli("score", "--csv", folder / "result_0.txt").out.startswith("folder,")
    assert "is a folder" in cli("score", folder, "--csv", folder, status=2).err
    for words in ([], ["--csv"], ["--csv", tmp_path / "scores.csv"]):
        assert "PATH is missing" in cli("score", *words, status=2).err
    cli("score", "--csv", tmp_path / "scores.csv", folder)
    assert (tmp_path / "scores.csv").read_text().startswith("folder,")


def test_runs_with_another_target_draw_the_checkers_complaint_once(tmp_path, cli):
    own = [{"quality": 0.75 + index / 100} for index in range(5)]
    folder = write_launch(tmp_path, "tts", own, reasons=["the target is 0.75"], target_accuracy_reached=0.75)
    for command, status in (("score", 0), ("check", 1)):
        (line,) = [line for line in cli(command, folder, status=status).out.splitlines() if " noncompliant:" in line]
        assert line.endswith("(and in 4 more)")
    assert len(cli("score", folder, "--json").json["results"][0]["noncompliant_scored_logs"]) == 5


def test_too_few_logs_still_show_each_runs_time(tmp_path, cli):
    shown = cli("score", write_launch(tmp_path, "tts", [{"minutes": 12.5}, {"minutes": 3.25}]), status=1).out
    assert re.search(r"result_0.txt +12.5 .* valid\nresult_1.txt +3.25 ", shown)


def test_a_run_that_misses_its_own_target_shows_its_time_and_names_that_target(tmp_path, cli):
    own = {"status": "aborted", "minutes": 7.5, "reasons": ["the target is 0.9, not 0.82"]}
    launch = write_launch(tmp_path, "tts", [own, {"status": None}])
    for path in (launch, launch / "result_0.txt"):
        shown = cli("score", path, status=1).out
        assert re.search(r" 7.5 +7 +0.83 .* not converged", shown) and "IoU >= 0.9;" in shown and ">= 0.82" not in shown
    runs = cli("score", launch, "--json", status=1).json["results"][0]["runs"]
    assert [(run["minutes"], run["clock_minutes"]) for run in runs] == [(None, 7.5), (None, None)]


def test_openfolds_logs_count_samples_and_its_figures_say_so(tmp_path):
    logs = [write_log(tmp_path / f"{name}.txt") for name in ("one", "other")]
    logs[1].write_text(logs[1].read_text().replace("deepcam", "openfold"))
    printed = tables.scores_text([result for log in logs for result in score(log)])
    header = printed.partition("Single runs\n")[2].splitlines()[0]
    assert {"epochs", "samples"} <= set(header.split())
    assert "88832 samples on average" in rcp.judge("openfold", "3.0.0", [128] * 10, [88832] * 10).reason
