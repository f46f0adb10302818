"""Settings, layouts, scripts, refusals and the barriers' arithmetic. Nothing is started here."""

import dataclasses
import json
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlhpc import configs
from mlhpc.cluster import gpus, hostlist, slurm
from mlhpc.core.config import loader
from mlhpc.core.distributed import barrier
from mlhpc.errors import InputError
from mlhpc.formats import notes
from mlhpc.formats.reasons import texts
from mlhpc.launch import backends
from mlhpc.launch.config import layout, resources
from mlhpc.launch.config.layout import Machine
from mlhpc.launch.config.settings import Launch
from mlhpc.launch.modes import dry_run
from mlhpc.launch.modes.scored import ScoredMode
from mlhpc.launch.supervisor.barrier import Barriers
from tests.support.commands import REPOSITORY, mlhpc
from tests.support.launches import SAMPLES, asked, here, state

pytestmark = pytest.mark.usefixtures("nowhere")
CLUSTER = Machine(2, 128, 0, hosts=("n1", "n2"))


def planned(*words, warnings=None, **options):
    mode = ScoredMode(asked(*words, **options), [].append if warnings is None else warnings.append)
    mode.plan(resources.find(mode.request, True))
    return mode


def program(name):
    return (
        shutil.which(name, path=str(Path(sys.executable).parent)) or shutil.which(name) or pytest.skip(f"needs {name}")
    )


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("data") / "cosmoflow"
    mlhpc("data", "generate", "cosmoflow", root, "train=12", "validation=2", "side=8", "--workers", 1)
    return root


def test_settings_apply_in_the_order_preset_site_file_command_line(tmp_path):
    (tmp_path / "site.yml").write_bytes(
        b"\xef\xbb\xbftime: 12:30:00\r\naccount: 0123\r\nqos: no\r\nexclude: n[1,3-4]\r\nenv: {A: 010, B: on}\r\n"
        b"sbatch_args: --gres=nic:2 --comment 'a b'\r\nmax_epochs: 1\r\nlog_every: 1\r\ndata: {workers: 1}\r\n"
    )
    (tmp_path / "mine.yaml").write_text("site: site.yml\nsite.partition: big\nmax_epochs: 2\nlog_every: 2\n")
    wish = asked("max_epochs=3", "site.env.B=a:b", "site.srun_args=[--gres=gpu:4]", file=tmp_path / "mine.yaml")
    site, settings = wish.site, wish.settings
    assert (settings.batch_size, settings.data.workers, settings.log_every, settings.max_epochs) == (4, 1, 2, 3)
    assert (site.kind, site.time, site.account, site.qos, site.partition) == ("slurm", "12:30:00", "0123", "no", "big")
    assert (site.env, site.srun_args) == ({"A": "010", "B": "a:b"}, ["--gres=gpu:4"])
    assert site.sbatch_args == ["--gres=nic:2", "--comment", "a b"]
    assert hostlist.expand(",".join(site.exclude)) == ["n1", "n3", "n4"]
    assert settings.checkpoint.never and not asked("checkpoint.every=2").settings.checkpoint.never


def test_an_empty_site_file_is_refused(tmp_path):
    (tmp_path / "site.yaml").touch()
    with pytest.raises(InputError, match="holds no settings"):
        asked("site=site.yaml")


def test_a_script_is_not_printed_in_an_encoding_that_would_change_it():
    words = ["launch", "tts", "cosmoflow", "site=slurm", "site.job_name=café", "--dry-run"]
    done = mlhpc(*words, env={"PYTHONIOENCODING": "ascii", "PATH": ""}, status=2)
    assert "ascii lacks" in done.stderr and not done.stdout


def test_the_same_launch_finds_the_same_folder():
    assert (
        asked(metric="tts").out == asked("launch.runs=3", metric="tts").out != asked("batch_size=8", metric="tts").out
    )


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["site=slrum"], "did you mean slurm"),
        (["launch.nodes=4"], "did you mean site.nodes"),
        (["site.account=x"], "is for Slurm"),
        (["site=slurm", "site.time=soon"], "HH:MM:SS"),
        (["site=slurm", "site.account=a\nb"], "site.account holds a line break"),
        (["site=slurm", "site.job_name=a\rb"], "site.job_name holds a line break"),
        (["site=slurm", "site.sbatch_args=--a\n--b"], "site.sbatch_args holds a line break"),
        (["out=a\nb"], "out holds a line break"),
        (["site.env.A-B=1"], "not a variable's name"),
        (["site.container.runtime=apptainer"], "needs both"),
        (["launch.runs=3"], "takes launch.instances"),
        (["launch.ranks=2,4"], "have one size"),
        (["launch.instances=0"], "at least 1"),
        (["resume=true"], "does not resume"),
        (["launch.requeues=1"], "needs Slurm"),
        (["site=slurm", "launch.requeues=1"], "does not go with a throughput"),
        (["launch.spare_nodes=1"], "needs several nodes"),
        (["site=mpi", "site.hosts=a,b", "launch.spare_nodes=2"], "make 3, but the host list has 2"),
        (["preset=rcp-64", "launch.ranks=3"], "does not divide over 3 ranks"),
        (["data.dir=/no/such/data"], "/no/such/data does not exist"),
        (["submission.division=closed", "hparams.momentum=0.5"], "fixes hparams.momentum"),
        (["submission.division=closed", "launch.instances=9"], "too few instances: 9"),
        (["data.dir=/elsewhere", "launch.check_data=false", "launch.instances=9"], "too few instances: 9"),
        (["site=slurm", "site.gpus_per_node=4", "site.nodes=2", "launch.ranks=16"], "needs 4 nodes"),
        (["site=slurm", "site.gpus_per_node=4", "launch.ranks=7"], "use 6 or 8 ranks"),
        (["site=slurm", "site.gpus_per_node=4", "site.ranks_per_node=8"], "a rank needs one"),
        (["site=slurm", "device=cuda"], "site.gpus_per_node"),
        (["site=slurm", "backend=mpi", "launch.ranks=2"], "needs site.mpi"),
        (["site=mpi", "site.mpiexec=no-such-mpiexec"], "load an MPI"),
        (["site=mpi", "site.hosts=n[4-1]"], "runs backwards"),
    ],
)
def test_what_is_known_to_fail_is_refused_and_nothing_is_written(words, said, tmp_path):
    with pytest.raises(InputError, match=said):
        planned(*words)
    assert not list(tmp_path.iterdir())


def test_data_is_opened_before_the_launch(data):
    assert "12 training samples, not 524,288" in texts(planned(f"data.dir={data}").overall.deviations)
    with pytest.raises(InputError, match="12 training samples do not divide into global batches of 8"):
        planned(f"data.dir={data}", "launch.ranks=2")


def test_a_trial_may_break_the_rules_and_a_batch_without_a_convergence_point_is_warned_of():
    assert (
        planned("submission.division=closed", "launch.instances=2", "launch.trial=true").overall.deviations[-1].code
        == "too-few-runs"
    )
    for batch, warned in ((1024, False), (2048, True)):
        planned(f"batch_size={batch}", warnings=(warnings := []))
        assert any("convergence point" in text for text in warnings) == warned


def test_other_results_in_out_are_left_alone(tmp_path):
    (tmp_path / "result_3.txt").touch()
    with pytest.raises(InputError, match="already holds other results"):
        planned(f"out={tmp_path}")


@given(st.integers(1, 12), st.sampled_from([0, 1, 4, 6, 8]), st.integers(1, 24), st.integers(1, 40), st.integers(0, 3))
def test_no_two_ranks_share_a_seat_and_no_node_is_overfilled(nodes, gpus, ranks, wanted, width):
    try:
        plan = layout.plan(Machine(nodes, 24, gpus, 2), ranks, wanted, width=width or None)
    except InputError:
        room = gpus or 12
        width = width or -(-ranks // room)
        assert ranks % width or width > nodes or ranks // width > room
        return
    tasks = plan.lanes * plan.depth
    assert 1 <= plan.slots <= wanted and plan.nodes <= nodes and tasks <= (gpus or 12)
    assert tasks * plan.cpus_per_rank <= 24 and plan.cpus_per_rank % 2 == 0
    seats = {plan.locate(node, task): node for node in range(plan.nodes) for task in range(tasks)}
    assert len(seats) == plan.nodes * tasks
    for slot in range(plan.slots):
        assert sorted({seats[slot, rank] for rank in range(ranks)}) == list(range(nodes))[plan.nodes_of(slot)]


@given(st.text("ab-", max_size=3), st.integers(0, 120), st.integers(0, 30), st.integers(1, 4))
def test_a_range_of_hosts_is_its_names(prefix, first, more, digits):
    names = [f"n{prefix}{number:0{digits}}" for number in range(first, first + more + 1)]
    ranged = f"n{prefix}[{first:0{digits}}-{first + more:0{digits}}]"
    assert hostlist.expand(f"x,{ranged},r[1,3]c[0-1]") == ["x", *names, "r1c0", "r1c1", "r3c0", "r3c1"]


@given(st.text("n1-,[]: x", max_size=8))
def test_any_list_of_hosts_is_read_or_refused(text):
    try:
        names = hostlist.with_cores(text)
    except InputError:
        return
    assert all(name and not set(name) & set(",[]: ") and not name.startswith("-") for name in names)


def test_host_files_of_each_kind_are_read(tmp_path):
    (tmp_path / "hosts").write_text("# ours\na:4\r\nb slots=8 max_slots=9\n\nc\nc  # again\n")
    assert hostlist.read_file(tmp_path / "hosts") == {"a": 4, "b": 8, "c": None}


def test_a_host_file_past_the_limits_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(hostlist, "_MOST", 10)
    for text in ("a[1-6]\nb[1-6]", "a[1-6],b[1-6]"):
        (tmp_path / "hosts").write_text(text)
        with pytest.raises(InputError, match="more than 10 hosts"):
            hostlist.read_file(tmp_path / "hosts")
    with (tmp_path / "hosts").open("w") as stream:
        stream.truncate(10**10)
    with pytest.raises(InputError, match="the limit is 100"):
        hostlist.read_file(tmp_path / "hosts")


@pytest.mark.parametrize(("text", "count"), [("(null)", 0), ("gpu:a100:4(S:0,1),nic:2", 4), ("gpu:a:1,gpu:b:2", 3)])
def test_slurms_gpus_are_counted(text, count):
    assert slurm.gpus_in(text) == count


def test_a_run_is_shown_only_its_own_of_the_visible_gpus():
    assert gpus.gpu_variables({"ROCR_VISIBLE_DEVICES": "4,5,6,7"}, 2, 2)["CUDA_VISIBLE_DEVICES"] == "2,3"
    assert gpus.gpu_variables({"ZE_AFFINITY_MASK": "0.0,0.1,1.0,1.1"}, 2, 2)["ZE_AFFINITY_MASK"] == "1.0,1.1"
    assert set(gpus.gpu_variables({"HIP_VISIBLE_DEVICES": "4,5,6,7"}, 2, 2).values()) == {"6,7"}
    with pytest.raises(ValueError, match="fewer are visible"):
        gpus.gpu_variables({"CUDA_VISIBLE_DEVICES": "0"}, 1, 1)


@given(st.lists(st.integers(0, 60), min_size=1, max_size=30), st.sampled_from([0.5, 0.9, 1]), st.integers(0, 9))
def test_a_barrier_opens_for_all_or_a_grace_after_the_quorum(arrivals, share, grace):
    barriers, ordered = Barriers(Launch(quorum=share, grace=grace), set(range(len(arrivals)))), sorted(arrivals)
    opened = next(
        now
        for now in range(100)
        if barriers.update(now, {i: barrier.STAGED if at <= now else barrier.STAGING for i, at in enumerate(arrivals)})
    )
    assert opened == min(ordered[-1], ordered[max(1, round(share * 10) * len(arrivals) // 10) - 1] + grace)
    assert barriers.expected == {index for index, at in enumerate(arrivals) if at <= opened}


def test_a_run_leaves_a_closed_barrier_before_its_untimed_minutes_are_spent(tmp_path, monkeypatch):
    ticket = barrier.Ticket(str(tmp_path / "notice"), str(tmp_path / "pulse"), 0.01, 3600, untimed_seconds=1680)
    monkeypatch.setenv(barrier.TICKET_VARIABLE, json.dumps(vars(ticket)))
    began = time.time() - 1679.8
    barrier.Supervision(is_root=True).wait(barrier.READY, lambda: time.time() - began < 1740, began)
    assert 1680 <= time.time() - began < 1740


@given(st.text(), st.text(), st.integers(0, 40))
def test_a_half_written_note_is_never_believed(tmp_path_factory, old, new, cut):
    path, texts = tmp_path_factory.getbasetemp() / "note", []
    for text in (old, new):
        notes.write(path, {"text": text})
        assert notes.read(path) == {"text": text}
        texts.append(path.read_bytes())
    path.write_bytes(texts[1][:cut] + texts[0][cut:])
    assert notes.read(path) in ({}, {"text": old}, {"text": new})


@pytest.mark.parametrize("site", [path.stem for path in sorted((configs.FOLDER / "sites").glob("*.yaml"))])
def test_every_shipped_site_plans_and_its_script_passes_shellcheck(site, tmp_path):
    odd = "a b'c\"d $(x) `y` \\"
    words = [f"site={site}", f"launch.ranks={4 if site == 'pbs-pals' else 8}", f"out={tmp_path / odd}"]
    if asked(*words).site.kind != "slurm":
        assert ("mlhpc.launch.supervisor.agent" in dry_run.preview(planned(*words))["script"]) == (site != "local")
        return
    plan = planned(*words, f"site.account={odd}", f"site.job_name={odd}", f"site.modules={json.dumps([odd])}")
    checked = subprocess.run([program("shellcheck"), "-"], input=plan.script(), text=True, capture_output=True)
    assert checked.returncode == 0, checked.stdout
    (tmp_path / "inner.yaml").write_text(plan.script().split("END OF SETTINGS")[1].removeprefix("'"))
    again = asked(file=tmp_path / "inner.yaml")
    assert (again.settings, again.launch, again.site.env) == (
        plan.request.settings,
        plan.request.launch,
        plan.request.site.env,
    )


def test_the_script_is_the_recorded_one(monkeypatch):
    monkeypatch.setattr(sys, "executable", "/env/bin/python")
    monkeypatch.setattr("mlhpc.launch.backends.batch.__version__", "X")
    plan = planned("site=nvidia", "launch.instances=64", "launch.ranks=16", "out=/scratch/night")
    assert plan.script() == (SAMPLES / "nvidia.sbatch").read_text()


def start_command(*words):
    """The words that would start a run of one rank on n1."""
    with mock.patch("shutil.which", lambda name, **_: name):
        return backends.choose(asked(*words), CLUSTER, layout.plan(CLUSTER, 1, 1)).command(Path("spec"), 0, 1, 0)


def test_containers_get_the_launchs_folders():
    words = ["out=/s/out", "data.dir=/d", "site=slurm", "site.container.image=i", "site.container.mounts=/s"]
    for runtime, expected in {
        "apptainer": "apptainer exec --bind=/s:/s --bind=/d:/d i",
        "shifter": "shifter --image=i --volume=/s:/s",
        "pyxis": "--container-image=i --container-mounts=/s:/s,/d:/d --kill-on-bad-exit=1",
    }.items():
        command = " ".join(start_command(*words, f"site.container.runtime={runtime}"))
        assert command.endswith(f" {expected} python3 -m mlhpc.launch.supervisor.agent spec 0 1 0")


def test_the_container_file_passes_hadolint():
    checked = subprocess.run([program("hadolint"), REPOSITORY / "Dockerfile"], capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout


def test_a_launch_of_format_1_is_still_read(tmp_path):
    found = state(SAMPLES / "sweep-1/ranks-2")
    assert (found["state"], [run["status"] for run in found["instances"]]) == ("finished", ["success", "failed"])
    assert state(SAMPLES / "sweep-1")["sizes"][0]["converged"] == 1
    assert "holds no launch or run" in here("status", tmp_path, status=2).stderr
    (tmp_path / "launch.json").write_text('{"format": 99}')
    assert "upgrade mlhpc" in here("status", tmp_path, status=2).stderr


def test_a_local_dry_run_prints_a_command_that_gives_the_runs_settings():
    plan = planned("hparams.lr_schedule.decay_schedule={3:0.5}", "submission.org=a b'c", "seed=5", "batch_size=auto")
    words = shlex.split(dry_run.preview(plan)["script"].splitlines()[-1])
    assert words[:5] == [sys.executable, "-m", "mlhpc", "train", "cosmoflow"]
    first = dataclasses.replace(plan.request.settings, out=plan.request.out / "runs/0")
    assert loader.load(plan.request.description, None, words[5:]) == first


def test_the_script_asks_for_spares_and_for_a_warning_of_the_time_limit():
    words = ["site=slurm", "site.gpus_per_node=4", "launch.ranks=8", "launch.spare_nodes=3", "launch.requeues=2"]
    plan = planned(*words, "site.time=4", "launch.runs=1", metric="tts")
    assert {"--nodes=5", "--requeue", "--signal=B:USR1@60"} <= set(plan.script().split())
    assert plan.overall.layout.nodes == 2 and plan.request.settings.checkpoint.every == "30min"
    with pytest.raises(InputError, match="more than half"):
        planned(*words, "site.time=4", "launch.save_seconds=121", metric="tts")


@given(st.integers(0, 9), st.integers(0, 23), st.integers(1, 59), st.integers(0, 59))
def test_each_form_of_slurms_times_is_read(d, h, m, s):
    day, hour = 86400 * d, 3600 * h
    forms = {
        f"{m}": 60 * m,
        f"{m}:{s}": 60 * m + s,
        f"{h}:{m}:{s:02}": hour + 60 * m + s,
        f"{d}-{h}": day + hour or None,
    }
    forms |= {f"{d}-{h}:{m}": day + hour + 60 * m, f"{d}-{h}:{m}:{s}": day + hour + 60 * m + s, "UNLIMITED": None}
    assert {text: slurm.seconds_in(text) for text in forms} == forms
