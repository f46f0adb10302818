import shlex

from mlhpc.cli import train


def test_only_a_stopped_run_gives_the_command_that_continues_it():
    result = {"benchmark": "oc20", "status": "aborted", "official": False, "out": "/Zoë's runs/<1>", "ranks": 2}
    result |= {"eval_metric": None, "target": 0.036, "epochs": 0, "seconds": 1.0}
    stopped = train._summary({**result, "stop_reason": "signal", "reason": "reworded"}, "error")
    command = shlex.split(stopped.partition("to continue on 2 ranks: ")[2])
    assert command == ["mlhpc", "train", "oc20", "out=/Zoë's runs/<1>", "resume=true"]
    assert "resume" not in train._summary({**result, "stop_reason": "target", "reason": "a signal"}, "error")
