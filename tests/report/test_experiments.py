"""Reports on runs that were made to learn something: seeds, settings, unfinished runs and the band."""

import json

import pytest

from mlhpc.report.results import experiments, scaling, sources
from mlhpc.report.results.groups import ChartGroup
from tests.report.conftest import PHONE, column, text
from tests.support.bundles import write_run
from tests.support.logs import write_launch, write_log

MISSED = {"status": "aborted", "epochs": 3}


def trial(folder, rate, seed, loss=0.5, **run):
    write_run(folder, seed, **run)
    with (folder / "config.yaml").open("a") as config:
        config.write(f"seed: {seed}\nhparams: {{lr_schedule: {{base_lr: {rate}}}}}\n")
    lines = ({"epoch": epoch, "lr": rate, "train_loss": loss} for epoch in range(1, run["epochs"] + 1))
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


@pytest.fixture
def runs(tmp_path):
    for seed, (minutes, quality) in enumerate([(10, 0.3), (12, 0.4), (14, 0.5)]):
        trial(tmp_path / "runs" / f"a{seed}", 0.001, seed, loss=quality / 2, minutes=minutes, quality=quality, **MISSED)
    trial(tmp_path / "runs" / "b0", 0.01, 0, minutes=4, epochs=2, quality=0.1)
    trial(tmp_path / "runs" / "b1", 0.01, 1, minutes=30, quality=0.3, **MISSED)
    return tmp_path / "runs"


def test_seeds_share_a_row_named_by_the_setting_that_varied_and_the_check_comes_last(runs, show):
    page = show(runs, width=PHONE)
    assert list(zip(*(column(page, "Experiment", index) for index in range(1, 8)), strict=True)) == [
        ("base_lr=0.001", "0 of 3", "12 min ± 2 min not converged", "3", "0.4 ± 0.1", "0.2 ± 0.05", "0.001"),
        ("base_lr=0.01", "1 of 2", "4 min", "2", "0.2 ± 0.14", "0.5", "0.01"),
    ]
    comparison = page.locator("#benchmark-1")
    assert comparison.locator(".legend").first.locator("li").all_text_contents() == ["base_lr=0.001", "base_lr=0.01"]
    assert all(f"{name} against epochs" in text(page, "#benchmark-1") for name in ("Training loss", "Learning rate"))
    assert page.locator(".findings:visible, #score .bad").count() == 0 and "not-converged" in text(page, "#submission")


def test_a_seed_that_failed_is_counted_as_such_and_gives_no_time(runs):
    result = runs / "a2" / "result.json"
    result.write_text(json.dumps({**json.loads(result.read_text()), "status": "failed"}))
    variant, _ = experiments.variants(sources.gather([runs]).entries)
    assert (len(variant.failed), variant.spread("seconds").mean) == (1, 660)


@pytest.mark.parametrize(("org", "is_experiment"), [("unspecified", True), ("A centre", False)])
def test_a_single_closed_run_is_an_experiment_unless_it_names_its_submitter(org, is_experiment, tmp_path):
    trial(tmp_path / "run", 0.1, 1, submission_division="closed", submission_org=org, **MISSED)
    assert [entry.is_exploratory for entry in sources.gather([tmp_path / "run"]).entries] == [is_experiment]


def test_a_seed_that_has_converged_stays_in_the_mean(runs):
    plot = experiments.quality_plot(ChartGroup(sources.gather([runs]).entries))
    assert [dot.title for dot in plot.dots] == ["base_lr=0.001: 0.4", "base_lr=0.01: 0.2"] and len(plot.areas) == 2


@pytest.mark.parametrize(("division", "opens_with_errors"), [("open", False), ("closed", True)])
def test_a_launch_that_misses_its_target_shows_its_time(division, opens_with_errors, tmp_path, show):
    own = {"reasons": ["the target is 0.9, not 0.82"], "submission_division": division, "minutes": 6, **MISSED}
    page = show(write_launch(tmp_path / "tts", "tts", 2, **own))
    assert all(part in text(page, "#score .tiles") for part in ("6 min", "not converged"))
    assert ("too-few-runs" in text(page, "#score")) == opens_with_errors and "too-few-runs" in text(page)


def test_sizes_that_did_the_same_work_without_converging_have_a_speed_up(tmp_path, show):
    (tmp_path / "sweep.json").write_text('{"format": 1, "ranks": [1, 2, 4]}')
    for ranks, minutes, epochs in ((1, 12, 3), (2, 8, 3), (4, 1, 1)):
        own = {"minutes": minutes, "number_of_ranks": ranks, "quality": 0.5, "status": "aborted", "epochs": epochs}
        write_launch(tmp_path / f"ranks-{ranks}", "tts", 1, **own)
    (series,) = scaling.series(ChartGroup(sources.gather([tmp_path]).entries))
    assert [(size.speed_up, size.basis) for size in series.sizes] == [(1, "not converged"), (1.5, "not converged")]
    assert column(show(tmp_path), "Scores: time to solution", 2)[0] == "12 min not converged"


def test_the_band_is_drawn_behind_a_run_on_the_official_data_only(tmp_path, show):
    run = {"epochs": 1, "quality": 0.1, "status": None, "global_batch_size": 2048}
    page = show(write_log(tmp_path / "real.txt", **run))
    assert page.locator("polygon.band").count() == 1 and "published runs at batch 2,048" in text(page, ".legend")
    assert text(page, ".pace").startswith("Pace: behind after 1 epoch.")
    page = show(write_log(tmp_path / "generated.txt", reasons=["the data is generated"], **run))
    assert page.locator(".band, .pace").count() == 0
