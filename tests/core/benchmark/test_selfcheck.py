"""A plug-in's usual mistakes are refused before its run, and trying a sound one changes nothing."""

import pytest
import torch

import mlhpc
from mlhpc.core.benchmark import selfcheck
from tests.support.training import final_weights
from tests.test_api import SMALL, Line, line, point


def errors(model, batch):
    return (model(batch["x"])[:, 0] - batch["y"]).square()


def changed(method, answer):
    return type("Mine", (Line,), {method: lambda self, model, batch: answer(errors(model, batch))})


@pytest.mark.parametrize(
    ("benchmark", "said"),
    [
        (changed("loss", torch.sum), "Mine.loss must return mlhpc.Loss"),
        (changed("loss", lambda each: mlhpc.Loss(each.mean(), len(each))), "loss gives a mean as its total"),
        (changed("loss", lambda each: mlhpc.Loss(each, len(each))), r"shape \[2\] as its total"),
        (changed("loss", lambda each: mlhpc.Loss(each.sum().item(), len(each))), "without a gradient"),
        (changed("score", lambda each: mlhpc.Totals(each.sum(), each.mean(), len(each))), "a mean as its metric"),
        (changed("score", lambda each: (each.sum(), len(each))), "must return mlhpc.Totals"),
        (type("Mine", (Line,), {"model": lambda self: None}), "must return a torch.nn.Module"),
    ],
)
def test_a_mistake_is_named_and_leaves_the_folder_free(benchmark, said, tmp_path):
    with pytest.raises(mlhpc.InputError, match=said):
        mlhpc.train(line(benchmark), SMALL, out=tmp_path, max_epochs=1)
    assert not (tmp_path / "mllog.txt").exists()


def test_a_mended_generator_does_not_get_the_data_of_the_refused_start(tmp_path):
    for broken in (lambda random: random.absent, lambda random: {"x": point(random)["x"]}):
        with pytest.raises(mlhpc.RunError):
            mlhpc.train(line(generate=broken), SMALL, out=tmp_path, max_epochs=1)
    assert mlhpc.train(line(), SMALL, out=tmp_path, max_epochs=1)["epochs"] == 1


def test_the_trial_leaves_no_trace_in_the_weights(tmp_path, monkeypatch):
    class Noisy(Line):
        def model(self):
            return torch.nn.Sequential(torch.nn.BatchNorm1d(3), torch.nn.Dropout(), torch.nn.Linear(3, 1))

    mlhpc.train(line(Noisy), SMALL, out=tmp_path / "tried", max_epochs=2, seed=1)
    monkeypatch.setattr(selfcheck, "check", lambda *_: None)
    mlhpc.train(line(Noisy), SMALL, out=tmp_path / "not", max_epochs=2, seed=1)
    torch.testing.assert_close(final_weights(tmp_path / "tried"), final_weights(tmp_path / "not"), rtol=0, atol=0)
