"""Signals, kills, lost ranks and resuming, with real processes."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch

from mlhpc.core.distributed import barrier
from mlhpc.formats import notes
from tests.support.commands import MLHPC, forked, mlhpc
from tests.support.forking import real_process
from tests.support.training import TINY, final_weights, launcher, logged, metrics, records, train

ENDLESS = [*TINY["cosmoflow"], "max_epochs=100000", "target=0", "batch_size=2", "checkpoint.every=never"]


@contextlib.contextmanager
def started(*words, env=None):
    process = subprocess.Popen(
        list(map(str, words)),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        env={**os.environ, **(env or {})},
    )
    try:
        yield process
    finally:
        kill_all(process)
        process.communicate()


def kill_all(process):
    if process.poll() is None:
        members = []
        for member in [*psutil.Process(process.pid).children(recursive=True), process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                members += [*real_process(member).children(recursive=True), real_process(member)]
        for member in members:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait(60)


@contextlib.contextmanager
def bare_ranks(out, ranks, size, *words, fresh=False):
    """Ranks as srun would start them, with no launcher to end the others when one goes."""
    step = {"SLURM_JOB_ID": "1", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": str(size)}
    command = [*(MLHPC if fresh else forked()), "train", "cosmoflow", f"out={out}", *ENDLESS, *words]
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(started(*command, env={**step, "SLURM_PROCID": str(rank)})) for rank in ranks]


def wait_for(out, text, times=1):
    deadline = time.monotonic() + 180
    while not (out / "mllog.txt").exists() or (out / "mllog.txt").read_text().count(text) < times:
        assert time.monotonic() < deadline, f"no {text} in the log"
        time.sleep(0.01)


def result_of(out):
    return json.loads((out / "result.json").read_text())


@pytest.mark.parametrize(
    ("benchmark", "ranks", "words"),
    [
        ("cosmoflow", 1, ["hparams.dropout=0.5", "batch_size=2", "max_epochs=12"]),
        ("oc20", 2, ["batch_size=1", "max_epochs=12"]),
        ("deepcam", 1, ["batch_size=4", "max_epochs=3", "hparams={optimizer:LAMB,gradient_accumulation_frequency:3}"]),
    ],
)
@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_weights(benchmark, ranks, words, tmp_path):
    words, start = [*TINY[benchmark], *words, "target=1e-9" if benchmark != "deepcam" else "target=1"], forked()
    if ranks > 1:
        start = launcher("mpiexec", ranks)
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    only_at_the_end = "checkpoint.every=1000"
    train(benchmark, whole, *words, only_at_the_end, launcher=start)
    with started(*start, "train", benchmark, f"out={broken}", *words) as process:
        wait_for(broken, "epoch_start", 2)
        kill_all(process)
    assert not (broken / "result.json").exists()

    result = train(benchmark, broken, "resume=true", only_at_the_end, launcher=start)
    torch.testing.assert_close(final_weights(broken), final_weights(whole), rtol=0, atol=0)
    for key in ("epoch", "train_loss", "eval_metric"):
        assert [line[key] for line in metrics(broken)] == [line[key] for line in metrics(whole)]
    assert "it was resumed" in result["unofficial_because"]
    assert logged(broken, "mlhpc_resumed")[0]["epoch"] >= 1


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
@pytest.mark.slow
def test_a_signal_to_one_rank_stops_all_with_a_checkpoint_that_resumes_exactly(number, tmp_path):
    out, words = (
        tmp_path / "stopped",
        ["data.generate.train=64", "hparams.dropout=0.5", "log_every=1", "data.workers=1"],
    )
    with bare_ranks(out, [0, 1], 2, *words, fresh=number == signal.SIGUSR1) as ranks:
        wait_for(out, "train_mae", 2)
        for process in [real_process(ranks[1]), *real_process(ranks[1]).children()]:
            process.send_signal(number)
        assert [rank.wait(60) for rank in ranks] == [128 + number] * 2
    (stop,) = (record for record in records(out) if record["key"] == "run_stop")
    assert (result_of(out)["status"], stop["metadata"]["status"]) == ("aborted", "aborted")
    if number == signal.SIGTERM:
        further, start = f"max_epochs={result_of(out)['epochs'] + 2}", launcher("mpiexec", 2)
        train("cosmoflow", out, "resume=true", further, "checkpoint.every=1", launcher=start)
        train("cosmoflow", tmp_path / "whole", *ENDLESS, *words, further, "checkpoint.every=1", launcher=start)
        torch.testing.assert_close(final_weights(out), final_weights(tmp_path / "whole"), rtol=0, atol=0)
    assert (out / "checkpoint.pt").exists()


@pytest.mark.parametrize(
    ("victim", "number", "said"),
    [
        (1, signal.SIGKILL, "died"),
        (0, signal.SIGKILL, "died"),
        (1, signal.SIGSTOP, "no sign of life for 8 s"),
        (0, signal.SIGSTOP, "no sign of life for 8 s"),
    ],
)
@pytest.mark.slow
def test_the_others_name_a_rank_that_dies_or_freezes(victim, number, said, tmp_path):
    with bare_ranks(tmp_path, [0, 1], 2, "timeout.silence=8") as ranks:
        wait_for(tmp_path, "epoch_stop")
        real_process(ranks[victim]).send_signal(number)
        _, message = ranks[1 - victim].communicate(timeout=60)
    assert ranks[1 - victim].returncode == 3
    assert f"rank {victim} (on " in message and said in message and "Traceback" not in message
    if victim:
        assert result_of(tmp_path)["status"] == "failed" and said in result_of(tmp_path)["reason"]


@pytest.mark.parametrize(("present", "said"), [(0, "rank 1 of 2 did not arrive"), (1, "rank 0 did not arrive")])
def test_a_rank_that_never_arrives_is_named(present, said, tmp_path):
    with bare_ranks(tmp_path, [present], 2, "timeout.start=2") as (rank,):
        _, message = rank.communicate(timeout=60)
    assert rank.returncode == 3 and f"{said} within 2 s" in message


def test_a_loss_that_is_not_finite_stops_every_rank(tmp_path):
    with bare_ranks(tmp_path, [0, 1], 2, "hparams.lr_schedule.base_lr=1e30", "hparams.l2=1") as ranks:
        messages = [rank.communicate(timeout=120)[1] for rank in ranks]
    assert [rank.returncode for rank in ranks] == [3, 3]
    assert all("loss is not finite" in message for message in messages)
    assert result_of(tmp_path)["status"] == "failed"


def test_a_run_that_is_going_cannot_be_resumed_beside_it(tmp_path):
    with started(*forked(), "train", "cosmoflow", f"out={tmp_path}", *ENDLESS) as process:
        wait_for(tmp_path, "epoch_stop")
        assert (
            "still going" in mlhpc("train", "cosmoflow", f"out={tmp_path}", "resume=true", status=2, timeout=120).stderr
        )
        wait_for(tmp_path, "epoch_stop", (tmp_path / "mllog.txt").read_text().count("epoch_stop") + 2)
        assert process.poll() is None


def test_ranks_wait_at_a_closed_start_barrier_beyond_their_deadline_and_stop_without_starting_the_clock(
    tmp_path, monkeypatch
):
    out, pulse = tmp_path / "run", tmp_path / "pulse"
    notes.write(tmp_path / "notice", {"time": 0, "barriers": {barrier.STAGED: 0}})
    ticket = barrier.Ticket(str(tmp_path / "notice"), str(pulse), 0.1, 0.1, untimed_seconds=3600)
    monkeypatch.setenv(barrier.TICKET_VARIABLE, json.dumps(vars(ticket)))
    with bare_ranks(out, [0, 1], 2, "timeout.stall=12") as ranks:
        wait_for(out, "mlhpc_run")
        time.sleep(16)
        assert notes.read(pulse)["phase"] == barrier.READY
        ranks[0].terminate()
        assert [rank.wait(60) for rank in ranks] == [128 + signal.SIGTERM] * 2
    assert result_of(out)["status"] == "aborted" and logged(out, "init_stop") and not logged(out, "run_start")


@pytest.mark.slow
def test_compiling_counts_as_progress_and_sleeping_does_not():
    program = """if True:
        import subprocess, sys, time
        from mlhpc.core.config import settings
        from mlhpc.core.distributed import world
        chosen = settings.Settings(timeout=settings.Timeouts(stall=4))
        with world.join(chosen) as alone, alone.watchdog.computing():
            subprocess.run([sys.executable, "-c", sys.argv[1]])
            print("compiled", flush=True)
            time.sleep(120)
    """
    compiler = """if True:
        import time
        end = time.time() + 9
        while time.time() < end:
            spell = time.process_time() + 0.04
            while time.process_time() < spell:
                pass
            time.sleep(0.06)
    """
    done = mlhpc("-c", program, compiler, launcher=[sys.executable], status=3)
    assert "compiled" in done.stdout and "no progress for 4 s" in done.stderr
