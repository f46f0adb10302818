"""Claiming a run's folder."""

import errno
import fcntl
import os
import socket
import subprocess
import sys

import pytest

import mlhpc
from mlhpc.errors import InputError, RunError
from mlhpc.formats.run_folder import RunFolder
from mlhpc.utils import files
from tests.support.commands import mlhpc as mlhpc_command
from tests.support.launches import here

SMALL = {"data.generate": {"train": 4, "validation": 2, "side": 4}, "hparams": {"n_conv_layers": 1, "conv_size": 2}}
HOLDER = """if True:
    import sys, pathlib
    from mlhpc.formats.run_folder import RunFolder
    folder = RunFolder(pathlib.Path(sys.argv[1]))
    folder.claim(resume=False)
    print(flush=True)
    sys.stdin.read()
"""


def test_a_refused_run_writes_nothing_and_a_killed_one_frees_its_folder(tmp_path):
    out = tmp_path / "run"
    with subprocess.Popen([sys.executable, "-c", HOLDER, out], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        with pytest.raises(InputError, match="still going"):
            mlhpc.train("cosmoflow", SMALL, out=out)
        assert os.listdir(out) == [".claim"]
        holder.kill()
    assert mlhpc.train("cosmoflow", SMALL, out=out, max_epochs=1)["epochs"] == 1
    assert not (out / ".claim").exists()


@pytest.mark.parametrize("has_locks", [True, False])
def test_a_claim_that_no_lock_can_vouch_for_stands_but_for_a_resume(has_locks, tmp_path, monkeypatch):
    def no_locks(*arguments):
        raise OSError(errno.ENOLCK, "no locks")

    if not has_locks:
        monkeypatch.setattr(fcntl, "lockf", no_locks)
    (tmp_path / ".claim").write_text("another-node" if has_locks else socket.gethostname())
    folder = RunFolder(tmp_path)
    with pytest.raises(InputError, match=r"if it was killed.*delete .*\.claim"):
        folder.claim(resume=False)
    folder.claim(resume=True)
    folder.release()
    assert not os.listdir(tmp_path)


def test_a_run_that_fails_before_its_clock_starts_leaves_out_usable(tmp_path, monkeypatch):
    def fail(*arguments):
        raise MemoryError

    out = tmp_path / "run"
    with monkeypatch.context() as patch, pytest.raises(RunError, match="out of memory"):
        patch.setattr(mlhpc.find("cosmoflow").benchmark(), "optimizer", fail)
        mlhpc.train("cosmoflow", SMALL, out=out)
    assert RunFolder(out).read_result().status == "failed"
    assert mlhpc.train("cosmoflow", SMALL, out=out, max_epochs=1)["status"] == "aborted"
    assert (out / "mllog.txt").read_text().count("init_start") == 1
    with pytest.raises(InputError, match="already holds a run"):
        mlhpc.train("cosmoflow", SMALL, out=out)


@pytest.mark.parametrize("name", ["mllog.txt", "config.yaml", "checkpoint.pt"])
def test_a_users_own_file_is_never_overwritten(name, tmp_path):
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match="already holds a run"):
        mlhpc.train("cosmoflow", SMALL, out=tmp_path)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, "mine")]


@pytest.mark.parametrize("name", ["launch.json", "sweep.json"])
def test_a_run_keeps_out_of_a_launchs_folder(name, tmp_path):
    (tmp_path / name).write_text("{}")
    with pytest.raises(InputError, match="holds a launch"):
        mlhpc.train("cosmoflow", SMALL, out=tmp_path)
    assert os.listdir(tmp_path) == [name]


def test_a_launch_keeps_out_of_a_folder_that_a_run_has_claimed(tmp_path):
    (tmp_path / ".claim").write_text("another-node")
    assert "has claimed" in here("launch", "tts", "cosmoflow", f"out={tmp_path}", status=2).stderr
    assert os.listdir(tmp_path) == [".claim"]


@pytest.mark.parametrize("command", [["launch", "run"], ["assess"], ["feed"], ["bench"]], ids=" ".join)
def test_a_second_command_does_not_run_beside_the_first_in_one_out(command, tmp_path):
    with files.working_in(tmp_path, ""):
        before = os.listdir(tmp_path)
        assert "choose another out" in mlhpc_command(*command, "cosmoflow", f"out={tmp_path}", status=2).stderr
        assert os.listdir(tmp_path) == before


def test_a_folder_without_weights_is_refused_alike_by_evaluate_and_load(tmp_path):
    (tmp_path / "point-0").mkdir()
    calls = (lambda: mlhpc.evaluate("cosmoflow", SMALL, weights=tmp_path), lambda: mlhpc.load(tmp_path))
    for call in calls:
        with pytest.raises(InputError, match=r"holds no checkpoint; .*checkpoint\.best"):
            call()
    (tmp_path / "point-0" / "checkpoint.pt").touch()
    for call in calls:
        with pytest.raises(InputError, match=r"name one run, such as .*point-0"):
            call()
