"""The train step on one rank, with plug-ins' optimisers and with float16."""

import copy
import math

import numpy as np
import pytest
import torch
from pytest import approx
from torch import nn, optim

import mlhpc
from mlhpc.benchmarks.cosmoflow.optimizer import KerasSGD
from mlhpc.benchmarks.deepcam.optimizer import Lamb
from mlhpc.core.config.settings import Batching, Settings
from mlhpc.core.distributed.collectives import Group
from mlhpc.core.distributed.device import Hardware
from mlhpc.core.step.optimizer import OptimizerDriver
from mlhpc.core.step.scaler import DynamicLossScaler
from mlhpc.core.step.train_step import TrainStep
from mlhpc.core.step.warmup import warmed_up_step
from tests.support.steps import SMALL, Net, described, with_optimizer
from tests.support.training import logged, metrics

CPU = torch.device("cpu")


def made(kind=Net, precision="fp32", batching=None):
    benchmark = kind(Settings(), {}, batching or Batching(1, 4, 1), Hardware(CPU, precision), Group())
    torch.manual_seed(0)
    return TrainStep(benchmark, benchmark.model()), benchmark


def batch(benchmark, seed):
    random = np.random.RandomState(seed)
    return benchmark.collate([benchmark.made_up(random) for _ in range(4)])


def weights(step):
    return [parameter.detach().clone() for parameter in step.parameters]


class Counting(optim.Optimizer):
    """Keeps state where nobody else can see it."""

    count = 0

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        self.count += 1
        for parameter in self.param_groups[0]["params"]:
            parameter -= self.param_groups[0]["lr"] / self.count * parameter.grad


OPTIMIZERS = {
    "adam": with_optimizer(optim.Adam),
    "adamw": with_optimizer(optim.AdamW, weight_decay=0.1),
    "sgd": with_optimizer(optim.SGD, momentum=0.9, weight_decay=0.1),
    "lamb": with_optimizer(Lamb, betas=(0.9, 0.999), weight_decay=0.1),
    "keras": with_optimizer(lambda parameters: KerasSGD([{"params": parameters, "weight_decay": 0.1}], 0.9)),
    "keras without momentum": with_optimizer(lambda parameters: KerasSGD([{"params": parameters}], 0)),
    "dampened": with_optimizer(optim.SGD, momentum=0.9, dampening=0.5, fused=True),
    "nadam": with_optimizer(optim.NAdam),
    "counting": with_optimizer(Counting),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_float16_follows_float32_and_a_skipped_update_leaves_no_trace(name):
    def trained(precision, overflows):
        step, benchmark = made(OPTIMIZERS[name], precision)
        for number in range(4):
            if number in overflows:
                step.accumulate(batch(benchmark, 9))
                step.gradients.sums[0][0, 0] = math.nan if number else math.inf
                step.update(0.01)
                step.scaler.factor *= 2  # as it was, so that the rounding is too
            step.accumulate(batch(benchmark, number))
            step.update(0.01)
        assert sum(report.skipped for report in step.reports()) == len(overflows)
        return weights(step)

    unbroken = trained("fp16", ())
    torch.testing.assert_close(trained("fp16", (0, 2)), unbroken, rtol=0, atol=0)
    torch.testing.assert_close(unbroken, trained("fp32", ()), rtol=0, atol=2e-4)


def test_the_loss_scale_depends_on_the_local_batch_alone_and_grows_after_clean_updates():
    alone, many = (made(precision="fp16", batching=Batching(ranks, 4, 1))[0].scaler for ranks in (1, 2048))
    assert alone.factor == many.factor == 256 / 4
    many.restore({**many.state(), "_growth_tracker": 1999})
    gradient, overflowed = torch.tensor([64.0 * 8192]), torch.zeros(())
    many.unscale([gradient], torch.tensor(8192.0), overflowed)
    assert (gradient, overflowed, many.factor) == (1, 0, 2 * alone.factor)


def test_a_checkpoint_of_torchs_scaler_resumes_with_its_pending_gradients():
    step, benchmark = made(with_optimizer(optim.SGD), "fp16", Batching(1, 4, 2))
    scaler, model = torch.amp.GradScaler("cpu", init_scale=512.0), copy.deepcopy(step.model)
    optimizer = optim.SGD(model.parameters(), 0.1)
    for number in range(2):
        with benchmark.hardware.autocast():
            scaler.scale(benchmark.loss(model, batch(benchmark, number)).total / 8).backward()
        if number == 0:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "scaler": scaler.state_dict()}
            step.restore({**state, "pending_count": 4, "pending_gradients": [each.grad for each in model.parameters()]})
    scaler.step(optimizer)
    step.accumulate(batch(benchmark, 1))
    step.update(0.1)
    torch.testing.assert_close(step.model.state_dict(), model.state_dict())
    assert step.state()["scaler"] == {"scale": 512, "_growth_tracker": 1}


@pytest.mark.parametrize(
    ("owner", "name", "broken"),
    [
        (OptimizerDriver, "step", lambda self, skip: self.optimizer.step()),
        (DynamicLossScaler, "unscale", lambda *_: None),
    ],
)
def test_the_warm_up_stops_a_run_whose_scaler_does_not_skip(owner, name, broken, monkeypatch):
    step, benchmark = made(precision="fp16")
    assert warmed_up_step(benchmark, step.model, [4], []).scaler.state() == step.scaler.state()
    monkeypatch.setattr(owner, name, broken)
    with pytest.raises(mlhpc.RunError, match=r"did not skip a planted overflow.*precision=bf16"):
        warmed_up_step(benchmark, step.model, [4], [])


def test_a_run_outlives_one_loss_that_overflows_but_not_gradients_that_always_do(tmp_path):
    class Once(Net):
        updates = None

        def learning_rate(self, update, epoch):
            self.updates = update
            return 0.001

        def loss(self, model, batch):
            total, count, _ = super().loss(model, batch)
            return mlhpc.Loss(total * (math.inf if self.updates == 0 else 1), count)

    class Always(Net):
        def loss(self, model, batch):
            total, count, _ = super().loss(model, batch)
            return mlhpc.Loss(total + (0 * total).sqrt(), count)

    mlhpc.train(described(Once), SMALL, out=tmp_path / "once", precision="fp16", max_epochs=2)
    assert [line["skipped_updates"] for line in metrics(tmp_path / "once")] == [1, 0]
    with pytest.raises(mlhpc.RunError, match="gradient, at every loss scale, is not finite"):
        mlhpc.train(described(Always), SMALL, out=tmp_path / "always", precision="fp16", max_epochs=30)


@pytest.mark.parametrize(
    ("rates", "default", "wanted"),
    [
        ([0.0, None], 0.1, [0, 0.5]),
        ([None, 1.0], 0.1, [0.5, 5]),
        ([0.002, 0.02], 0.001, [0.05, 0.5]),
        ([0.0, 0.3], 0.0, [0, 0.5]),
        ([None, None], 0.0, [0.5, 0.5]),
    ],
)
def test_parameter_groups_keep_the_ratios_of_their_rates(rates, default, wanted):
    class Grouped(Net):
        def optimizer(self, parameters, model):
            groups = [{"params": model[0].parameters()}, {"params": model[2].parameters()}]
            for group, rate in zip(groups, rates, strict=True):
                if rate is not None:
                    group["lr"] = rate
            return optim.SGD(groups, default)

    first, benchmark = made(Grouped)
    first.update(0.0)
    step, _ = made(Grouped)
    step.restore(first.state())
    step.accumulate(batch(benchmark, 0))
    before, gradients = weights(step), [gradient.clone() for gradient in step.gradients.sums]
    step.update(0.5)
    for index, rate in zip((0, 2), wanted, strict=True):
        torch.testing.assert_close(step.parameters[index].detach(), before[index] - rate * gradients[index])


def test_the_group_with_the_settings_rate_follows_the_schedule_even_if_another_is_faster(tmp_path):
    class FastHead(Net):
        def optimizer(self, parameters, model):
            rate = self.settings.hparams.learning_rate
            return optim.SGD([{"params": parameters[:2], "lr": rate}, {"params": parameters[2:], "lr": 10 * rate}])

    mlhpc.train(described(FastHead), SMALL, hparams={"learning_rate": 0.002}, max_epochs=1, out=tmp_path)
    groups = torch.load(tmp_path / "checkpoint.pt", weights_only=True)["optimizer"]["param_groups"]
    assert [group["lr"] for group in groups] == approx([0.002, 0.02])


def test_a_parameter_outside_the_model_is_refused():
    class Stray(Net):
        def optimizer(self, parameters, model):
            return optim.SGD([*parameters, nn.Parameter(torch.ones(1))])

    with pytest.raises(mlhpc.InputError, match="a parameter that is not the model's"):
        made(Stray)


@pytest.mark.parametrize("name", ["adamw", "lamb", "keras"])
def test_an_unused_parameter_does_not_decay(name):
    class Spare(OPTIMIZERS[name]):
        def model(self):
            model = super().model()
            model.spare = nn.Parameter(torch.ones(2))
            return model

    step, benchmark = made(Spare)
    before = weights(step)
    step.accumulate(batch(benchmark, 0))
    step.update(0.1)
    assert list(map(torch.equal, step.parameters, before)) == [True, False, False, False, False]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_sparse_embedding_trains(precision):
    class Table(with_optimizer(optim.SGD)):
        def model(self):
            return nn.Embedding(5, 1, sparse=True)

        def loss(self, model, batch):
            return mlhpc.Loss(model(batch["rows"]).sum(), 2)

    step, _ = made(Table, precision)
    (before,) = weights(step)
    step.accumulate({"rows": torch.tensor([1, 3])})
    step.update(1.0)
    assert (before - step.model.weight)[:, 0].tolist() == approx([0, 0.5, 0, 0.5, 0])


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_copies_of_the_weights_give_autocasts_gradients(precision):
    class Copied(Net):
        def autocast_layers(self, model):
            return [model[0]]

    def trained(kind):
        step, benchmark = made(kind, precision)
        for number in range(6):
            step.accumulate(batch(benchmark, number))
            if number % 2:
                step.update(0.1)
        return step.model.state_dict()

    torch.testing.assert_close(trained(Copied), trained(Net), rtol=0, atol=0)


def test_seeding_gives_the_stream_of_manual_seed():
    torch.manual_seed(4_000_000_000)
    wanted, (step, _) = torch.rand(3), made()
    step.seed(4_000_000_000)
    assert torch.equal(torch.rand(3), wanted)


def test_the_log_names_the_optimiser_that_trains(tmp_path):
    class WithAdam(mlhpc.find("cosmoflow").benchmark()):
        def optimizer(self, parameters, model):
            return optim.Adam(parameters)

    derived = mlhpc.derive("with-adam", "", base="cosmoflow", benchmark=WithAdam)
    mlhpc.train(derived, SMALL, out=tmp_path / "derived", max_steps=1, hparams={"conv_size": 1})
    assert (logged(tmp_path / "derived", "opt_name"), logged(tmp_path / "derived", "sgd_opt_momentum")) == (
        ["Adam"],
        [],
    )
    mlhpc.train(described(OPTIMIZERS["nadam"]), SMALL, out=tmp_path / "new", max_steps=1)
    assert logged(tmp_path / "new", "opt_name") == ["NAdam"]
