"""Whole launches on this machine, with the stand-in for training."""

import json
import os
import shlex
import shutil
import signal
import sys

import pytest
from pytest import approx

from mlhpc.formats import launch_record, notes
from mlhpc.formats.control import run_files
from tests.support import launches
from tests.support.commands import MLHPC, mlhpc
from tests.support.launches import (
    STAND_IN,
    clock,
    eventually,
    faults,
    here,
    launched,
    leaves_no_process,
    ledger,
    logs,
    outcomes,
    overlap,
    reason,
    seen,
    state,
    training,
)

ROOMY = ["site.ranks_per_node=64", "device=cpu"]


def launch(metric, out, *words, **options):
    return launches.launch(metric, out, *STAND_IN, *words, **options)


def test_every_kind_of_fault_is_named_and_the_rest_are_scored(out):
    broken = faults(absent=1, refuses=2, stages_for_ever=3, killed=4, frozen=5, stalls=6, misses=7, stages_late=8)
    limits = ["timeout.silence=4", "timeout.stall=4", "launch.quorum=0.85", "launch.late=6"]
    answer = launch(
        "throughput", out, *ROOMY, "launch.instances=17", "launch.ranks=2", "launch.grace=3", *limits, *broken
    )
    assert outcomes(out) == ["success", *["failed"] * 6, "aborted", *["success"] * 9]
    causes = ["still starting 6 s later", "the stand-in refuses", "still staging 6 s later", "killed by SIGKILL"]
    for index, cause in enumerate(
        [*causes, "no sign of life", "no progress", "max_epochs", "still staging at the barrier"], 1
    ):
        assert cause in reason(out, index)
    assert "rank 1 (on " in reason(out, 4)
    assert logs(out) == [0, *range(8, 17)] and logs(out / "failed_runs") == [2, 3, 4, 5, 6, 7]
    assert answer["results"][0]["M_scored"] == 10
    assert leaves_no_process(out)

    here("prune", out, "--apply")
    assert not set(logs(out / "pruned_results")) & set(range(1, 8))
    table = here("status", out).stdout
    assert "killed by SIGKILL" in table and "10 models in" in table


def test_instances_come_in_waves_with_their_own_gpus_and_a_repeat_gets_its_own_folder(out):
    words = ["launch.instances=5", "launch.ranks=2", "site.gpus_per_node=4"]
    answer = launch("throughput", out, *words, status=1, env={"CUDA_VISIBLE_DEVICES": "4,5,6,7"})
    assert outcomes(out) == ["success"] * 5 and answer["trial"] and "too few instances" in answer["trial_because"][-1]
    assert [seen(out, index, rank)["CUDA_VISIBLE_DEVICES"] for index in (0, 1) for rank in (0, 1)] == [
        *("4,5", "4,5", "6,7", "6,7")
    ]
    assert answer["results"][0]["proven_instances"] <= 2
    assert len({entry["seed"] for entry in ledger(out)["instances"]}) == 5

    before = {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}
    assert launch("throughput", out, "launch.instances=1", status=1)["out"] == f"{out}-2"
    assert before == {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_instances_on_one_node_get_their_share_of_it(out):
    launch("throughput", out, "launch.instances=2", "device=cpu", status=1, env={"OMP_NUM_THREADS": "4096"})
    first, second = seen(out, 0), seen(out, 1)
    assert int(first["OMP_NUM_THREADS"]) == int(first["MLHPC_CORES"]) <= len(first["cpus"])
    if ledger(out)["gate"]["of"] == 2:  # the two may be threads of one core
        assert not set(first["cpus"]) & set(second["cpus"])


def test_a_campaign_keeps_every_run_that_started_its_clock_and_grows_when_repeated(out):
    launch("tts", out, "launch.runs=4", "timeout.start=4", *faults(absent=1, killed=2), status=1)
    assert outcomes(out) == ["success", "failed", "failed", "success", "success"]
    assert logs(out) == [0, 2, 3, 4] and "did not start within 4 s" in reason(out, 1)
    assert clock(out / "result_3.txt")[1] <= clock(out / "result_4.txt")[0]

    refused = here("launch", "tts", "cosmoflow", f"out={out}", "batch_size=8", status=2)
    assert "have batch_size=4, and runs with 8 cannot join them" in refused.stderr

    (result,) = launch("tts", out)["results"]
    times = sorted(entry["seconds"] for entry in ledger(out)["instances"] if entry["status"] == "success")
    assert result["scored_logs"] == 10 and len(times) == 9
    assert result["tts_raw_minutes"] == approx(sum(times[1:]) / 8 / 60)  # the failed run counts as the slowest

    with launched("tts", out, *STAND_IN, *faults(absent=11)) as supervisor:
        eventually((out / "runs/11/rank-0.json").exists)
        supervisor.send_signal(signal.SIGTERM)
        assert supervisor.wait(120) == 1  # a stopped launch is not a finished one, even with a score
    assert ledger(out)["score"]["has_score"]


def test_a_campaign_gives_up_on_a_lasting_fault(out):
    done = here("launch", "tts", "cosmoflow", f"out={out}", "site.wrapper=/no/such/program", status=1)
    assert outcomes(out) == ["failed"] * 3
    assert "/no/such/program" in reason(out, 0) and "3 runs in a row failed" in done.stderr


def test_a_sweep_gives_speed_up_and_efficiency(out):
    sizes = launch("tts", out, "launch.ranks=4,2", "launch.runs=1", "device=cpu", status=1)["sizes"]
    small, large = (ledger(out / f"ranks-{ranks}")["instances"][0]["seconds"] for ranks in (2, 4))
    assert [(row["ranks"], row["global_batch_size"], row["basis"]) for row in sizes] == [
        *((2, 8, "median"), (4, 16, "median"))
    ]
    assert (sizes[1]["speed_up"], sizes[1]["efficiency"]) == approx((small / large, small / large / 2))
    assert seen(out / "ranks-2", 0)["MLHPC_CORES"] == seen(out / "ranks-4", 0)["MLHPC_CORES"]
    assert state(out)["sizes"] == sizes


def test_a_sweep_whose_runs_miss_their_target_still_compares_their_times(out):
    sizes = launch("tts", out, "launch.ranks=1,2", "launch.runs=1", "device=cpu", *faults(misses=0), status=1)["sizes"]
    small, large = (ledger(out / f"ranks-{ranks}")["instances"][0]["seconds"] for ranks in (1, 2))
    assert [(row["basis"], 60 * row["minutes"]) for row in sizes] == [
        *(("not converged", approx(small)), ("not converged", approx(large)))
    ]
    assert sizes[1]["efficiency"] == approx(small / large / 2)
    assert "not converged: max_epochs was reached" in here("status", out / "ranks-1", status=1).stdout


def test_ctrl_c_stops_the_runs_in_order(out):
    words = [*STAND_IN, "launch.instances=3", "launch.ranks=2", "site.ranks_per_node=4", "device=cpu"]
    with launched("throughput", out, *words, "site.env.STAND_IN_SECONDS=3600") as supervisor:
        training(out, [0, 1])
        eventually(lambda: [row["phase"] for row in state(out)["instances"]][:2] == ["training"] * 2)
        supervisor.send_signal(signal.SIGINT)
        assert supervisor.wait(120) == 1
    assert outcomes(out) == ["aborted", "aborted", "skipped"] and "SIGINT" in reason(out, 0)
    assert logs(out) == [] and overlap(out / "failed_runs", [0, 1])
    assert leaves_no_process(out) and state(out)["state"] == "stopped"


@pytest.mark.parametrize("site", ["local", "mpi"])
def test_the_supervisors_death_ends_the_ranks_and_loses_no_run(out, site):
    words = [*STAND_IN, f"site={site}", "launch.ranks=2", "device=cpu"]
    with launched("tts", out, *words, "site.env.STAND_IN_SECONDS=3600") as supervisor:
        eventually((out / "result_0.txt").exists)
        supervisor.kill()
    assert leaves_no_process(out)
    found = state(out)
    assert (found["state"], found["instances"][0]["reason"]) == ("killed", "its supervisor was killed")

    launch("tts", out, *words, "launch.runs=1", status=1)
    assert outcomes(out)[0] in ("aborted", "failed") and outcomes(out)[1:] == ["success"]
    assert logs(out) == [0, 1] and not (out / "result_0.txt").is_symlink()


@pytest.mark.slow
def test_without_their_supervisor_healthy_runs_pass_the_barrier_and_finish_and_frozen_ones_end(out):
    """Run 2 never starts, so the others are at the barrier as the supervisor falls silent."""
    words = [
        *STAND_IN,
        *ROOMY,
        "launch.instances=3",
        "launch.quorum=1",
        "timeout.silence=2",
        *faults(frozen=1, absent=2),
    ]
    short_lease = "from mlhpc.launch.backends import base; base.lease_seconds = lambda _: 3"
    start = [sys.executable, "-c", f"{short_lease}; from mlhpc.cli import main; main.main()"]
    with launched("throughput", out, *words, start=start) as supervisor:
        eventually(lambda: all(notes.read(run_files(out, index).heartbeat) for index in (0, 1)))
        supervisor.send_signal(signal.SIGSTOP)
        eventually(lambda: all(notes.read(run_files(out, index).done) for index in range(3)))
        assert "the launch was lost" in here("status", out, "--watch", status=1).stdout
    assert outcomes(out)[0] == "success" and "success" not in outcomes(out)[1:] and logs(out) == [0]


@pytest.mark.parametrize("command", ["status", "score"])
def test_the_next_command_files_and_scores_what_a_lost_launch_has_finished(lost, command, tmp_path):
    out = shutil.copytree(lost, tmp_path / "launch")
    here(command, out)
    assert logs(out) == list(range(10)) and outcomes(out) == ["success"] * 10
    assert (state(out)["state"], ledger(out)["score"]["M_scored"]) == ("lost", 10)


@pytest.fixture(scope="module")
def lost(tmp_path_factory):
    """A throughput as it would be if its supervisor's node had died before the first instance ended."""
    out = tmp_path_factory.mktemp("lost") / "launch"
    launch("throughput", out, *ROOMY)
    with launch_record.editing(out) as record:
        record.score, (supervisor,) = None, record.supervisors
        supervisor.host, supervisor.ended, supervisor.lease = "elsewhere", None, 0
        for run in record.instances:
            (out / run.log).unlink()
            run.status, run.log = "running", None
    return out


def test_a_rank_that_is_stopped_from_outside_is_interrupted_and_has_not_failed(out):
    with launched("throughput", out, *STAND_IN, "launch.instances=1", "site.env.STAND_IN_SECONDS=3600") as supervisor:
        training(out, [0])
        os.kill(seen(out, 0)["pid"], signal.SIGTERM)
        supervisor.wait(120)
    (run,) = ledger(out)["instances"]
    assert (run["status"], run["stop_reason"], run["interrupted"]) == ("aborted", "signal", True)
    assert notes.read(run_files(out, 0).done) == {"status": 143}


def test_a_run_that_lacked_the_ranks_asked_for_fails_and_is_not_scored(out):
    alone = ["sh", "-c", '[ "$LOCAL_RANK" = 1 ] || MLHPC_RANKS=1 exec "$@"', "hook", *shlex.split(STAND_IN[0][13:])]
    launch("tts", out, "launch.ranks=2", "device=cpu", f"site.wrapper={json.dumps(alone)}", status=1)
    assert outcomes(out) == ["failed"] * 3 and reason(out, 0) == "it ran on 1 rank, and the launch asked for 2"
    assert logs(out) == [] and logs(out / "failed_runs") == [0, 1, 2]


def test_the_supervisor_never_imports_torch(out, tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    words = ["throughput", "cosmoflow", f"out={out}", "launch.instances=1", *STAND_IN]
    mlhpc("launch", *words, status=1, env={"PYTHONPATH": str(tmp_path)})
    assert outcomes(out) == ["success"] and "<html" in (out / "report.html").read_text()
    mlhpc("status", out, "--watch", launcher=MLHPC, env={"PYTHONPATH": str(tmp_path)}, status=1)


def test_a_failing_report_does_not_fail_the_launch(out, monkeypatch):
    monkeypatch.setattr("mlhpc.report.results.write", lambda paths, file: 1 / 0)
    done = here("launch", "sweep", "cosmoflow", f"out={out}", "seed=[1]", *STAND_IN)
    assert "there is no report.html (ZeroDivisionError" in done.stderr and "1/1" in done.stdout
