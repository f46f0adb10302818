"""What tests of training need: parity files, benchmarks built in this process, launchers, and readers of a run."""

import functools
import json
import shutil
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch

from mlhpc.core.config import loader, registry
from mlhpc.core.config.settings import plan_batches
from mlhpc.core.data.datasets import open_data
from mlhpc.core.distributed.collectives import Group
from mlhpc.core.distributed.device import Hardware
from mlhpc.core.training import checkpoint
from tests.support import forking
from tests.support.commands import MLHPC, forked, mlhpc_json, shared

# The quickest run of each benchmark that still takes several steps an epoch and misses its target.
TINY = {
    "cosmoflow": ["hparams.conv_size=4"],
    "deepcam": ["data.generate.width=32"],
    "oc20": ["hparams.hidden_channels=16"],
}
SMALL = ["data.generate.train=8", "data.generate.validation=5", "precision=fp32", "seed=7", "warmup_batches=0"]
TINY = {name: [*words, *SMALL] for name, words in TINY.items()}

# NCCL refuses two ranks on one GPU, and Gloo knows no Intel GPU.
TWO_RANK_BACKEND = "backend=gloo" if torch.cuda.device_count() == 1 else "backend=auto"
COMPILING_SECONDS = 3600  # DeepCAM takes many minutes on a small machine
# Gives a test `extra`, the settings of each way in which the reference's numbers must come out.
each_way = pytest.mark.parametrize(
    "extra",
    [
        pytest.param([], id="eager"),
        pytest.param(["compile=true", "data.workers=1"], id="compiled", marks=pytest.mark.exhaustive),
    ],
)


def golden(benchmark):
    return json.loads(shared(f"parity/{benchmark}/golden.json").read_text())


def parity_weights(benchmark):
    """The arrays that the reference started from, in its own layout."""
    seed, weights = golden(benchmark)["seed"], {}
    for entry in json.loads(shared(f"parity/{benchmark}/weights.json").read_text()):
        random = np.random.RandomState((zlib.crc32(entry["name"].encode()) + seed) % 2**32)
        values = entry["mean"] + entry["std"] * random.standard_normal(entry["shape"])
        weights[entry["name"]] = np.asarray(values).astype(entry["dtype"])
    return weights


def hparams(values):
    return [
        f"hparams.{name}={value if isinstance(value, str) else json.dumps(value)}" for name, value in values.items()
    ]


def settings_of(benchmark, *pairs):
    return loader.load(registry.find(benchmark), None, list(map(str, pairs)))


class Built:
    """A benchmark with its data and model, as one rank would have them."""

    def __init__(self, name, *pairs, precision="fp32"):
        description, self.settings = registry.find(name), settings_of(name, *pairs)
        self.data = open_data(description, self.settings.data)
        batching = plan_batches(self.settings, 1, description.batch_size)
        self.hardware = Hardware(torch.device("cpu"), precision, threads=1000)  # so that a batch is one piece
        self.benchmark = description.benchmark()(self.settings, self.data.facts, batching, self.hardware, Group())
        self._name = name

    @functools.cached_property
    def model(self):
        torch.manual_seed(0)
        model = self.benchmark.model()
        if self.settings.weights:
            checkpoint.load_weights(self.settings.weights, self._name, self.benchmark, model)
        if self.settings.compile:
            self.benchmark.compile(model)
        return model

    def batch(self, source, indices=None):
        samples = [source.read(index) for index in indices or range(source.count)]
        (whole,) = self.benchmark.pieces(self.benchmark.collate(samples))
        return whole


def norm(values):
    return float(np.linalg.norm(np.asarray(values, np.float64).ravel()))


def evaluate(benchmark, *words):
    return mlhpc_json("evaluate", benchmark, *words, timeout=COMPILING_SECONDS if "compile=true" in words else 600)


def predicted_figures(model, samples):
    """Evaluation's metric and its further ones, worked out from `predict` alone."""
    pairs = [(sample, model.predict(sample)) for sample in samples]
    if "forces" in pairs[0][1]:
        errors = [(found["forces"] - frame.force.numpy())[~frame.fixed.numpy()] for frame, found in pairs]
        return np.abs(np.concatenate(errors)).mean(), [np.mean([abs(found["energy"] - f.y) for f, found in pairs])]
    if "mask" in pairs[0][1]:
        maps = np.array([[sample["labels"].numpy(), found["mask"]] for sample, found in pairs])
        hits = np.stack([maps == kind for kind in range(3)], axis=1)
        union, overlap = hits.any(2).sum((2, 3)), hits.all(2).sum((2, 3))
        each = np.where(union, overlap / union.clip(1), 1).mean(0)
    else:
        each = np.mean([np.abs(found["parameters"] - sample["y"].numpy()) for sample, found in pairs], axis=0)
    return each.mean(), each.tolist()


def train(benchmark, out, *words, **options):
    if "compile=true" in words:
        options["timeout"] = COMPILING_SECONDS
    return mlhpc_json("train", benchmark, f"out={out}", *words, **options)


def metrics(out):
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def records(out):
    lines = (out / "mllog.txt").read_text().splitlines()
    return [json.loads(line.removeprefix(":::MLLOG ")) for line in lines]


def logged(out, key):
    return [record["value"] for record in records(out) if record["key"] == key]


def final_weights(out):
    return torch.load(out / "checkpoint.pt", weights_only=True)["model"]


def official_checker(log, rules="3.0.0"):
    """The official compliance checker's verdict on a log, and its complaints."""
    command = ["-m", "mlperf_logging.compliance_checker", "--usage", "hpc", "--ruleset", rules]
    command += ["--log_output", "/dev/null", str(log)]
    done = subprocess.run([sys.executable, *command], capture_output=True, text=True)
    return done.returncode == 0, done.stdout + done.stderr


def launcher(kind, ranks, fresh=False):
    """The words that start `mlhpc` on so many ranks: forked ones, unless `fresh` or under Open MPI."""
    if kind == "torchrun":
        words = ["-m", "torch.distributed.run", "--standalone", "--local-addr=localhost", f"--nproc-per-node={ranks}"]
        if fresh:
            return [sys.executable, *words, "-m", "mlhpc"]
        return [*forking.python(), *words, "--no-python", *forked()]
    if kind == "openmpi":
        program = shutil.which("mpirun.openmpi") or pytest.skip("needs Open MPI's mpirun.openmpi")
        return [program, "--allow-run-as-root", "--oversubscribe", "-n", ranks, *MLHPC]
    program = Path(sys.executable).with_name("mpiexec")
    if not program.exists():
        pytest.skip("needs the mpiexec of the mpich wheel")
    return [program, "-n", ranks, *(MLHPC if fresh else forked())]
