"""Nothing is compiled, and no convolution meets a new shape, once the clock runs."""

import pytest
import torch
from pytest import approx

import mlhpc
from mlhpc.benchmarks.oc20.benchmark import OpenCatalyst
from tests.support.steps import SMALL, Net, described
from tests.support.training import metrics

# Batches of 4, 4 and 2 in training, and of 3, 3 and 1 in validation.
UNEVEN = {**SMALL, "data.generate": {"train": 10, "validation": 7}, "eval_batch_size": 3, "max_epochs": 2}


def on_the_clock(out):
    return '"run_start"' in (out / "mllog.txt").read_text()


class Wrapped(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.slow
def test_every_shape_is_met_and_compiled_before_the_clock(workers, tmp_path):
    shapes, compilations = {False: set(), True: set()}, []

    def backend(graph, inputs):
        compilations.append(on_the_clock(tmp_path))
        return graph

    class Watched(Net):
        def pieces(self, batch):
            if (tmp_path / "mllog.txt").exists():
                shapes[on_the_clock(tmp_path)].add((torch.is_grad_enabled(), len(batch["x"])))
            return [batch]

        def model(self):
            return Wrapped(super().model())

        def compile(self, model):
            model.compile(dynamic=False, backend=backend)

    torch.compiler.reset()
    mlhpc.train(described(Watched), UNEVEN, out=tmp_path, compile=True, warmup_batches=0, data={"workers": workers})
    assert shapes[True] == {(True, 4), (True, 2), (False, 3), (False, 1)} <= shapes[False]
    assert compilations == [False] * 4


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.5", reason="this torch fixes the sizes in a trace")
def test_one_trace_of_each_kind_serves_all_of_opencatalysts_batches(tmp_path, monkeypatch):
    """The traces are interpreted here. The parity tests give them to Inductor, which takes minutes."""
    narrow = {"hidden_channels": 4, "out_emb_channels": 4, "num_blocks": 1, "num_spherical": 2, "num_after_skip": 0}
    narrow |= {"num_before_skip": 0, "num_output_layers": 1, "lr_initial": 0.05}
    mlhpc.train("oc20", UNEVEN, out=tmp_path / "eager", hparams=narrow)

    out, compilations, calls, loss = tmp_path / "traced", [], [], OpenCatalyst._errors
    monkeypatch.setattr("torch._inductor.compile", lambda graph, _: compilations.append(on_the_clock(out)) or graph)
    monkeypatch.setattr(OpenCatalyst, "_errors", lambda *arguments: calls.append(1) or loss(*arguments))
    mlhpc.train("oc20", UNEVEN, out=out, hparams=narrow, compile=True, data={"workers": 1})
    assert (compilations, len(calls)) == ([False, False], 2)
    for ours, wanted in zip(metrics(out), metrics(tmp_path / "eager"), strict=True):
        assert [ours["train_loss"], ours["eval_metric"]] == approx(
            [wanted["train_loss"], wanted["eval_metric"]], rel=1e-5
        )
