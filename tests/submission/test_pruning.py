"""`mlhpc prune`."""

import itertools
import json
import shutil
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlhpc.submission import check, score
from mlhpc.submission.scoring import moving
from mlhpc.submission.scoring.subset import PrunableRun, best_subset
from tests.support.commands import REPOSITORY
from tests.support.logs import snapshot, write_launch, write_log

RUNS = st.lists(
    st.builds(lambda start, length, epochs: PrunableRun(start, start + length, epochs), *[st.integers(1, 12)] * 3),
    min_size=3,
    max_size=9,
)
NIGHT = [{}, {}, {}, {}, {}, {"minutes": 60}, {"status": None}, {"seed": 1, "minutes": 12}]


def merit(runs):
    return Fraction(len(runs), max(run.stop for run in runs) - min(run.start for run in runs)), len(runs)


def passes(runs, limit):
    return sum(sorted(run.epochs for run in runs)[1:-1]) >= limit * (len(runs) - 2)


@settings(max_examples=400)
@given(RUNS, st.integers(3, 5), st.sampled_from([0, 3, 4.5, 6, 7.25, 9]))
def test_the_choice_equals_a_search_of_every_subset(runs, at_least, limit):
    subsets = (subset for size in range(at_least, len(runs) + 1) for subset in itertools.combinations(runs, size))
    best = max((merit(subset) for subset in subsets if passes(subset, limit)), default=None)
    chosen = best_subset(runs, at_least, limit)
    assert (chosen is None) == (best is None)
    if chosen is not None:
        kept = [runs[index] for index in set(chosen)]
        assert merit(kept) == best and passes(kept, limit)


def test_without_apply_it_shows_the_trade_off_and_moves_nothing(tmp_path, cli):
    before = snapshot(write_launch(tmp_path, "throughput", NIGHT))
    answer = cli("prune", tmp_path, "--json").json
    assert [(option["models"], option["ttta_minutes"]) for option in answer["options"]] == [(7, 60), (6, 60), (5, 14)]
    assert "a straggler" in cli("prune", tmp_path).out and snapshot(tmp_path) == before


def test_apply_sets_failed_runs_apart_keeps_the_proven_scale_and_can_be_undone(tmp_path, cli):
    write_log(write_launch(tmp_path, "throughput", NIGHT) / "pruned_results/result_6.txt").write_text("junk")
    before, proven = snapshot(tmp_path), score(tmp_path)[0].figures.proven_scale
    cli("prune", tmp_path, "--apply")
    assert sorted(path.name for path in (tmp_path / "pruned_results").iterdir()) == ["result_5.txt", "result_7.txt"]
    assert sorted(path.name for path in (tmp_path / "failed_runs").iterdir()) == ["result_6.txt", "result_6_1.txt"]
    assert set(before.values()) <= set(snapshot(tmp_path).values())
    (result,) = check(tmp_path)
    assert not result.findings and (result.figures.ttta_minutes, result.figures.proven_scale) == (14, proven)
    assert cli("prune", tmp_path, "--apply", "--json").json["moves"] == []
    cli("prune", tmp_path, "--undo")
    assert snapshot(tmp_path) == before and "no pruning to undo" in cli("prune", tmp_path, "--undo", status=2).err


def test_a_slow_run_stays_where_the_convergence_test_needs_it(tmp_path, cli):
    runs = [{"epochs": epochs} for epochs in (6, 6, 6, 6, 7)] + [{"epochs": 9, "minutes": 30}]
    answer = cli("prune", write_launch(tmp_path, "throughput", runs), "--apply", "--json").json
    assert [(option["models"], option["rcp"]) for option in answer["options"][-2:]] == [(5, "fail"), (5, "pass")]
    assert "result_5.txt" in answer["keep"] and check(tmp_path)[0].checkers["package"] == "pass"


def test_a_pruned_run_comes_back_when_more_models_are_wanted(tmp_path, cli):
    cli("prune", write_launch(tmp_path, "throughput", NIGHT), "--apply")
    cli("prune", tmp_path, "--apply", "--at-least", 6)
    assert score(tmp_path)[0].figures.M_scored == 6
    cli("prune", tmp_path, "--undo")
    assert score(tmp_path)[0].figures.M_scored == 5


@pytest.mark.parametrize(
    ("metric", "runs", "cause"),
    [
        ("throughput", NIGHT[2:], "too few runs"),
        ("throughput", [{"epochs": 5}] * 6, "pass the convergence test"),
        ("throughput", [{"global_batch_size": 4096}] * 6, "above the largest"),
        ("throughput", [{}] * 5 + [{"benchmark": "oc20"}], "mixed benchmarks"),
        ("tts", 6, "holds a tts result"),
    ],
)
def test_where_no_choice_would_be_accepted_nothing_moves(tmp_path, cli, metric, runs, cause):
    before = snapshot(write_launch(tmp_path, metric, runs))
    assert cause in cli("prune", tmp_path, "--apply", status=2).err and snapshot(tmp_path) == before


def test_a_relative_link_still_leads_to_its_log(tmp_path, cli):
    link = write_launch(tmp_path, "throughput", NIGHT) / "result_5.txt"
    (tmp_path / "runs/5").mkdir(parents=True)
    link.rename(tmp_path / "runs/5/mllog.txt")
    link.symlink_to("runs/5/mllog.txt")
    cli("prune", tmp_path, "--apply")
    assert score(tmp_path)[0].passed
    cli("prune", tmp_path, "--undo")
    assert str(link.readlink()) == "runs/5/mllog.txt"


def test_an_interrupted_apply_can_be_undone(tmp_path, cli):
    (write_launch(tmp_path, "throughput", NIGHT) / "failed_runs").write_text("a file in the way")
    before = snapshot(tmp_path)
    assert "--undo" in cli("prune", tmp_path, "--apply", status=2).err and snapshot(tmp_path) != before
    cli("prune", tmp_path, "--undo")
    assert snapshot(tmp_path) == before


def test_undo_overwrites_nothing_and_stays_in_the_folder(tmp_path, cli):
    cli("prune", write_launch(tmp_path, "throughput", NIGHT), "--apply")
    (tmp_path / "result_5.txt").write_text("new")
    assert "in the way" in cli("prune", tmp_path, "--undo", status=2).err
    move = {"source": "../elsewhere", "target": "result_0.txt", "reason": ""}
    (tmp_path / moving.JOURNAL).write_text(json.dumps({"format": 1, "applied": [[move]]}))
    assert "within the folder" in cli("prune", tmp_path, "--undo", status=2).err


def test_a_tree_pruned_and_packaged_in_format_1_keeps_its_rules_and_can_be_undone(tmp_path, cli):
    root = shutil.copytree(REPOSITORY / "tests/formats/submission-1", tmp_path / "ACME")
    (result,) = score(root)
    assert (result.folder.rule_set, result.figures.M_scored) == ("2.0.0", 5)
    cli("prune", result.folder.path, "--undo")
    assert score(root)[0].figures.M_scored == 6
