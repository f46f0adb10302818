"""A rank that sleeps where `mlhpc train cosmoflow` would compute, for launches larger than the machine at hand.

It passes the real start barrier, and writes a log that calls itself unofficial. Give it as `site.wrapper`; of the
command that follows it reads only the run's folder and seed.

STAND_IN_SECONDS is the time to train, and STAND_IN_UNTIL a file to wait for after that. STAND_IN_<index> gives one run
a fault: absent, refuses, stages-for-ever, stages-late, killed, frozen, stalls or misses.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

from mlhpc.core.distributed import barrier
from mlhpc.formats.reasons import StopReason

_HEADER = {
    "submission_benchmark": "cosmoflow",
    "submission_org": "Stand-in",
    "submission_platform": "Stand-in",
    "submission_division": "open",
    "submission_status": "research",
    "cache_clear": False,
    "global_batch_size": 4,
    "train_samples": 0,
    "eval_samples": 0,
    "accelerators_per_node": 0,
    "number_of_nodes": 1,
    "mlhpc_run": {"format": 1, "official": False, "reasons": ["it is a stand-in, and trained nothing"]},
}


class StandIn:
    def __init__(self, out, seed):
        self.out, self.seed, self.fault = out, seed, os.environ.get(f"STAND_IN_{out.name}")
        names = [("MLHPC_RANK", "MLHPC_RANKS"), ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")]
        names += [("PMI_RANK", "PMI_SIZE"), ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")]
        self.rank, self.size = next(map(int, map(os.getenv, pair)) for pair in names if pair[0] in os.environ)
        self.stopped, self.steps = False, 0

    def log(self, key, value=None, **metadata):
        record = {"namespace": "", "time_ms": time.time_ns() // 10**6, "event_type": "POINT_IN_TIME", "key": key}
        record |= {"value": value, "metadata": {"file": "stand-in", "lineno": 1, **metadata}}
        with (self.out / "mllog.txt").open("a") as log:
            log.write(f":::MLLOG {json.dumps(record)}\n")

    def step(self):
        self.steps += 1
        return not self.stopped

    def work(self, seconds, until=None):
        deadline = time.monotonic() + seconds
        while self.step() and (time.monotonic() < deadline or (until and not os.path.exists(until))):
            time.sleep(min(max(deadline - time.monotonic(), 0.1), 1))

    def follow(self):
        while not (self.out / "result.json").exists():
            if self.fault == "killed" and (self.out / "training").exists():
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(0.2)

    def train(self):
        self.log("run_start")
        self.log("epoch_start", epoch_num=1)
        (self.out / "training").touch()
        if self.fault == "frozen" or (self.fault == "killed" and self.size == 1):
            os.kill(os.getpid(), signal.SIGSTOP if self.fault == "frozen" else signal.SIGKILL)
        if self.fault in ("stalls", "killed"):
            time.sleep(3600)
        self.work(float(os.environ.get("STAND_IN_SECONDS", 0.1)), os.environ.get("STAND_IN_UNTIL"))
        met = not self.stopped and self.fault != "misses"
        self.log("eval_start", epoch_num=1)
        self.log("eval_error", 0.1 if met else 0.5, epoch_num=1)
        self.log("eval_stop", epoch_num=1)
        self.log("epoch_stop", epoch_num=1)
        self.log("run_stop", status="success" if met else "aborted")
        return met

    def lead(self):
        supervision = barrier.Supervision(is_root=True)
        supervision.progress = lambda: self.steps
        self.log("init_start")
        for key, value in {**_HEADER, "seed": self.seed, "number_of_ranks": self.size}.items():
            self.log(key, value)
        if self.fault == "refuses":
            print("mlhpc: error: the stand-in refuses", file=sys.stderr)
            sys.exit(2)
        self.log("init_stop")
        supervision.enter(barrier.STAGING)
        if self.fault in ("stages-for-ever", "stages-late"):
            self.work(0, self.out.parent / ("0/training" if self.fault == "stages-late" else "never"))
        for name in (barrier.STAGED, barrier.READY):
            supervision.wait(name, self.step, None)
        supervision.enter(barrier.TRAINING)
        met = not self.stopped and self.train()
        ending = StopReason.SIGNAL if self.stopped else StopReason.TARGET if met else StopReason.MAX_EPOCHS
        result = {"status": ending.status, "stop_reason": ending.value, "reason": ending.text, "target": 0.124}
        (self.out / "result.json").write_text(json.dumps({"format": 2, **result}))

    def run(self):
        cpus = sorted(os.sched_getaffinity(0))
        seen = {"host": os.uname().nodename, "cpus": cpus, "arguments": sys.argv[1:], "pid": os.getpid()}
        shown = ("CUDA_VISIBLE_DEVICES", "MLHPC_CORES", "OMP_NUM_THREADS", "STAND_IN_NOTE", "LOCAL_RANK")
        seen |= {name: os.environ.get(name) for name in shown}
        (self.out / f"rank-{self.rank}.json").write_text(json.dumps(seen))
        if self.fault == "absent":
            time.sleep(3600)
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "stopped", True))
        if self.rank:
            self.follow()
        else:
            self.lead()
        return 128 + signal.SIGTERM if self.stopped else 0


def main(argv):
    given = dict(word.split("=", 1) for word in argv[-2:])
    return StandIn(Path(given["out"]), int(given["seed"])).run()


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
