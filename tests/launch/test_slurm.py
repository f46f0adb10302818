"""Launches on a real Slurm cluster of eight nodes, and under real mpiexec across them."""

import json
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from mlhpc.submission import score
from mlhpc.submission.packaging import implementation
from mlhpc.submission.packaging.implementation import PlacedResult
from tests.support import cluster as clusters
from tests.support.commands import MLHPC, mlhpc, mlhpc_json
from tests.support.launches import (
    APPTAINER,
    CONVERGING,
    STAND_IN,
    eventually,
    faults,
    here,
    leaves_no_process,
    ledger,
    logs,
    outcomes,
    overlap,
    reason,
    seen,
    stand_in,
    state,
    training,
)
from tests.support.training import logged, official_checker

ENDLESS = "site.env.STAND_IN_SECONDS=3600"


def launch(cluster, metric, out, *words, **options):
    start = [*cluster.login, *MLHPC]
    return mlhpc_json("launch", metric, "cosmoflow", f"out={out}", *words, launcher=start, **options)


def submit(cluster, metric, out, *words):
    return launch(cluster, metric, out, "site=slurm", *words)["jobs"][0]


def finish(cluster, job):
    eventually(lambda: not cluster.has_job(job), 400, pause=0.3)


def assert_trained_together(out):
    assert outcomes(out) == ["success"] * 2, ledger(out)["instances"]
    assert overlap(out, [0, 1])
    for index in (0, 1):
        assert logged(out / f"runs/{index}", "number_of_nodes") == [2]
        accepted, complaints = official_checker(out / f"result_{index}.txt")
        assert accepted, complaints


@pytest.mark.slow
def test_a_submitted_job_trains_instances_across_nodes_on_their_own_gpus(cluster, out, tmp_path):
    note = 'echo "$(hostname) $CUDA_VISIBLE_DEVICES $LD_LIBRARY_PATH" >> "$0"; exec "$@"'
    wrapper = f"site.wrapper={json.dumps(['sh', '-c', note, str(tmp_path / 'gpus')])}"
    shape = ["launch.instances=2", "launch.ranks=2", "launch.nodes_per_run=2", "launch.quorum=1"]
    by_node = [
        f"data.stage_dir={tmp_path}/$SLURMD_NODENAME/stage",
        "site.env.LD_LIBRARY_PATH=/${SLURMD_NODENAME}:$HOME",
    ]
    job = submit(cluster, "throughput", out, *CONVERGING, *shape, *by_node, wrapper)
    finish(cluster, job)
    assert_trained_together(out)
    places = [tuple(line.split()) for line in (tmp_path / "gpus").read_text().splitlines()]
    assert len(set(places)) == 4 and len({host for host, _, _ in places}) == 2
    for host, gpu, libraries in places:
        assert gpu.isdigit() and libraries == f"/{host}:{os.environ['HOME']}" and (tmp_path / host / "stage").is_dir()
    assert "/$SLURMD_NODENAME/stage" in (out / "runs/0/config.yaml").read_text()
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


@pytest.mark.slow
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


@pytest.mark.slow
def test_jobs_survive_a_lost_node_and_broken_instances(cluster, tmp_path):
    """With a step per instance, and with a single one, side by side.

    Each has eight slots and ten instances: its last node holds 6 and 7, and 8 and 9 wait for a slot.
    """
    words = [*STAND_IN, "launch.instances=10", "launch.ranks=2", "site.nodes=4"]
    words += ["timeout.silence=4", "launch.grace=2", "launch.late=6"]
    words += [f"site.env.STAND_IN_UNTIL={tmp_path / 'go'}", *faults(killed=1, frozen=2, stages_for_ever=3)]
    lost, jobs = {tmp_path / "steps": "n4", tmp_path / "single": "n8"}, []
    for out, others in zip(lost, ("n[5-8]", "n[1-4]"), strict=True):
        own = [f"site.single_step={out.name == 'single'}", f"site.exclude={json.dumps([others])}"]
        jobs.append(submit(cluster, "throughput", out, *words, *own))
    for out in lost:
        training(out, [0, 4, 5, 6, 7])
    cluster.run("scontrol", "update", "nodename=n4,n8", "state=down", "reason=test")
    try:
        eventually(lambda: not any("running" in outcomes(out)[6:8] for out in lost))
        (tmp_path / "go").touch()
        for job in jobs:
            finish(cluster, job)
    finally:
        cluster.run("scontrol", "update", "nodename=n4,n8", "state=resume")
        eventually(lambda: cluster.run("sinfo", "-h", "-n", "n4,n8", "-o", "%t") == "idle", pause=0.3)
    for out, node in lost.items():
        assert_survived(out, node)


def assert_survived(out, node):
    assert logs(out) == [0, 4, 5, 8, 9] and logs(out / "failed_runs") == [1, 2, 3, 6, 7], ledger(out)["instances"]
    causes = {1: "killed by SIGKILL", 2: "no sign of life", 3: "still staging"}
    causes |= dict.fromkeys((6, 7), f"{node} went down")
    for index, cause in causes.items():
        assert cause in reason(out, index)
    assert overlap(out, [0, 4, 5])
    places = [(seen(out, index)["host"], seen(out, index)["CUDA_VISIBLE_DEVICES"].split(",")) for index in range(8)]
    assert len({(host, gpu) for host, gpus in places for gpu in gpus}) == 16
    assert all(seen(out, index)["CUDA_VISIBLE_DEVICES"] in ("0,1", "2,3") for index in (8, 9))
    assert leaves_no_process(out)


def test_scancel_leaves_no_process_and_whole_logs(cluster, out):
    shape = ["launch.instances=2", "launch.ranks=8", "site.gpu_request=gpus-per-node"]
    job = submit(cluster, "throughput", out, *STAND_IN, *shape, ENDLESS)
    training(out, [0, 1])
    cluster.run("scancel", job)
    finish(cluster, job)
    assert leaves_no_process(out)
    assert set(outcomes(out)) <= {"aborted", "failed"} and any(word in reason(out, 0) for word in ("SIGTERM", "signal"))
    assert logs(out) == [] and logs(out / "failed_runs") == [0, 1]


@pytest.mark.slow
def test_requeued_jobs_overwrite_nothing_and_only_research_resumes(cluster, tmp_path):
    """Slurm requeues a campaign and a throughput. Two long runs are warned, and requeue themselves once at most."""
    tts, throughput, long, endless = (tmp_path / name for name in ("tts", "throughput", "long", "endless"))
    words = [*STAND_IN, f"site.env.STAND_IN_UNTIL={tmp_path / 'go'}"]
    jobs = {
        tts: submit(cluster, "tts", tts, *words, "launch.runs=2"),
        throughput: submit(cluster, "throughput", throughput, *words, "launch.instances=2"),
        long: submit(cluster, "tts", long, *words, "launch.runs=2", "launch.requeues=3"),
        endless: submit(cluster, "sweep", endless, *STAND_IN, ENDLESS, "seed=[7]", "launch.requeues=1"),
    }
    point = endless / "point-0"
    for out in (tts, throughput, long, point):
        training(out, [0])
    (point / "runs/0/training").unlink()
    cluster.run("scontrol", "requeue", f"{jobs[tts]},{jobs[throughput]}")
    cluster.run("scancel", "--batch", "--signal=USR1", jobs[long], jobs[endless])
    eventually(lambda: cluster.run("squeue", "-h", "-o", "%T").split() == ["PENDING"] * 4, pause=0.3)
    assert state(long)["state"] == state(endless)["state"] == "requeued"
    first = {out: (out / "runs/0/mllog.txt").read_bytes() for out in (tts, throughput)}
    (tmp_path / "go").touch()
    for job in jobs.values():
        cluster.run("scontrol", "update", f"jobid={job}", "starttime=now")
    training(point, [0])
    cluster.run("scancel", "--batch", "--signal=USR1", jobs[endless])
    for job in jobs.values():
        finish(cluster, job)

    for out, log in first.items():
        assert (out / "runs/0/mllog.txt").read_bytes() == log and outcomes(out)[0] != "success"
        assert (out / f"slurm-{jobs[out]}.out").read_text().count("writing to") == 2
    assert logs(tts) == [0, 1, 2] and outcomes(tts)[1:] == ["success"] * 2
    assert outcomes(Path(f"{throughput}-2")) == ["success"] * 2
    assert outcomes(long) == ["success"] * 2 and ledger(long)["trial"]
    assert ["resume=true" in seen(long, index)["arguments"] for index in (0, 1)] == [True, False]
    assert seen(point, 0)["arguments"][-3::2] == ["resume=true", "seed=7"] and state(endless)["state"] == "stopped"
    assert "used 1 of its launch.requeues=1" in (endless / f"slurm-{jobs[endless]}.out").read_text()


def test_spares_replace_nodes_that_are_slow_or_that_hang_or_kill_the_doctor(cluster, out, tmp_path):
    """It keeps off n4 and n8: once they have been down, Slurm may withhold them for minutes."""
    wrapper = [str(Path(__file__).with_name("doctor_stand_in.sh")), *shlex.split(STAND_IN[0].partition("=")[2])]
    words = [f"site.wrapper={json.dumps(wrapper)}", "launch.ranks=4"]
    words += [f"site.env.DOCTOR_{node}" for node in ("n1=slow", "n2=dies", "n6=slow", "n7=hangs")]
    two, one = ["launch.instances=2", "launch.spare_nodes=2"], ["launch.instances=1", "launch.spare_nodes=1"]
    short = submit(cluster, "throughput", tmp_path / "short", *words, *one, "site.exclude=n[1-5],n8", "timeout.start=2")
    enough = submit(cluster, "throughput", out, *words, *two, "site.exclude=n4,n[6-8]")
    for job in (enough, short):
        finish(cluster, job)
    document = ledger(out)
    assert [run["hosts"] for run in document["instances"]] == [["n3"], ["n5"]] and outcomes(out) == ["success"] * 2
    assert document["system"]["number_of_nodes"] == "2" and document["doctor"]["clock_skew_seconds"] == 0.25
    assert document["doctor"]["excluded"]["n1"] == "compute: n1 is slow"
    assert "the doctor exited" in document["doctor"]["excluded"]["n2"] and leaves_no_process(tmp_path)
    refused = state(tmp_path / "short")
    assert (refused["state"], refused["instances"]) == ("refused", [])
    assert "only 0 of 2 nodes are good, and the runs need 1; keep n7,n6 out" in refused["refusal"]["reason"]
    assert "no answer in 6 s" in refused["doctor"]["excluded"]["n7"]


def test_separate_jobs_fill_one_campaign(cluster, out):
    finish(cluster, submit(cluster, "tts", out, *STAND_IN, "launch.runs=3", "launch.separate_jobs=true"))
    assert outcomes(out) == ["success"] * 3 and logs(out) == [0, 1, 2]
    assert len({entry["job"] for entry in ledger(out)["supervisors"]}) == 3
    assert state(out)["state"] == "finished"


def test_a_sweep_is_one_job(cluster, out):
    words = [*STAND_IN, "launch.runs=1", "launch.ranks=2,8", "site.gpu_request=gpus-per-task"]
    finish(cluster, submit(cluster, "sweep", out, *words))
    assert [seen(out / "ranks-8", 0, rank)["CUDA_VISIBLE_DEVICES"] for rank in range(8)] == list("01230123")
    found = state(out)
    assert found["state"] == "finished" and [row["converged"] for row in found["sizes"]] == [1, 1]
    assert [len(ledger(out / f"ranks-{ranks}")["instances"][0]["hosts"]) for ranks in (2, 8)] == [1, 2]


def test_it_runs_inside_an_allocation_that_has_a_shape_of_its_own(cluster, out):
    start = [*cluster.login, "salloc", "-N2", "--ntasks-per-node=2", "-c2", "--mem-per-cpu=100", *MLHPC]
    words = ["launch", "throughput", "cosmoflow", f"out={out}", "site=slurm", *STAND_IN, "launch.quorum=1"]
    refused = mlhpc(*words, "launch.ranks=16", launcher=start, status=2)
    assert "needs 4 nodes" in refused.stderr and not out.exists()
    mlhpc(*words, "launch.instances=4", "launch.ranks=2", launcher=start, status=1)
    assert outcomes(out) == ["success"] * 4 and ledger(out)["gate"]["ready"] == 4


@pytest.mark.slow
@pytest.mark.parametrize("site", ["slurm", pytest.param("single-step", marks=pytest.mark.exhaustive)])
def test_it_runs_inside_a_step_that_holds_the_whole_node(cluster, out, site):
    start = [*cluster.login, "srun", "-n1", "-c16", "--gres=gpu:4", *MLHPC]
    words = [f"out={out}", f"site={site}", *STAND_IN, "launch.instances=2", "launch.ranks=2", "launch.quorum=1"]
    mlhpc("launch", "throughput", "cosmoflow", *words, "timeout.start=40", launcher=start, status=1)
    assert outcomes(out) == ["success"] * 2 and ledger(out)["gate"]["ready"] == 2
    assert [seen(out, index)["CUDA_VISIBLE_DEVICES"] for index in (0, 1)] == ["0,1", "2,3"]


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
    [("site.partition=nowhere", "invalid partition specified: nowhere"), ("launch.ranks=64", "partition batch has 8")],
)
def test_a_refusal_is_shown_and_leaves_nothing_behind(cluster, out, word, said):
    start = [*cluster.login, *MLHPC]
    done = mlhpc("launch", "tts", "cosmoflow", f"out={out}", "site=slurm", word, launcher=start, status=2)
    assert said in done.stderr and not out.exists()


def test_a_job_that_finds_its_input_gone_says_so_in_its_status(cluster, out, tmp_path):
    (tmp_path / "weights.pt").touch()
    job = submit(cluster, "tts", out, f"weights={tmp_path / 'weights.pt'}", "site.sbatch_args=--hold")
    assert state(out)["state"] == "submitted"
    (tmp_path / "weights.pt").unlink()
    cluster.run("scontrol", "release", job)
    assert "weights.pt is not a file" in here("status", out, "--watch", status=1).stdout


@pytest.mark.slow
def test_a_watch_ends_when_the_job_is_cancelled_or_its_script_fails(cluster, tmp_path):
    def watch(out, *flags, status):
        return mlhpc_json("status", out, *flags, launcher=[*cluster.login, *MLHPC], status=status)["state"]

    job = submit(cluster, "tts", tmp_path / "held", "site.sbatch_args=--hold")
    assert watch(tmp_path / "held", status=0) == "submitted"
    cluster.run("scancel", job)
    finish(cluster, submit(cluster, "sweep", tmp_path / "broken", "launch.ranks=1,2", "site.modules=absent"))
    assert [watch(tmp_path / name, "--watch", status=1) for name in ("held", "broken")] == ["dropped"] * 2


def test_a_dry_run_passes_on_what_slurm_has_against_the_job(cluster, out):
    words = ["launch", "tts", "cosmoflow", "site=slurm", f"out={out}", "--dry-run"]
    start = [*cluster.login, *MLHPC]
    assert "invalid partition specified: gpu" in mlhpc(*words, "site.partition=gpu", launcher=start).stderr
    assert "would refuse" not in mlhpc(*words, launcher=start).stderr
    assert not out.exists() and not cluster.run("squeue", "--noheader", "--name=cosmoflow-tts", "--states=PD")


def test_a_second_submission_waits_for_the_first(cluster, out):
    first, second = (submit(cluster, "throughput", out, "site.sbatch_args=--hold") for _ in range(2))
    try:
        assert cluster.run("squeue", "-h", "-j", second, "-o", "%E").startswith(f"afterany:{first}")
    finally:
        cluster.run("scancel", first, second)


def own_cluster(*shape):
    if obstacle := clusters.obstacle():
        pytest.skip(obstacle)
    return clusters.running(*shape)


def test_gpus_that_slurm_does_not_manage_and_cores_without_their_second_threads_are_divided(out):
    words = [*STAND_IN, "site=slurm", "site.gpus_per_node=4", "launch.instances=2", "launch.ranks=2", "launch.quorum=1"]
    with own_cluster(1, "CoresPerSocket=12 ThreadsPerCore=2") as cluster:
        start = [*cluster.login, *MLHPC]
        refused = mlhpc("launch", "throughput", "cosmoflow", f"out={out}", *words, launcher=start, status=2)
        words += ["site.gpu_request=none", "site.sbatch_args=--threads-per-core=1"]
        finish(cluster, job := submit(cluster, "throughput", out, *words))
    assert "set site.gpu_request=none" in refused.stderr
    assert outcomes(out) == ["success"] * 2 and ledger(out)["gate"]["ready"] == 2
    assert [seen(out, index, 1)["CUDA_VISIBLE_DEVICES"] for index in (0, 1)] == ["0,1", "2,3"]
    step = ledger(out)["start"]["launcher"]
    assert "--cpus-per-task=3" in step and not re.search(
        "--gres|--gpus", f"{step} {(out / f'job-{job}.sbatch').read_text()}"
    )


@pytest.mark.slow
def test_losing_the_first_node_keeps_what_finishes_and_ends_the_watch(tmp_path):
    """Slurm ends the job whose first node is set down. It keeps the steps of the one whose first node loses power."""
    down, dark = tmp_path / "down", tmp_path / "dark"
    words = [*STAND_IN, "launch.instances=2", "launch.ranks=4", "timeout.silence=2", "launch.quorum=1"]
    with own_cluster(4) as cluster:
        for out, others in ((down, "n[3-4]"), (dark, "n[1-2]")):
            submit(cluster, "throughput", out, *words, f"site.exclude={others}", f"site.env.STAND_IN_UNTIL={out}/go")
        for out in (down, dark):
            training(out, [0, 1])
        cluster.run("scontrol", "update", "nodename=n1", "state=down", "reason=test")
        cluster.power_off("n3")
        eventually(lambda: state(dark)["unsupervised"] == 1 and outcomes(dark)[0] == "failed", pause=1)
        assert "the supervisor was lost, with 1 run still going" in here("status", dark).stdout
        (dark / "go").touch()
        for out in (down, dark):
            assert "the launch was lost" in here("status", out, "--watch", status=1).stdout
    assert (outcomes(dark), logs(dark), logs(dark / "failed_runs")) == (["failed", "success"], [1], [0])
    assert reason(dark, 0) == "its supervisor on n3 was lost"
    assert "running" not in outcomes(down) and logs(down / "failed_runs") == [0, 1]


@pytest.mark.slow
def test_a_sweeps_package_has_its_batch_script_and_repeats_a_run_as_the_site_started_it(cluster, out, tmp_path):
    apptainer = stand_in(tmp_path / "bin/apptainer", APPTAINER)
    path = {"PATH": os.pathsep.join([str(apptainer.parent), str(Path(sys.executable).parent), os.environ["PATH"]])}
    container = {"runtime": "apptainer", "image": "image", "mounts": ["/scratch/$SLURMD_NODENAME"]}
    (tmp_path / "site.yaml").write_text(json.dumps({"account": "ours", "cpu_bind": "none", "container": container}))
    words = [*STAND_IN, f"site={tmp_path}/site.yaml", "launch.ranks=2", "launch.runs=1", "launch.nodes_per_run=2"]
    finish(cluster, job := launch(cluster, "sweep", out, *words, env=path)["jobs"][0])
    first, seed = out / "ranks-2/runs/0", ledger(out / "ranks-2")["instances"][0]["seed"]
    (first / "config.yaml").write_text(f"seed: {seed}")  # the stand-in for training keeps neither of these
    (first / "result.json").write_text(json.dumps({"seed": seed, "ranks": 2, "hardware": {"nodes": 2}}))
    (result,) = score(out)
    implementation.write(
        tmp_path, "anvil", [PlacedResult(result, [(result.runs[0], "result_0.txt")])], apptainer.parent
    )
    script = tmp_path / "benchmarks/cosmoflow/implementations/anvil/run_and_time.sh"
    assert (script.parent / f"runs/strong/job-{job}.sbatch").exists() and "--cpu-bind=none" in script.read_text()

    apptainer.with_suffix(".txt").unlink()
    mlhpc("strong/result_0", f"out={tmp_path}/again", launcher=[*cluster.login, script], env=path)
    ranks = [json.loads((tmp_path / f"again/rank-{rank}.json").read_text()) for rank in (0, 1)]
    assert ranks[0]["host"] != ranks[1]["host"] and ranks[0]["arguments"][-1] == f"seed={seed}"
    assert all(f"--bind=/scratch/{rank['host']}:" in apptainer.with_suffix(".txt").read_text() for rank in ranks)
    assert "--account=ours" in next(tmp_path.glob("again/job-*.sbatch")).read_text()
