"""Sweeps over settings and seeds."""

import json
import shutil
import signal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlhpc.core.config import overrides
from mlhpc.errors import InputError
from mlhpc.formats import checkpoint_header
from mlhpc.formats.run_folder import RunFolder
from mlhpc.launch import status
from mlhpc.launch.config import resources
from mlhpc.launch.modes import grid, ranking
from mlhpc.submission import score
from tests.support.launches import (
    CONVERGING,
    SAMPLES,
    STAND_IN,
    asked,
    eventually,
    faults,
    forked_ranks,
    here,
    launch,
    launched,
    ledger,
    logs,
    outcomes,
    overlap,
    seen,
)

pytestmark = pytest.mark.usefixtures("nowhere")


def sweep(*words, **options):
    return asked(*words, metric="sweep", **options)


def planned(*words, **options):
    mode = grid.GridMode(sweep(*words, **options), [].append)
    mode.plan(resources.find(mode.request, True))
    return mode


@pytest.mark.parametrize(
    ("word", "values"),
    [
        ("hparams.start_lr=1e-3,0.01", [0.001, 0.01]),
        ("hparams.start_lr=[0.5]", [0.5]),
        ("hparams.optimizer=lamb,Adam", ["LAMB", "Adam"]),
        ("batch_size=[auto,2]", [None, 2]),
        ("data.dir=[/a:b,'/c,d']", ["/a:b", "/c,d"]),
        ("hparams.optimizer_betas=[[0.9,0.99],[0.8,0.9]]", [[0.9, 0.99], [0.8, 0.9]]),
        (
            "hparams.lr_schedule=[{type:cosine_annealing,t_max:9},null]",
            [{"type": "cosine_annealing", "t_max": 9}, None],
        ),
        *((word, None) for word in ("hparams.optimizer_betas=[0.8,0.9]", "hparams.optimizer_betas=0.8,0.9")),
        *((word, None) for word in ("data.dir=/c,d", "launch.ranks=[1,2]", "submission.org=A,B")),
    ],
)
def test_a_list_of_what_a_setting_takes_is_an_axis(word, values):
    assert sweep(word, benchmark="deepcam").axes == ({word.partition("=")[0]: values} if values else {})


def test_the_command_line_overrides_a_file_and_the_batch_script_holds_the_grid(tmp_path):
    (tmp_path / "grid.yaml").write_bytes(
        b"\xef\xbb\xbfseed: [4, 5]\r\nhparams.l2: [0, 1]\r\nsubmission: {division: closed}\r\nhparams:\r\n"
        b"  dropout: [0, 0.1]\r\n  momentum: 0.5\r\n  lr_schedule:\r\n    decay_schedule: [{3: 0.5}, {4: 0.1}]\r\n"
    )
    words = ["hparams.dropout=0.3", "hparams.momentum=0.8,0.9", "site=slurm", "site.gpus_per_node=4"]
    plan = planned(*words, file=tmp_path / "grid.yaml")
    tried = [point.request.settings.hparams for point in plan.points]
    assert {(h.dropout, h.l2, h.momentum, *h.lr_schedule.decay_schedule) for h in tried} == {
        (0.3, l2, momentum, boundary) for l2 in (0, 1) for momentum in (0.8, 0.9) for boundary in (3, 4)
    }
    assert (plan.seeds, plan.overall.runs, plan.overall.layout.nodes) == ([4, 5], 16, 4)
    assert {point.request.settings.submission.division for point in plan.points} == {"open"}
    (tmp_path / "inner.yaml").write_text(plan.script().split("END OF SETTINGS")[1].removeprefix("'"))
    again = planned(file=tmp_path / "inner.yaml")
    assert [point.request.settings for point in again.points] == [point.request.settings for point in plan.points]


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["hparams.dropout=0,1.5"], "hparams.dropout must be at least 0 and below 1"),
        (["hparams.dropuot=0,0.5"], "did you mean hparams.dropout"),
        (["hparams.dropout=[]"], "empty list"),
        (["hparams.dropout=0.1,0.10"], "has 0.1 twice"),
        (["hparams.l2=0,001"], "one number or several"),
        (["seed=1,2", "launch.runs=2"], "give one of them"),
        (["seed=1,2", "launch.ranks=1,2"], "have one size"),
        (["global_batch_size=8,6"], "at global_batch_size=6: global_batch_size 6 cannot be held"),
        ([f"{key}={list(range(1, 12))}" for key in ("max_epochs", "batch_size", "hparams.l2")], "1,331 points"),
    ],
)
def test_a_grid_that_is_known_to_fail_is_refused(words, said, tmp_path):
    with pytest.raises(InputError, match=said):
        planned(*words)
    assert not list(tmp_path.iterdir())


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(1, 4), st.integers(1, 4), st.integers(0, 9))), st.booleans())
def test_points_rank_by_convergence_then_time_and_the_rest_by_quality(points, higher):
    rows = [
        {"folder": k, "ended": 2, "converged": n, "seconds": s, "epochs": e, "mean_quality": q or None, "failed": 0}
        for k, (n, s, e, q) in enumerate(points)
    ]
    ranked = ranking.ranked(rows, higher)
    for place, figure in (("place", "seconds"), ("place_by_epochs", "epochs")):
        ordered = sorted(ranked, key=lambda row: row[place])
        reached = [(-row["converged"], row[figure]) for row in ordered if row["converged"]]
        rest = [row["mean_quality"] for row in ordered[len(reached) :]]
        assert reached == sorted(reached) and not any(row["converged"] for row in ordered[len(reached) :])
        assert rest == sorted(filter(None, rest), reverse=higher) + [None] * rest.count(None)


def test_a_grid_runs_at_once_keeps_points_apart_and_grows(out):
    words = [*STAND_IN, "site.ranks_per_node=4", "device=cpu", "launch.runs=2", "site.env.STAND_IN_SECONDS=1"]
    answer = launch("sweep", out, "hparams.l2=0,1,2", *words, *faults(misses=0, refuses=2))
    assert [row["converged"] for row in answer["points"]] == [2, 1, 1] and answer["points"][0]["folder"] == "point-1"
    first, second, third = (out / f"point-{number}" for number in range(3))
    assert (logs(first), logs(second), logs(third), logs(third / "failed_runs")) == ([0, 3], [1, 4], [5], [2])
    assert overlap(first, [0, 3])
    assert all([run["seed"] for run in ledger(point)["instances"]] == answer["seeds"] for point in (first, third))
    with open(seen(second, 4)["arguments"][-3]) as given_file:
        assert "l2: 1.0" in given_file.read()
    assert [(result.folder.label, len(result.runs)) for result in score(out)] == [
        *(("point-0", 2), ("point-1", 2), ("point-2", 1))
    ]
    assert json.loads((out / "sweep.json").read_text())["ranking"] == answer["points"]
    assert (out / "report.html").exists()

    # Only the run that never began, and the new point's.
    grown = launch("sweep", out, "hparams.l2=3,2,0", *words)
    assert [run["point"][-1] for run in grown["instances"][6:]] == ["3", "2", "3"] and grown["seeds"] == answer["seeds"]
    assert sorted(row["converged"] for row in grown["points"]) == [1, 2, 2, 2]
    for other, said in ((["hparams.l2=7,8", "batch_size=8"], "cannot join"), (["seed=1,2"], "varies hparams.l2")):
        assert said in here("launch", "sweep", "cosmoflow", f"out={out}", *other, status=2).stderr


@pytest.mark.slow
def test_a_grid_that_is_stopped_after_one_success_does_not_exit_with_0(out):
    words = ["hparams.l2=0,1", *STAND_IN, "site.ranks_per_node=1", "device=cpu", *faults(stages_for_ever=1)]
    with launched("sweep", out, *words) as supervisor:
        eventually(lambda: (out / "point-1/runs/1/mllog.txt").exists())
        supervisor.send_signal(signal.SIGTERM)
        assert supervisor.wait(120) == 1
    assert outcomes(out / "point-0") == ["success"]


def test_points_that_cannot_start_do_not_end_the_others(out):
    broken = [f"site.env.STAND_IN_{index}=refuses" for index in range(3)]
    answer = launch("sweep", out, "hparams.l2=0,1,2,3", *STAND_IN, "site.ranks_per_node=1", "device=cpu", *broken)
    assert [run["status"] for run in answer["instances"]] == ["failed"] * 3 + ["success"]


@pytest.mark.slow
def test_real_runs_are_ranked_and_an_interrupted_grid_resumes(out):
    rate = "hparams.lr_schedule.base_lr"
    words = [
        *CONVERGING,
        f"{rate}=1e-6,0.01",
        "max_epochs=4",
        "target=0.4",
        "site.ranks_per_node=1",
        "device=cpu",
        *forked_ranks(),
    ]
    metrics = out / "point-0/runs/0/metrics.jsonl"
    with launched("sweep", out, *words) as supervisor:
        eventually(lambda: metrics.exists() and metrics.stat().st_size, pause=0.01)
        supervisor.send_signal(signal.SIGTERM)
        supervisor.wait(120)
    assert outcomes(out / "point-0") == ["aborted"]
    was_cut = ledger(out / "point-0")["instances"][0]["interrupted"]  # unless it was quicker than the signal

    best, worst = launch("sweep", out, *words)["points"]
    assert (best["settings"], best["converged"], worst["seconds"], worst["resumed"]) == ({rate: 0.01}, 1, None, was_cut)
    epochs = list(map(json.loads, metrics.read_text().splitlines()))
    assert [line["epoch"] for line in epochs] == [1, 2, 3, 4]
    assert best["best_quality"] <= 0.4 < worst["best_quality"] == min(line["eval_metric"] for line in epochs)
    assert (out / "best.pt").is_symlink() and not list(out.glob("point-0/runs/*/best.pt"))
    assert checkpoint_header.read(RunFolder(out).weights)["eval_metric"] == best["best_quality"]


@pytest.mark.parametrize(
    ("words", "keeps", "deletes"),
    [([], True, True), (["checkpoint.best=true"], True, False), (["checkpoint.best=false"], False, False)],
)
def test_a_grid_deletes_only_weights_that_nobody_asked_for(words, keeps, deletes):
    request = sweep("hparams.l2=0,1", *words)
    assert (request.settings.checkpoint.best, request.launch.keep_only_winner) == (keeps, deletes)


def test_a_point_that_misses_the_target_is_ranked_by_all_its_seeds_and_not_its_luckiest(tmp_path):
    sweep = shutil.copytree(SAMPLES / "grid-1", tmp_path / "sweep")

    def rank(*points):
        for index, seeds in enumerate(points):
            record = json.loads((file := sweep / f"point-{index}/launch.json").read_text())
            ended = record["instances"][0] | {"status": "aborted", "reason": "max_epochs was reached"}
            record["instances"] = [
                ended
                | {"index": seed, "seed": seed, "eval_metric": quality}
                | ({} if quality else {"status": "failed"})
                for seed, quality in enumerate(seeds)
            ]
            file.write_text(json.dumps(record))
        return [point["folder"] for point in status.read(sweep)["points"]]

    assert rank([0.5, None], [0.6, 0.7]) == rank([0.5, 0.9], [0.6, 0.7]) == ["point-1", "point-0"]
    assert "0.65 ± 0.071" in here("status", sweep, status=1).stdout


def test_a_grid_of_format_1_is_still_read():
    state = status.read(SAMPLES / "grid-1")
    stored = json.loads((SAMPLES / "grid-1/sweep.json").read_text())["ranking"]
    assert [{key: point[key] for key in stored[0]} for point in state["points"]] == stored
    assert overrides.words(state["points"][0]["settings"]) == ["hparams.lr_schedule.base_lr=0.01"]
    assert "max_epochs was reached" in here("status", SAMPLES / "grid-1").stdout
