"""`mlhpc check`: what MLCommons' tools miss, and re-runs with borrowed settings."""

import json
import re
from pathlib import Path

import pytest

from mlhpc.formats import logs
from mlhpc.submission import check
from mlhpc.submission.findings import CODES
from tests.support.commands import REPOSITORY
from tests.support.logs import errors, found, snapshot, system, write_launch, write_log, write_runs, write_tree


def test_a_sound_tree_passes_every_checker_and_stays_as_it_is(tmp_path, cli):
    write_tree(tmp_path, runs=[{"epochs": epochs} for epochs in (6, 6, 7, 7, 9)])  # the official checker would write
    write_tree(tmp_path, "weak", name="whole")
    before = snapshot(tmp_path)
    results = cli("check", tmp_path, "--json").json["results"]
    assert [set(result["checkers"].values()) for result in results] == [{"pass"}, {"pass"}]
    assert snapshot(tmp_path) == before


def test_a_finding_has_its_code_place_rule_and_remedy_and_the_verdict_its_numbers(tmp_path, cli):
    write_runs(tmp_path, [{}] * 4 + [{"opt_lr": 0.5}], epochs=5)
    text = cli("check", tmp_path, "--metric", "tts", status=1).out
    assert re.search(r"result_4.txt:\d+: error mixed-settings: opt_lr is 0.5.*\n +rule: .+\n +to do: .+", text)
    assert "fail: 5 epochs on average at batch 128; the reference takes 6.94444 (exact)" in text and "6.3087" in text


@pytest.mark.parametrize(
    ("code", "place", "entry"),
    [
        ("unofficial", "strong", {"reasons": ["generated data"]}),
        ("init-too-long", "strong", {"init": 31}),
        ("mixed-scales", "strong", {"runs": [{}] * 4 + [{"number_of_nodes": 1}]}),
        ("mixed-scales", "weak", {"runs": [{}] * 4 + [{"number_of_nodes": 1}]}),
        ("size-mismatch", "strong", {"number_of_nodes": 3}),
        ("scale-exceeds-system", "weak", {"number_of_nodes": 16, "number_of_ranks": None}),
        ("folder-mismatch", "strong", {"benchmark": "oc20"}),
        ("division-mismatch", "strong", {"described": system(division="open")}),
        ("system-invalid", "strong", {"described": system(division="Closed")}),
        ("system-invalid", "strong", {"described": system(accelerators_per_node=4)}),
        ("system-invalid", "strong", {"described": system(number_of_nodes="two")}),
        ("system-invalid", "strong", {"described": {k: v for k, v in system().items() if k != "cooling"}}),
        ("official-package", "strong", {"runs": 6}),
        ("rcp-fail", "strong", {"global_batch_size": 4096}),
        (
            "size-missing",
            "weak",
            {"submission_division": "open", "number_of_nodes": None, "described": system(16, division="open")},
        ),
    ],
)
def test_a_fault_is_the_one_error(tmp_path, code, place, entry):
    assert errors(check(write_tree(tmp_path, place, **entry))[0]) == [code]


@pytest.mark.parametrize(
    ("code", "entry"),
    [
        ("cache-not-cleared", {"cache_clear": False}),
        ("placeholder", {"submission_org": "unspecified"}),
        ("placeholder", {"described": system(cooling="TODO")}),
        ("system-incomplete", {"described": system(cooling="")}),
        ("size-mismatch", {"described": system(16)}),
        ("mixed-headers", {"runs": [{}] * 4 + [{"submission_org": "Other"}]}),
        ("official-score", {"runs": [{}] * 4 + [{"status": "aborted"}]}),
    ],
)
def test_a_lesser_fault_warns(tmp_path, code, entry):
    (result,) = check(write_tree(tmp_path, **entry))
    assert result.passed and found(result, code)


def test_a_scored_instance_may_not_be_invalid_although_the_official_checker_bears_one(tmp_path):
    (result,) = check(write_tree(tmp_path, "weak", [{}] * 5 + [{"status": None}]))
    assert found(result, "scored-invalid")[0].file.name == "result_5.txt" and result.checkers["package"] == "pass"
    assert result.figures.M_scored == 5 and not result.passed


def test_the_official_seed_checker_is_heard(tmp_path):
    path = write_runs(tmp_path) / "result_0.txt"
    path.write_text("".join(line * 2 for line in path.read_text().splitlines(True)))
    (result,) = check(tmp_path, "tts")
    assert (
        result.checkers["seeds"] == "fail"
        and "already logs the same seed" in found(result, "official-seeds")[0].message
    )


def test_a_submission_needs_a_time_to_solution_a_description_and_sound_files(tmp_path):
    folder = write_tree(tmp_path, "weak")
    assert check(folder)[0].passed and errors(check(tmp_path)[0]) == ["throughput-without-tts"]
    (tmp_path / "my notes").touch()
    (tmp_path / "link").symlink_to("nowhere")
    with (tmp_path / "large").open("w") as file:
        file.truncate(51 * 2**20)
    (tmp_path / "systems/anvil.json").unlink()
    (result,) = check(tmp_path)
    assert [finding.file.name for finding in found(result, "bad-file")] == ["large", "link", "my notes"]
    assert "system-invalid" in errors(result)


def test_a_time_to_solution_may_not_be_pruned(tmp_path):
    write_log(write_launch(tmp_path, "tts") / "pruned_results/result_5.txt", seed=9, minutes=99)
    assert errors(check(tmp_path)[0]) == ["pruned-tts"]


@pytest.mark.parametrize(
    ("pruned", "rerun", "expected"),
    [
        ({}, {"runs": 6}, []),
        ({}, {"runs": 7}, ["borrow-above-scale"]),
        ({}, {"runs": [{"start": 30 * (index // 6)} for index in range(12)]}, []),
        ({}, {"runs": 5, "number_of_nodes": 3}, ["borrow-above-scale"]),
        ({"status": None}, {"runs": 6}, ["borrow-above-scale"]),
        ({"quality": 0.5}, {"runs": 6}, ["borrow-above-scale"]),
        ({}, {"described": system(16, accelerator_model_name="newer")}, ["borrow-other-system"]),
        ({}, {"described": system(16, framework="newer")}, ["borrow-other-system"]),
        ({}, {"described": system(16, sw_notes="borrowed")}, []),
        ({}, {"benchmark": "oc20"}, ["borrow-no-original"]),
    ],
)
def test_a_rerun_stays_on_the_system_and_within_the_proven_scale(tmp_path, cli, pruned, rerun, expected):
    write_tree(tmp_path / "first")
    original = write_tree(tmp_path / "first", "weak", name="whole")
    write_log(original / "pruned_results/result_5.txt", seed=9, minutes=60, **pruned)
    folder = write_launch(tmp_path / "again", "throughput", **rerun)
    answer = cli("check", folder, "--original", tmp_path / "first", "--json", status=1 if expected else 0).json
    assert answer["results"][0]["errors"] == expected


def test_bare_folders_are_compared_by_their_logs(tmp_path):
    first = write_runs(tmp_path / "first")
    again = write_runs(tmp_path / "again", 6, submission_platform="Hammer")
    assert errors(check(again, "throughput", original=first)[0]) == ["borrow-above-scale", "borrow-other-system"]
    assert check(write_runs(tmp_path / "same", start=100), "throughput", original=first)[0].passed


@pytest.mark.parametrize("field", ["number_of_nodes", "division", "system_name", "cooling"])
@pytest.mark.parametrize("value", [None, 3.5, [1], {"a": 1}, float("nan")])
def test_any_value_in_a_description_gets_an_answer(tmp_path, field, value):
    (result,) = check(write_tree(tmp_path, described=system(**{field: value})))
    assert result.figures.tts_minutes == 12 and json.dumps(result.document(), allow_nan=False)
    assert field == "cooling" or "system-invalid" in errors(result)


def test_the_manual_lists_exactly_the_codes_that_the_source_uses():
    source = "".join(
        path.read_text() for path in [*(REPOSITORY / "mlhpc/submission").rglob("*.py"), Path(logs.__file__)]
    )
    used = set(re.findall(r'(?:Damage|Finding|warning|one_for_all)\(\s*"([a-z-]+)"', source))
    assert used | {"mixed-benchmarks", "mixed-divisions"} == CODES.keys()
    rows = re.findall(r"(?m)^\| (`[^|]+) \|", (REPOSITORY / "docs/reference/findings.md").read_text())
    assert set(re.findall(r"`([a-z-]+)`", "".join(rows))) == CODES.keys()


@pytest.mark.parametrize(("where", "path"), [(".", "acme"), ("acme", "."), ("acme/results/anvil/weak", "deepcam")])
def test_a_relative_path_gets_only_relative_ones_back(tmp_path, cli, monkeypatch, where, path):
    described = {name: value for name, value in system(16, hw_notes="TODO").items() if name != "cooling"}
    write_tree(tmp_path / "acme", "weak", described=described)
    (tmp_path / "acme" / "my notes").touch()
    monkeypatch.chdir(tmp_path / where)
    answer = cli("check", path, "--json", status=1)
    assert "systems/anvil.json" in answer.out and str(tmp_path) not in answer.out
    for finding in answer.json["results"][0]["findings"]:
        assert finding["code"] == "code-missing" or (tmp_path / where / finding["file"]).exists()
