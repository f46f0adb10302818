"""A command's exit status survives signals, launchers and closed pipes."""

import json
import os
import signal
import subprocess
import time

import pytest

from tests.support.commands import MLHPC, REPOSITORY
from tests.support.training import TINY, launcher


@pytest.mark.slow
def test_a_stopped_run_exits_with_128_plus_the_signal_once_it_has_saved(tmp_path):
    start, number = launcher("mpiexec", 2, fresh=True), signal.SIGTERM
    words = ["train", "cosmoflow", f"out={tmp_path}", *TINY["cosmoflow"], "max_epochs=100000", "target=0"]
    with subprocess.Popen([*map(str, start), *words, "checkpoint.every=never"], stdin=subprocess.DEVNULL) as process:
        try:
            deadline, log = time.monotonic() + 180, tmp_path / "mllog.txt"
            while not (log.exists() and "run_start" in log.read_text()):
                assert time.monotonic() < deadline and process.poll() is None
                time.sleep(0.05)
        finally:
            process.send_signal(number)
        assert process.wait(60) == 128 + number
    assert json.loads((tmp_path / "result.json").read_text())["signal"] == number
    assert (tmp_path / "checkpoint.pt").exists()


@pytest.mark.parametrize(
    ("words", "status"),
    [(["score", REPOSITORY / "tests/formats/run-1"], 1), (["list"], 0), (["list", "absent"], 2)],
)
def test_a_closed_pipe_leaves_the_exit_status_as_it_is(words, status):
    reader, writer = os.pipe()
    os.close(reader)
    assert subprocess.run([*MLHPC, *words], stdout=writer, stderr=writer).returncode == status
    os.close(writer)


@pytest.mark.parametrize("closing", [">&-", "<&- >&- 2>&-"])
def test_a_closed_stream_leaves_the_exit_status_as_it_is(closing):
    assert subprocess.run(["sh", "-c", f'"$@" {closing}', "sh", *MLHPC, "list"]).returncode == 0
