"""The CPU time that the training loop spends on a step, with the passes, the optimiser and the loading stubbed.

What remains is seeding, the step's scalars, the reports and the progress display. The target is 0.2 ms.
"""

import contextlib
import io
import itertools
import time
from collections.abc import Sequence
from typing import Any
from unittest import mock

import torch

import mlhpc
from mlhpc.core.data.loading.pipeline import Pipeline
from mlhpc.core.training.loop import Loop
from perf import harness

_STEPS, _EPOCHS = 2000, 5


class _Idle(torch.optim.Optimizer):
    def __init__(self, parameters: list[torch.nn.Parameter]) -> None:
        super().__init__(parameters, {"lr": 0.0})
        self.step = lambda: None  # on the instance, as torch wraps the class's in its profiler's hooks


class _Stub(mlhpc.Benchmark):
    def model(self) -> torch.nn.Module:
        self._outputs = mlhpc.Loss(torch.ones(()), 1), [torch.zeros(1, 1)]
        return torch.nn.Linear(1, 1, bias=False)

    def optimizer(self, parameters: list[torch.nn.Parameter], model: torch.nn.Module) -> torch.optim.Optimizer:
        return _Idle(parameters)

    def loss(self, model: torch.nn.Module, batch: Any) -> mlhpc.Loss:
        return mlhpc.Loss(model(batch["x"]).sum(), len(batch["x"]))

    def loss_and_gradients(self, *_: Any) -> Any:
        return self._outputs

    def score(self, model: torch.nn.Module, batch: Any) -> mlhpc.Totals:
        return mlhpc.Totals(torch.ones(()), torch.ones(()), 1)


def main(argv: Sequence[str]) -> None:
    args = harness.parser(__doc__, benchmarks=False).parse_args(argv)
    times, train_epoch = [], Loop.train_epoch

    def timed(loop: Loop) -> bool:
        began = time.thread_time()
        finished = train_epoch(loop)
        times.append(1000 * (time.thread_time() - began) / _STEPS)
        return finished

    def batches(*_: Any) -> Any:
        return itertools.repeat({"x": torch.zeros(1, 1)}, _STEPS), _STEPS

    stub = mlhpc.define("stub", "", benchmark=_Stub, generate=lambda _: {"x": [0.0]}, metric="error", target=0)
    settings = {"data.generate.train": _STEPS, "batch_size": 1, "max_epochs": _EPOCHS, "checkpoint.every": "never"}
    with (
        harness.scratch() as folder,
        mock.patch.object(Loop, "train_epoch", timed),
        mock.patch.object(Pipeline, "training", batches),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        mlhpc.train(stub, settings, out=folder, device="cpu", precision="fp32", threads=1)
    harness.report({"cpu_ms_per_step": harness.spread(times)}, args.json)
