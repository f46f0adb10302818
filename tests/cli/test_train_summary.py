import shlex

from mlhpc.cli import train
from mlhpc.core.loop import Ending


def test_only_a_stopped_run_gives_the_command_that_continues_it():
    result = {"benchmark": "oc20", "status": "aborted", "official": False, "out": "/Zoë's runs/<1>", "ranks": 2}
    result |= {"eval_metric": None, "target": 0.036, "epochs": 0, "seconds": 1.0}
    stopped = train._summary({**result, "reason": Ending.SIGNAL.value}, "error")
    command = shlex.split(stopped.partition("to continue on 2 ranks: ")[2])
    assert command == ["mlhpc", "train", "oc20", "out=/Zoë's runs/<1>", "resume=true"]
    assert "resume" not in train._summary({**result, "reason": Ending.TARGET.value}, "error")
