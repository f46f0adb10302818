"""What tests of launching need: the stand-in for training, real training that is quick, and readers of a launch."""

import contextlib
import io
import json
import os
import shlex
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import psutil

from mlhpc.cli.main import main
from mlhpc.core.config import registry
from mlhpc.launch.config import request
from tests.support import forking
from tests.support.commands import MLHPC, REPOSITORY

SAMPLES = Path(__file__).parents[1] / "launch" / "samples"
STAND_IN = [f"site.wrapper={shlex.join([sys.executable, str(REPOSITORY / 'perf/scale/launch_stand_in.py')])}"]
# A small network on small cubes, which meets the official target in about four epochs, and levels off near 0.085.
CONVERGING = [
    *("data.generate.side=16", "hparams.n_conv_layers=3", "hparams.conv_size=8", "precision=fp32", "seed=1"),
    *("global_batch_size=4", "batch_size=auto"),
    "hparams.lr_schedule={base_lr:0.01,scaling:none,n_warmup_epochs:0,decay_schedule:{3:0.3}}",
]
# The body of a stand-in for Apptainer, which notes its arguments and runs the command that follows the word "image".
APPTAINER = 'printf "%s\\n" "$@" >> "$0.txt"; while [ "$1" != image ]; do shift; done; shift; exec "$@"'


def stand_in(path, body):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/bash\n{body}\n")
    path.chmod(0o755)
    return path


def forked_ranks():
    """Real training on this machine, without the wait for torch's import."""
    return [f"site.wrapper={json.dumps(forking.python()[:-1])}"]


def asked(*words, metric="throughput", file=None, benchmark="cosmoflow"):
    return request.load(registry.find(benchmark), metric, file, list(map(str, words)))


def here(*words, status=0, env=()):
    """A command in this process, which has its imports already."""
    with (
        mock.patch.dict(os.environ, env),
        contextlib.redirect_stdout(io.StringIO()) as stdout,
        contextlib.redirect_stderr(io.StringIO()) as stderr,
    ):
        done = subprocess.CompletedProcess(words, main(list(map(str, words))), stdout.getvalue(), stderr.getvalue())
    assert status in (None, done.returncode), f"exit status {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done


def launch(metric, out, *words, **options):
    return json.loads(here("launch", metric, "cosmoflow", f"out={out}", *words, "--json", **options).stdout)


def state(out):
    return json.loads(here("status", out, "--json", status=None).stdout)


def faults(**by_name):
    return [f"site.env.STAND_IN_{index}={name.replace('_', '-')}" for name, index in by_name.items()]


def ledger(out):
    return json.loads((out / "launch.json").read_text())


def outcomes(out):
    return [entry["status"] for entry in ledger(out)["instances"]]


def reason(out, index):
    return ledger(out)["instances"][index]["reason"]


def logs(folder):
    return sorted(int(path.stem.removeprefix("result_")) for path in folder.glob("result_*.txt"))


def seen(out, index, rank=0):
    return json.loads((out / f"runs/{index}/rank-{rank}.json").read_text())


def clock(log):
    """A whole log's run_start and run_stop."""
    records = [json.loads(line.removeprefix(":::MLLOG ")) for line in log.read_text().splitlines()]
    start, stop = (record["time_ms"] for record in records if record["key"] in ("run_start", "run_stop"))
    return start, stop


def overlap(out, indices):
    starts, stops = zip(*(clock(out / f"result_{index}.txt") for index in indices), strict=True)
    return max(starts) < min(stops)


def eventually(condition, seconds=180, pause=0.1):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it did not come about in time"
        time.sleep(pause)
    return value


def training(out, indices):
    eventually(lambda: all((out / f"runs/{index}/training").exists() for index in indices))


def processes_of(out):
    """All that have the launch's folder in their command line."""
    return [p for p in psutil.process_iter(["cmdline"]) if any(str(out) in word for word in p.info["cmdline"] or ())]


def leaves_no_process(out):
    return eventually(lambda: not processes_of(out), 90)


@contextlib.contextmanager
def launched(metric, out, *words, start=MLHPC):
    """A supervisor in the background, with its output in `out`.txt."""
    command = [*start, "launch", metric, "cosmoflow", f"out={out}", *map(str, words)]
    with open(f"{out}.txt", "w") as output:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=os.environ)
    try:
        yield process
    finally:
        process.kill()
        process.wait()
