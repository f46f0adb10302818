"""Launches on a real Slurm cluster of four nodes, and under real mpiexec across them."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from tests.launch.support import (
    CONVERGING,
    STAND_IN,
    eventually,
    faults,
    leaves_no_process,
    ledger,
    logs,
    outcomes,
    overlap,
    reason,
    seen,
    training,
)
from tests.support import MLHPC, mlhpc, mlhpc_json
from tests.training import logged, official_checker

ENDLESS = "site.env.STAND_IN_SECONDS=3600"


def launch(cluster, metric, out, *words, **options):
    start = [*cluster.login, *MLHPC]
    return mlhpc_json("launch", metric, "cosmoflow", f"out={out}", *words, launcher=start, **options)


def submit(cluster, metric, out, *words):
    return launch(cluster, metric, out, "site=slurm", *words)["jobs"][0]


def finish(cluster, job):
    eventually(lambda: not cluster.has_job(job), 400)


def assert_trained_together(out):
    assert outcomes(out) == ["success"] * 2, ledger(out)["instances"]
    assert overlap(out, [0, 1])
    for index in (0, 1):
        assert logged(out / f"runs/{index}", "number_of_nodes") == [2]
        accepted, complaints = official_checker(out / f"result_{index}.txt")
        assert accepted, complaints


def test_a_submitted_job_trains_instances_across_nodes_on_their_own_gpus(cluster, out, tmp_path):
    note = 'echo "$(hostname) $CUDA_VISIBLE_DEVICES" >> "$0"; exec "$@"'
    wrapper = f"site.wrapper={json.dumps(['sh', '-c', note, str(tmp_path / 'gpus')])}"
    shape = ["launch.instances=2", "launch.ranks=2", "launch.nodes_per_run=2", f"data.stage_dir={tmp_path / 'stage'}"]
    job = submit(cluster, "throughput", out, *CONVERGING, *shape, "launch.quorum=1", wrapper)
    finish(cluster, job)
    assert_trained_together(out)
    seats = [tuple(line.split()) for line in (tmp_path / "gpus").read_text().splitlines()]
    assert len(set(seats)) == 4 and len({host for host, _ in seats}) == 2 and all(gpu.isdigit() for _, gpu in seats)
    assert "trains on CPUs" in (out / f"slurm-{job}.out").read_text()

    # No instance flushes until all have staged, and the wait comes after init_stop.
    times = {}
    for index in (0, 1):
        for line in (out / f"result_{index}.txt").read_text().splitlines():
            record = json.loads(line.removeprefix(":::MLLOG "))
            copied = record["time_ms"] - 1000 * record["metadata"].get("waited_seconds", 0)
            times.setdefault(record["key"], []).append(copied)
    assert max(times["init_stop"] + times["staging_stop"]) <= min(times["cache_clear"])
    assert max(times["cache_clear"]) <= min(times["run_start"])


def mpi_site(cluster, kind):
    """Each library's way to reach a node with something else than ssh."""
    enter = str(cluster.home / "on-node")
    if kind == "mpich":
        program, words = Path(sys.executable).with_name("mpiexec"), ["-launcher", "ssh", "-launcher-exec", enter]
    else:
        program, words = shutil.which("mpirun.openmpi"), ["--allow-run-as-root", "--mca", "plm_rsh_agent", enter]
    if not (program and os.path.exists(program)):
        pytest.skip(f"needs the mpiexec of {kind}")
    return ["site=mpi", f"site.mpiexec={program}", f"site.mpiexec_args={json.dumps(words)}", "site.hosts=n[1-2]:4"]


def test_mpiexec_trains_instances_across_nodes(cluster, out):
    shape = ["launch.instances=2", "launch.ranks=2", "launch.nodes_per_run=2", "launch.quorum=1", "site.cpu_bind=none"]
    launch(cluster, "throughput", out, *mpi_site(cluster, "mpich"), *CONVERGING, *shape, status=1)
    assert_trained_together(out)


@pytest.mark.parametrize("kind", ["mpich", "openmpi"])
def test_under_mpiexec_instances_have_their_own_gpus_and_fail_alone(cluster, out, kind):
    shape = ["launch.instances=2", "launch.ranks=4", "launch.nodes_per_run=2", "site.gpus_per_node=4"]
    launch(cluster, "throughput", out, *mpi_site(cluster, kind), *STAND_IN, *shape, *faults(killed=1), status=1)
    assert outcomes(out) == ["success", "failed"] and "killed by SIGKILL" in reason(out, 1)
    for index, gpus in enumerate(["0,1", "2,3"]):
        ranks = [seen(out, index, rank) for rank in range(4)]
        assert [(rank["host"], rank["CUDA_VISIBLE_DEVICES"]) for rank in ranks] == [("n1", gpus)] * 2 + [
            ("n2", gpus)
        ] * 2
    assert leaves_no_process(out)


@pytest.mark.parametrize("single_step", [False, True])
def test_a_job_survives_a_lost_node_and_broken_instances(cluster, out, tmp_path, single_step):
    """Eight slots and ten instances: n4 holds 6 and 7, and 8 and 9 wait for a slot."""
    words = ["launch.instances=10", "launch.ranks=2", f"site.single_step={single_step}", "site.nodes=4"]
    words += ["timeout.silence=4", "launch.grace=2", "launch.late=10"]
    words += [f"site.env.STAND_IN_UNTIL={tmp_path / 'go'}", *faults(killed=1, frozen=2, stages_for_ever=3)]
    job = submit(cluster, "throughput", out, *STAND_IN, *words)
    training(out, [0, 4, 5, 6, 7])
    cluster.run("scontrol", "update", "nodename=n4", "state=down", "reason=test")
    try:
        eventually(lambda: "running" not in outcomes(out)[6:8])
        (tmp_path / "go").touch()
        finish(cluster, job)
    finally:
        cluster.run("scontrol", "update", "nodename=n4", "state=resume")
        eventually(lambda: cluster.run("sinfo", "-h", "-n", "n4", "-o", "%t") == "idle")
    assert logs(out) == [0, 4, 5, 8, 9] and logs(out / "failed_runs") == [1, 2, 3, 6, 7], ledger(out)["instances"]
    causes = {1: "killed by SIGKILL", 2: "no sign of life", 3: "still staging", 6: "n4 went down", 7: "n4 went down"}
    for index, cause in causes.items():
        assert cause in reason(out, index)
    assert overlap(out, [0, 4, 5])
    seats = [(seen(out, index)["host"], seen(out, index)["CUDA_VISIBLE_DEVICES"].split(",")) for index in range(8)]
    assert len({(host, gpu) for host, gpus in seats for gpu in gpus}) == 16
    assert all(seen(out, index)["CUDA_VISIBLE_DEVICES"] in ("0,1", "2,3") for index in (8, 9))
    assert leaves_no_process(out)


def test_scancel_leaves_no_process_and_whole_logs(cluster, out):
    job = submit(cluster, "throughput", out, *STAND_IN, "launch.instances=2", "launch.ranks=8", ENDLESS)
    training(out, [0, 1])
    cluster.run("scancel", job)
    finish(cluster, job)
    assert leaves_no_process(out)
    assert set(outcomes(out)) <= {"aborted", "failed"} and any(word in reason(out, 0) for word in ("SIGTERM", "signal"))
    assert logs(out) == [] and logs(out / "failed_runs") == [0, 1]


@pytest.mark.parametrize("metric", ["tts", "throughput"])
def test_a_requeued_job_overwrites_nothing(cluster, out, tmp_path, metric):
    count = "launch.runs=2" if metric == "tts" else "launch.instances=2"
    job = submit(cluster, metric, out, *STAND_IN, count, f"site.env.STAND_IN_UNTIL={tmp_path / 'go'}")
    training(out, [0])
    cluster.run("scontrol", "requeue", job)
    eventually(lambda: cluster.run("squeue", "-h", "-j", job, "-o", "%T") == "PENDING")
    first = (out / "runs/0/mllog.txt").read_bytes()
    (tmp_path / "go").touch()
    cluster.run("scontrol", "update", f"jobid={job}", "starttime=now")
    finish(cluster, job)
    assert (out / "runs/0/mllog.txt").read_bytes() == first and outcomes(out)[0] != "success"
    assert (out / f"slurm-{job}.out").read_text().count("writing to") == 2
    if metric == "tts":
        assert logs(out) == [0, 1, 2] and outcomes(out)[1:] == ["success"] * 2
    else:
        assert outcomes(Path(f"{out}-2")) == ["success"] * 2


def test_separate_jobs_fill_one_campaign(cluster, out):
    finish(cluster, submit(cluster, "tts", out, *STAND_IN, "launch.runs=3", "launch.separate_jobs=true"))
    assert outcomes(out) == ["success"] * 3 and logs(out) == [0, 1, 2]
    assert len({entry["job"] for entry in ledger(out)["supervisors"]}) == 3
    assert mlhpc_json("status", out)["state"] == "finished"


def test_a_sweep_is_one_job(cluster, out):
    finish(cluster, submit(cluster, "sweep", out, *STAND_IN, "launch.runs=1", "launch.ranks=2,8"))
    state = mlhpc_json("status", out)
    assert state["state"] == "finished" and [row["converged"] for row in state["sizes"]] == [1, 1]
    assert [len(ledger(out / f"ranks-{ranks}")["instances"][0]["hosts"]) for ranks in (2, 8)] == [1, 2]


def test_it_runs_inside_an_allocation_that_has_a_shape_of_its_own(cluster, out):
    start = [*cluster.login, "salloc", "-N2", "--ntasks-per-node=2", "-c2", "--mem-per-cpu=100", *MLHPC]
    words = ["launch", "throughput", "cosmoflow", f"out={out}", "site=slurm", *STAND_IN, "launch.quorum=1"]
    refused = mlhpc(*words, "launch.ranks=16", launcher=start, status=2)
    assert "needs 4 nodes" in refused.stderr and not out.exists()
    mlhpc(*words, "launch.instances=4", "launch.ranks=2", launcher=start, status=1)
    assert outcomes(out) == ["success"] * 4 and ledger(out)["gate"]["ready"] == 4


def test_users_text_reaches_slurm_and_the_ranks_as_text(cluster, tmp_path):
    odd = "a b'c\"d $(touch pwned) `touch pwned` #%j é"
    out, site = tmp_path / odd, tmp_path / "site.yaml"
    texts = {"job_name": f"{odd}\\", "env": {"STAND_IN_NOTE": odd}, "sbatch_args": ["--comment", odd, "--hold"]}
    site.write_text("time: 12:30:00\naccount: 0123\n" + "".join(f"{k}: {json.dumps(v)}\n" for k, v in texts.items()))
    words = ["launch", "tts", "cosmoflow", f"out={out}", f"site={site}", "launch.runs=1", *STAND_IN, "--dry-run"]
    script = mlhpc(*words, launcher=[*cluster.login, *MLHPC]).stdout
    assert not out.exists()
    job = cluster.run("sbatch", "--parsable", input=script)
    fields = cluster.run("squeue", "-h", "-j", job, "-o", "%j|%k|%a|%l")
    assert fields == f"{odd}\\|{odd}|0123|12:30:00"
    cluster.run("scontrol", "release", job)
    finish(cluster, job)
    assert outcomes(out) == ["success"] and seen(out, 0)["STAND_IN_NOTE"] == odd

    finish(cluster, job := submit(cluster, "tts", out, "launch.runs=1", *STAND_IN))
    assert logs(out) == [0, 1] and (out / f"slurm-{job}.out").exists()
    assert not [*tmp_path.rglob("pwned"), *cluster.home.glob("pwned")]


@pytest.mark.parametrize(
    ("word", "said"),
    [("site.partition=nowhere", "invalid partition specified: nowhere"), ("launch.ranks=32", "partition batch has 4")],
)
def test_a_refusal_is_shown_and_leaves_nothing_behind(cluster, out, word, said):
    start = [*cluster.login, *MLHPC]
    done = mlhpc("launch", "tts", "cosmoflow", f"out={out}", "site=slurm", word, launcher=start, status=2)
    assert said in done.stderr and not out.exists()


def test_a_job_that_finds_its_input_gone_says_so_in_its_status(cluster, out, tmp_path):
    (tmp_path / "weights.pt").touch()
    job = submit(cluster, "tts", out, f"weights={tmp_path / 'weights.pt'}", "site.sbatch_args=--hold")
    assert mlhpc_json("status", out)["state"] == "submitted"
    (tmp_path / "weights.pt").unlink()
    cluster.run("scontrol", "release", job)
    assert "weights.pt is not a file" in mlhpc("status", out, "--watch").stdout
