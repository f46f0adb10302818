import json

import pytest

from mlhpc.rules import OFFICIAL
from mlhpc.rules.pace import BANDS_FILE, Band, band_of
from mlhpc.submission import score
from mlhpc.submission.scoring import rcp
from perf.analysis import pace
from tests.support.logs import write_launch, write_log

STORED = json.loads(BANDS_FILE.read_text())["bands"]


@pytest.fixture(scope="module")
def folders(published_results):
    return [pace.published(result) for result in published_results]


@pytest.mark.slow
def test_the_shipped_bands_are_what_the_script_derives(folders):
    assert pace.bands(folders) == STORED


@pytest.mark.slow
def test_a_folder_that_is_left_out_is_on_track_and_is_behind_when_slowed(folders):
    shares = {folder.name: (folder, pace.held_out(folder, folders)) for folder in folders}
    judged = [(folder, *pair) for folder, pair in shares.values() if pair]
    assert len(judged) >= 20
    for folder, early, slowed in judged:
        assert early < 0.1, folder.name
        assert slowed > 0.8 or folder.benchmark == "cosmoflow", folder.name


def test_every_reference_run_ends_within_the_band_of_its_batch():
    for stored in STORED:
        epochs = rcp.reference_runs(stored["benchmark"], "3.0.0").get(stored["batch"], [0])
        assert max(epochs) <= stored["epochs"][-1]


@pytest.mark.parametrize(
    ("curve", "expected"),
    [
        ([], None),
        ([(0, 0.9)], None),
        ([(1, 0.5)], "on-track"),
        ([(1, 0.5), (1.5, 0.49)], "on-track"),
        ([(1, 0.6), (1.5, 0.51)], "behind"),
        ([(1, 0.35)], "ahead"),
        ([(1, 0.38), (2, 0.9)], "on-track"),  # a spike
        ([(3, 0.01)], "on-track"),  # published runs stop at the target, so nothing is ahead of it
        ([(3, 0.12), (9, 0.11)], "on-track"),  # a run that goes on to a target of its own
        ([(3, 0.13), (4, 0.12)], "behind"),
    ],
)
def test_a_run_is_judged_by_its_best_quality_so_far(curve, expected):
    band = Band(OFFICIAL["cosmoflow"].target, 32, 5, [1, 2, 3], slow=[0.6, 0.4, 0.13], fast=[0.4, 0.2, 0.12])
    assert band.judge(curve) == expected


@pytest.mark.parametrize(
    ("run", "expected"),
    [
        ({"quality": 0.3}, "on-track"),
        ({"quality": 0.1}, "behind"),
        ({"quality": 0.6}, "ahead"),
        ({"quality": 0.3, "mlhpc_run": {}, "submission_division": "open"}, "on-track"),
        ({"quality": 0.3, "reasons": ["caches were not flushed"]}, "on-track"),
        ({"quality": 0.3, "global_batch_size": 2000}, None),
        ({"quality": 0.3, "global_batch_size": 1000, "effective_batch_size": 2048}, "on-track"),
        ({"quality": 0.3, "global_batch_size": 1024, "gradient_accumulation_frequency": 2}, "on-track"),
        ({"quality": 0.3, "gradient_accumulation_frequency": 2}, None),
        ({"quality": 0.3, "reasons": ["the data is generated"]}, None),
        ({"quality": 0.3, "train_samples": 1000}, None),
        ({"quality": 0.1, "reasons": ["max_steps can cut an epoch short"]}, None),
    ],
)
def test_score_gives_the_pace_of_an_unfinished_log(run, expected, tmp_path, cli):
    log = write_log(tmp_path / "log.txt", **{"epochs": 1, "status": None, "global_batch_size": 2048, **run})
    assert cli("score", log, "--json", status=1).json["results"][0]["runs"][0]["pace"] == expected
    assert expected is None or expected in cli("score", log, status=1).out


def test_only_official_benchmarks_have_bands(tmp_path):
    assert band_of("pendulum", 128) is None and band_of("deepcam", None) is None
    assert {run.pace for run in score(write_launch(tmp_path, "tts"))[0].runs} == {"on-track"}
