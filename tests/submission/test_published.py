"""The published results of three rounds."""

import json

import pytest

from mlhpc.submission import check
from mlhpc.submission.packaging import package
from mlhpc.submission.scoring import prune
from tests.support.commands import mlhpc_json, shared
from tests.support.logs import snapshot

COMMENTS = {"official", "published", "notes"}


@pytest.fixture(scope="module")
def expected():
    return json.loads(shared("real/results/expected.json").read_text())["folders"]


def close_to(field, value):
    if field == "rcp" and value is not None:
        return {name: close_to(name, item) for name, item in value.items()}
    if field in ("run_minutes", "min_epochs"):
        return pytest.approx(value, rel=0, abs=1e-6 if field == "run_minutes" else 1e-3)
    return pytest.approx(value, rel=1e-6) if isinstance(value, float) else value


def test_every_expected_field_is_reproduced_and_no_file_changes(published, expected):
    before = snapshot(published)
    results = {result["folder"]: result for result in mlhpc_json("score", published, status=1)["results"]}
    assert snapshot(published) == before
    assert results.keys() == expected.keys()
    for folder, fields in expected.items():
        for field in fields.keys() - COMMENTS:
            ours = results[folder][field]
            if field == "rcp" and ours is not None:
                ours = {name: ours[name] for name in fields["rcp"]}
            assert ours == close_to(field, fields[field]), (folder, field)


@pytest.mark.parametrize(
    "part", ["hpc_results_v1.0/ANL", "hpc_results_v1.0/TACC", "hpc_results_v2.0", "hpc_results_v3.0"]
)
def test_check_agrees_with_the_official_tools_and_invents_no_error(published, expected, part):
    before = snapshot(published / part)
    for result in check(published / part):
        fields = expected[result.folder.path.relative_to(published).as_posix()]
        assert result.document()["errors"] == fields["errors"]
        assert result.checkers["seeds"] == fields["official"]["seed_checker"]
        assert result.checkers["package"] == fields["rcp"]["verdict"]
    assert snapshot(published / part) == before


def test_pruning_finds_fugakus_own_choice_and_its_unfinished_log(published):
    plan = prune.plan(published / "hpc_results_v1.0/Fujitsu+RIKEN/results/fugaku_82944xA64FX_tensorflow_closed")
    assert (plan.options[-1].models, plan.options[1].models) == (637, 641)
    assert plan.options[-1].models_per_minute == plan.options[0].models_per_minute
    assert ("pruned_results/result_648.txt", "failed_runs/result_648.txt") in [move[:2] for move in plan.moves]


def test_a_published_result_can_be_packaged_again_with_the_scaling_it_lacks(published, expected, tmp_path):
    folder = "hpc_results_v3.0/NVIDIA/results/eos_n260_ngc23.09_pytorch/strong/openfold"
    (result,) = package.package([published / folder], tmp_path).results
    assert result.figures.tts_minutes == pytest.approx(expected[folder]["official"]["tts_minutes_second_call"])
