import shlex

from mlhpc.cli import train
from mlhpc.formats.reasons import StopReason
from mlhpc.formats.run_result import RunResult


def test_only_a_stopped_run_gives_the_command_that_continues_it():
    run = {"benchmark": "oc20", "out": "/Zoë's runs/<1>", "ranks": 2, "target": 0.036}
    stopped = train.summary(RunResult(StopReason.SIGNAL, "reworded", **run), "error")
    command = shlex.split(stopped.partition("to continue on 2 ranks: ")[2])
    assert command == ["mlhpc", "train", "oc20", "out=/Zoë's runs/<1>", "resume=true"]
    assert "resume" not in train.summary(RunResult(StopReason.TARGET, "a signal", **run), "error")
