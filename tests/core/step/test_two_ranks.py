"""Plug-ins train on two ranks as on one. A single pair of ranks makes all the runs, as this file's `main`."""

import math
from pathlib import Path

import pytest
import torch
from torch import nn

import mlhpc
from tests.support import commands
from tests.support.steps import SMALL, Net, described, with_optimizer
from tests.support.training import final_weights, launcher, metrics


class Branching(with_optimizer(torch.optim.AdamW, weight_decay=10.0)):
    """One parameter is never used, and one only by a few samples."""

    def model(self):
        model = super().model()
        model.never, model.seldom = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(1))
        return model

    def loss(self, model, batch):
        total, count, _ = super().loss(model, batch)
        rare = batch["y"][batch["y"] > 1.5]
        return mlhpc.Loss(total + (model.seldom * rare).sum() if len(rare) else total, count)


class Statistics(Net):
    def model(self):
        model = nn.Sequential(nn.BatchNorm1d(3), super().model())
        model.register_buffer("own_mean", torch.zeros(()))
        return model

    def loss(self, model, batch):
        model.own_mean.fill_(self.group.rank)
        return super().loss(model, batch)

    def score(self, model, batch):
        Path(f"buffers-{self.group.rank}").write_text(repr([model.own_mean.item(), model[0].running_mean.tolist()]))
        return super().score(model, batch)


class Overflowing(Net):
    """The last rank's gradients overflow in the second update."""

    update = None

    def learning_rate(self, update, epoch):
        self.update = update
        return 0.01

    def loss(self, model, batch):
        total, count, _ = super().loss(model, batch)
        if self.update == 0 and self.group.rank == self.group.size - 1:
            total.register_hook(lambda gradient: gradient * math.inf)
        return mlhpc.Loss(total, count)

    def score(self, model, batch):
        torch.save(model.state_dict(), f"weights-{self.group.rank}.pt")
        return super().score(model, batch)


def main(folder=Path()):
    settings = {**SMALL, "data.generate": {"train": 17, "validation": 4}, "batch_size": None, "global_batch_size": 4}
    for kind, precision in ((Branching, "fp32"), (Overflowing, "fp16")):
        mlhpc.train(described(kind), settings, out=folder / kind.__name__, max_epochs=2, precision=precision)
    mlhpc.train(described(Statistics), SMALL, out=folder / "Statistics", max_epochs=1)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    one, two = tmp_path_factory.mktemp("one"), tmp_path_factory.mktemp("two")
    program = f"""if True:
        import runpy, sys
        sys.path.append({str(commands.REPOSITORY)!r})
        runpy.run_path({__file__!r})["main"]()
    """
    (two / "script.py").write_text(program)
    commands.mlhpc(launcher=[*launcher("mpiexec", 2)[:-1], "script"], cwd=two)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(one)
        main()
    return one, two


def test_a_parameter_is_updated_exactly_when_some_rank_has_used_it(runs):
    one, two = (final_weights(folder / "Branching") for folder in runs)
    torch.testing.assert_close(two, one)
    steps = torch.load(runs[1] / "Branching/checkpoint.pt", weights_only=True)["optimizer"]["state"]
    assert two["never"] == 1 and 0 < steps[1]["step"] < steps[2]["step"]


def test_an_overflow_on_one_rank_skips_the_update_on_all(runs):
    assert [line["skipped_updates"] for line in metrics(runs[1] / "Overflowing")] == [1, 0]
    first, second = (torch.load(runs[1] / f"weights-{rank}.pt", weights_only=True) for rank in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first, final_weights(runs[0] / "Overflowing"), rtol=0, atol=1e-3)


def test_only_the_statistics_of_normalisation_layers_are_averaged(runs):
    first, second = ((runs[1] / f"buffers-{rank}").read_text().split(",", 1) for rank in range(2))
    assert (first[0], second[0], first[1]) == ("[0.0", "[1.0", second[1])
