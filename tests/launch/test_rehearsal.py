"""Rehearsals, and the arithmetic of their projection."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from mlhpc.formats.reasons import StopReason
from mlhpc.formats.run_result import RunResult
from mlhpc.launch.config import resources
from mlhpc.launch.modes import estimate
from mlhpc.launch.modes import plan as planning
from mlhpc.launch.modes.preflight import Survey
from mlhpc.submission import score
from tests.support.commands import REPOSITORY
from tests.support.launches import CONVERGING, STAND_IN, asked, forked_ranks, here, launch, outcomes

pytestmark = pytest.mark.usefixtures("nowhere")


def test_a_rehearsal_measures_projects_and_leaves_the_way_free(out):
    words = [*CONVERGING, "launch.ranks=2", "device=cpu", "max_epochs=5", "launch.rehearsal_steps=3", "target=9"]
    answer = launch("tts", out, *words, *forked_ranks(), "--rehearse")
    (part,) = answer["parts"]
    assert answer["transport"] == "gloo over TCP, within one node" and answer["peak_host_memory_bytes"] > 10**7
    assert (part["steps"], part["runs"], part["epochs"]) == (3, 10, 5)
    assert part["epoch_seconds"] > 128 / part["samples_per_second"]
    assert answer["projected_seconds"] == approx(10 * (part["start_up_seconds"] + 5 * part["epoch_seconds"]))

    assert [path.name for path in out.parent.rglob("*")] == ["launch-rehearsal", "rehearsal.json"]
    assert not any(result.runs for result in score(out.parent))
    assert "a run takes 5 epochs" in here("status", answer["out"]).stdout
    assert launch("tts", out, *words, *STAND_IN, "launch.runs=1", status=1)["out"] == str(out)
    assert outcomes(out) == ["success"]


def test_a_failed_rehearsal_names_the_cause_and_projects_nothing(out):
    words = [*STAND_IN, "hparams.l2=0,1", *(f"site.env.STAND_IN_{index}=refuses" for index in (0, 1))]
    answer = launch("sweep", out, *words, "--rehearse", status=1)
    failure = answer["parts"][1]["failures"][0]
    assert answer["projected_seconds"] is None and failure["reason"] == "the stand-in refuses"
    assert "refuses" in (out.with_name("launch-rehearsal") / failure["output"]).read_text() and not out.exists()


def test_official_runs_are_projected_with_the_references_epochs():
    wish = asked("preset=rcp-64", "data.dir=/d", "launch.check_data=false", "launch.trial=true")
    plan = planning.plan(wish, resources.find(wish, True), [].append)
    expected, most, _ = estimate.epochs_of(plan, 524_288, Survey([], None))
    assert 17 <= expected <= 20 and most == wish.settings.max_epochs
    assert estimate.epochs_of(plan, 128, Survey(["the data is generated"], 32))[0] == most


@given(st.integers(1, 50), st.integers(1, 9), st.integers(1, 99))
def test_equal_runs_take_whole_waves(runs, slots, seconds):
    assert estimate.makespan([seconds] * runs, slots) == -(-runs // slots) * seconds


def test_nccls_network_is_read_from_its_log(tmp_path):
    lines = [
        "Using network Socket",
        "Channel 00/0 : 1[1] -> 2[0] [send] via NET/Socket/0",
        "Channel 01 : 0 -> 1 via P2P/IPC",
    ]
    (tmp_path / "output").write_text("".join(f"n1:7:9 [0] NCCL INFO {line}\n" for line in lines))
    result = RunResult(StopReason.MAX_STEPS, "", ranks=4, hardware={"backend": "nccl", "nodes": 2})
    assert estimate.transport(result, tmp_path / "output") == "nccl over NET/Socket, P2P/IPC, Socket, across 2 nodes"


def test_a_rehearsal_of_format_1_is_still_read():
    folder = REPOSITORY / "tests/formats/rehearsal-1"
    assert json.loads(here("status", folder, "--json").stdout)["state"] == "finished"
    assert "projected wall time: 2.93 min" in here("status", folder).stdout
