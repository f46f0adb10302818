"""Slips that people make around a launch: the wrong file, the wrong folder, or the right command too soon."""

import json

import pytest

from mlhpc.cluster import slurm
from mlhpc.diagnose.doctor.starting import examine
from mlhpc.errors import InputError
from mlhpc.formats import launch_record
from mlhpc.launch import main
from mlhpc.launch.config import resources
from mlhpc.launch.modes import plan
from mlhpc.launch.supervisor import campaign
from mlhpc.launch.supervisor.loop import Stop
from tests.support.launches import STAND_IN, asked, here

pytestmark = pytest.mark.usefixtures("nowhere")


@pytest.fixture
def waiting(out):
    """A launch whose job has yet to start."""
    wish = asked(f"out={out}", "site=slurm")
    plan.in_folder(plan.plan(wish, resources.find(wish, True), [].append), [].append, in_job=False)
    with launch_record.editing(out) as record:
        record.jobs.append("7")
    return out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["site=etc/ours"], "did you mean etc/ours.yaml"),
        (["site=etc/our.yml"], "did you mean etc/ours.yaml"),
        (["--config", "etc/entry.yaml"], "did you mean etc/ours.yaml"),
        (["--config", "etc/ours.yaml"], "give this file as site=etc/ours.yaml"),
        (["site=etc/whole.yaml"], "give it as --config etc/whole.yaml"),
    ],
)
def test_a_mistaken_site_file_is_answered_with_the_right_words(tmp_path, words, message):
    (tmp_path / "etc").mkdir()
    for name, text in {"ours": "partition: big", "entry": "site: ours.yaml", "whole": "site: etc/ours.yaml"}.items():
        (tmp_path / f"etc/{name}.yaml").write_text(text)
    assert message in here("launch", "tts", "cosmoflow", *words, "--dry-run", status=2).stderr


@pytest.mark.parametrize("given", ["runs", "runs/tts", "runs/tts-rehersal"])
def test_status_points_to_a_launch_nearby(tmp_path, given):
    (tmp_path / "runs/tts-rehearsal").mkdir(parents=True)
    (tmp_path / "runs/tts-rehearsal/rehearsal.json").write_text("{}")
    assert "did you mean runs/tts-rehearsal?" in here("status", given, status=2).stderr


@pytest.mark.parametrize("command", ["score", "check", "prune"])
def test_a_rehearsal_is_not_taken_for_a_result(tmp_path, command):
    (tmp_path / "rehearsal.json").write_text("{}")
    assert "launch without --rehearse" in here(command, tmp_path, status=2).stderr


def test_watching_lasts_until_the_score_is_there(waiting, monkeypatch):
    def conclude(_seconds):
        with launch_record.editing(waiting) as record:
            record.score = {"has_score": False, "errors": ["no-logs"]}

    with launch_record.editing(waiting) as record:
        record.jobs.clear()
    campaign.sign_out(waiting, campaign.sign_in(waiting, [waiting], 10, lease_seconds=3600), None)
    monkeypatch.setattr("time.sleep", conclude)
    assert "no score: no-logs" in here("status", waiting, "--watch", status=1).stdout


@pytest.mark.parametrize("words", [["site=ours.yaml"], ["launch.ranks=2"], ["--config", "entry.yaml"]])
def test_feed_answers_a_launchs_settings_with_how_to_start_it(tmp_path, words):
    (tmp_path / "entry.yaml").write_text("site: ours.yaml")
    assert "srun --nodes=N" in here("feed", "cosmoflow", *words, status=2).stderr


def test_a_launch_that_has_not_ended_is_neither_pruned_nor_packaged(waiting):
    for command in ("score", "check"):
        assert "has not ended (it is submitted)" in here(command, waiting.parent, status=1).stderr
    with launch_record.editing(waiting) as record:
        record.jobs.clear()
    name = campaign.sign_in(waiting, [waiting], 10, lease_seconds=3600)
    final = (["prune", waiting, "--apply"], ["package", waiting, "--out=submission"])
    for words in final:
        assert f"error: the launch in {waiting} has not ended" in here(*words, status=2).stderr
    campaign.sign_out(waiting, name, None)
    for words in final:
        assert "has not ended" not in here(*words, status=2).stderr


def test_a_second_submission_says_that_it_comes_on_top(waiting, monkeypatch):
    monkeypatch.setattr(slurm, "submit", lambda *_: ("8", ""))
    words = ["launch", "throughput", "cosmoflow", "site=slurm"]
    assert "`scancel 8` cancels them" in here(*words, f"out={waiting}").stderr
    assert "scancel" not in here(*words, "out=other").stderr


def test_a_single_run_is_not_submitted_into_the_folder_of_a_queued_one(tmp_path, monkeypatch):
    monkeypatch.setattr(slurm, "active_jobs", lambda: {"7": "PENDING"})
    (tmp_path / "job-7.sbatch").touch()
    assert "job 7 will write to" in here("launch", "run", "cosmoflow", "site=slurm", f"out={tmp_path}", status=2).stderr


def test_the_doctor_on_a_login_node_gives_the_command_for_the_sites_nodes(tmp_path):
    (tmp_path / "our site.yaml").write_text(json.dumps({"account": "0123", "gpus_per_node": 4, "nodes": 8}))
    with pytest.raises(InputError) as refusal:
        examine(["site=our site.yaml"], True, (), print, print)
    assert str(refusal.value).endswith(
        "salloc --exclusive --nodes=8 --account=0123 --gres=gpu:4 --time=15 mlhpc doctor --quick 'site=our site.yaml'"
    )


def planned(out, *words, metric="tts"):
    mode = main.choose(asked(f"out={out}", *STAND_IN, *words, metric=metric), metric, False, [].append)
    mode.plan(resources.find(mode.request, False))
    return mode


@pytest.mark.parametrize(
    ("metric", "shared", "other"),
    [("tts", [], "target=9"), ("sweep", ["seed=[1]"], "target=9"), ("tts", [], "launch.ranks=1,2")],
)
def test_of_two_launches_that_were_planned_together_only_one_gets_the_folder(out, metric, shared, other):
    first, second = planned(out, *shared, metric=metric), planned(out, *shared, other, metric=metric)
    campaign.sign_out(first.homes()[0], first._sign_in(), None)
    with pytest.raises(InputError, match=r"cannot join them|holds a single launch"):
        second.run(Stop())
    assert len(launch_record.read(first.homes()[0]).supervisors) == 1


@pytest.mark.parametrize(
    ("metric", "words"), [("tts", []), ("throughput", []), ("sweep", ["seed=[1]"]), ("sweep", ["launch.ranks=1,2"])]
)
def test_a_second_launch_does_not_time_its_runs_beside_the_first(out, metric, words):
    first, second = (planned(out, *words, metric=metric) for _ in range(2))
    out.mkdir()
    if hasattr(first, "sizes"):
        first._announce()
    first.stages()[-1]._sign_in()
    with pytest.raises(InputError, match="another launch is running"):
        second.run(Stop())
    for option in ([], ["--rehearse"]):
        said = here("launch", metric, "cosmoflow", f"out={out}", *words, *option, status=2).stderr
        assert "another launch is running" in said
    assert [path.name for path in out.parent.iterdir()] == [out.name]


def test_a_campaign_keeps_a_default_that_has_since_changed_but_not_a_setting_that_is_left_out(out):
    first = planned(out, "batch_size=8")
    campaign.sign_out(out, first._sign_in(), None)
    first.keep_settings()
    with launch_record.editing(out) as record:
        record.settings["log_every"] = 7  # as if that had been the default then
    assert planned(out, "batch_size=8").request.settings.log_every == 7
    for words in ([], ["batch_size=8", "log_every=0"], ["batch_size=8", "preset=rcp-64"]):
        with pytest.raises(InputError, match="cannot join them"):
            planned(out, *words)
