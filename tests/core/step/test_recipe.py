"""Clipping, averaged weights, and the optimisers and schedules that any benchmark takes."""

import copy
import math

import numpy as np
import pytest
import torch
from pytest import approx
from torch import nn, optim
from torch.optim import swa_utils

import mlhpc
from mlhpc.core.config.settings import Batching, OptimSettings, Settings
from mlhpc.core.distributed.collectives import Group
from mlhpc.core.distributed.device import Hardware
from mlhpc.core.step.warmup import warmed_up_step
from mlhpc.core.training import eligibility
from tests.support.graphs import GraphHardware
from tests.support.steps import SMALL, Net, described, with_optimizer
from tests.support.training import final_weights, logged, metrics, settings_of

CPU = torch.device("cpu")


class Clipped(with_optimizer(optim.SGD, momentum=0.9)):
    def clip_norm(self):
        return 0.1

    def average_decay(self):
        return 0.9


def batch(benchmark, seed):
    random = np.random.RandomState(seed)
    return benchmark.collate([benchmark.made_up(random) for _ in range(4)])


def made(kind, hardware, **asked):
    benchmark = kind(Settings(optim=OptimSettings(**asked)), {}, Batching(1, 4, 2), hardware, Group())
    torch.manual_seed(0)
    return warmed_up_step(benchmark, benchmark.model(), [4], []), benchmark


@pytest.mark.parametrize("hardware", [Hardware, GraphHardware])  # a graph refuses to read a value back
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-6), ("fp16", 1e-4)])
@pytest.mark.parametrize("norm", [0.1, 1000.0])
def test_clipping_and_averaging_are_torchs_and_survive_overflows_and_a_resume(hardware, precision, tolerance, norm):
    step, benchmark = made(Clipped, hardware(CPU, precision), clip_norm=norm)
    model = copy.deepcopy(step.model)
    optimizer = optim.SGD(model.parameters(), 0.01, momentum=0.9)
    averaged = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.9))
    for update in range(4):
        if precision == "fp16" and update % 2 == 0:
            step.accumulate(batch(benchmark, 9))
            step.gradients.sums[0][0, 0] = math.inf
            step.update(0.01)
        for seed in (2 * update, 2 * update + 1):
            step.accumulate(batch(benchmark, seed))
            (benchmark.loss(model, batch(benchmark, seed)).total / 8).backward()
        step.update(0.01)
        nn.utils.clip_grad_norm_(model.parameters(), norm)
        optimizer.step()
        optimizer.zero_grad()
        averaged.update_parameters(model)
        if update == 1:
            state = copy.deepcopy(step.state())
            step, benchmark = made(Clipped, hardware(CPU, precision), clip_norm=norm)
            step.restore(state)

    with step.validated_weights():
        torch.testing.assert_close(step.model.state_dict(), averaged.module.state_dict(), rtol=0, atol=tolerance)
    torch.testing.assert_close(step.model.state_dict(), model.state_dict(), rtol=0, atol=tolerance)


def test_the_average_with_its_batch_statistics_is_validated_and_kept(tmp_path):
    class Normed(Net):
        def model(self):
            return nn.Sequential(nn.BatchNorm1d(3), super().model())

    net, settings = described(Normed), {**SMALL, "max_epochs": 3, "optim.lr": 0.05}
    plain = mlhpc.train(net, settings, out=tmp_path / "plain")
    mlhpc.train(net, settings, out=tmp_path / "run", max_epochs=1, optim={"average_decay": 0.5})
    run = mlhpc.train(net, out=tmp_path / "run", resume=True, max_epochs=3)
    whole = mlhpc.train(net, settings, out=tmp_path / "whole", optim={"average_decay": 0.5})
    assert run["eval_metric"] == whole["eval_metric"] != plain["eval_metric"]

    saved = torch.load(tmp_path / "run/checkpoint.pt", weights_only=True)
    torch.testing.assert_close(saved["unaveraged_model"], final_weights(tmp_path / "plain"), rtol=0, atol=0)
    assert not torch.equal(saved["model"]["0.running_mean"], saved["unaveraged_model"]["0.running_mean"])
    again = mlhpc.train(net, SMALL, out=tmp_path / "again", weights=tmp_path / "run", max_steps=1, optim={"lr": 0})
    torch.testing.assert_close(final_weights(tmp_path / "again")["1.0.weight"], saved["model"]["1.0.weight"])
    assert logged(tmp_path / "whole", "swa_decay_rate") == [0.5] and again["steps"] == 1


@pytest.mark.parametrize(
    ("asked", "options"),
    [
        ({"name": "SGD"}, {"momentum": 0.9}),
        ({"name": "Adam", "betas": [0.5, 0.9]}, {"betas": (0.5, 0.9)}),
        ({"name": "AdamW", "weight_decay": 0.3}, {"weight_decay": 0.3}),
    ],
)
def test_a_named_optimiser_replaces_the_benchmarks(asked, options):
    kinds = [(Clipped, {**asked, "clip_norm": 0}), (with_optimizer(getattr(optim, asked["name"]), **options), {})]
    steps = [made(kind, Hardware(CPU), **settings) for kind, settings in kinds]
    for step, benchmark in steps:
        for seed in range(3):
            step.accumulate(batch(benchmark, seed))
            step.update(0.1)
    torch.testing.assert_close(*(step.model.state_dict() for step, _ in steps), rtol=0, atol=0)


def test_the_cosine_is_torchs_and_the_log_has_only_what_was_applied(tmp_path):
    asked = {"name": "adamw", "lr": 0.01, "schedule": "cosine", "warmup_updates": 2, "final_lr": 0.001}
    settings = {**SMALL, "hparams": {"conv_size": 1}, "warmup_batches": 0, "target": 0}
    mlhpc.train("cosmoflow", settings, out=tmp_path, max_epochs=3, log_every=1, optim=asked)
    optimizer = optim.SGD([torch.zeros(1)], 0.01)
    schedule, wanted = optim.lr_scheduler.CosineAnnealingLR(optimizer, 4, 0.001), [0.005, 0.01]
    for _ in range(4):
        wanted += schedule.get_last_lr()
        optimizer.step()
        schedule.step()
    assert logged(tmp_path, "learning_rate") == approx(wanted)
    assert [line["lr"] for line in metrics(tmp_path)] == approx(wanted[1::2])
    keys = ["opt_name", "opt_base_learning_rate", "opt_weight_decay", "opt_learning_rate_warmup_epochs"]
    assert [logged(tmp_path, key) for key in keys] == [["AdamW"], [0.01], [0.01], []]


def test_cosmoflows_penalty_acts_under_a_named_optimiser(tmp_path):
    settings = {**SMALL, "hparams": {"conv_size": 1, "l2": 1.0}, "warmup_batches": 0, "max_steps": 1}
    mlhpc.train("cosmoflow", settings, out=tmp_path / "own")
    mlhpc.train("cosmoflow", settings, out=tmp_path / "named", optim={"name": "SGD"})
    torch.testing.assert_close(final_weights(tmp_path / "named"), final_weights(tmp_path / "own"), rtol=0, atol=1e-7)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["optim.schedule=cosine"], "optim.schedule needs optim.lr"),
        (["optim.name=Adam", "optim.momentum=0.5"], "optim.momentum needs optim.name=SGD"),
        (["optim.lr=1", "optim.final_lr=0.1"], "needs optim.schedule=cosine"),
        (["optim.name=Adam", "optim.betas=0.9"], "two numbers"),
        (["optim.average_decay=1"], "below 1"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(words, message):
    with pytest.raises(mlhpc.InputError, match=message):
        settings_of("oc20", *words)


def test_the_closed_division_allows_none_of_them():
    def deviations(division):
        settings = settings_of("oc20", "optim.clip_norm=1", f"submission.division={division}", "preset=reference")
        return [reason.text for reason in eligibility.settings_deviations(mlhpc.find("oc20"), settings)]

    assert (deviations("open"), deviations("closed")) == ([], ["the closed division does not allow optim.clip_norm"])
