"""A tiny benchmark for tests of the train step."""

import numpy as np
import torch

import mlhpc

SMALL = {
    "data.generate": {"train": 8, "validation": 4},
    "batch_size": 4,
    "precision": "fp32",
    "device": "cpu",
    "seed": 1,
}


def point(random):
    x = random.normal(size=3).astype(np.float32)
    return {"x": x, "y": np.array(x.sum())}


class Net(mlhpc.Benchmark):
    def initial_loss_scale(self):
        return 256.0

    def model(self):
        return torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1))

    def made_up(self, random):
        return point(random)

    def loss(self, model, batch):
        return mlhpc.Loss((model(batch["x"])[:, 0] - batch["y"]).square().sum(), len(batch["y"]))

    def score(self, model, batch):
        total, count, _ = Net.loss(self, model, batch)
        return mlhpc.Totals(total, total, count)


def with_optimizer(kind, **options):
    class Own(Net):
        def optimizer(self, parameters, model):
            return kind(parameters, **options)

    return Own


def described(benchmark):
    return mlhpc.define("net", "a sum of three", benchmark=benchmark, generate=point, metric="error", target=0)
