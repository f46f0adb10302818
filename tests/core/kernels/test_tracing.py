from unittest import mock

import pytest
import torch

from mlhpc import InputError, train
from mlhpc.core.kernels.tracing import Compiled
from tests.support.commands import MLHPC, mlhpc
from tests.support.steps import SMALL, Net, described
from tests.support.training import TINY


@pytest.mark.slow
def test_inductor_compiles_a_double_backward_pass_once_for_any_size():
    model, eager_calls = torch.nn.Linear(2, 3), []

    def gradients(inputs):
        eager_calls.append(1)
        x = inputs["x"].detach().requires_grad_()
        (forces,) = torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)
        total = forces.square().sum()
        return [total.detach(), *torch.autograd.grad(total, list(model.parameters()))]

    compiled, batches = Compiled(gradients, model, {"x": 1}), [{"x": torch.randn(size, 2)} for size in (9, 2, 5000, 1)]
    found = [list(compiled(batch)) for batch in batches]
    assert len(eager_calls) == 2  # for the trace, and for the size of 1
    torch.testing.assert_close(found, list(map(gradients, batches)), rtol=1e-4, atol=1e-4)


def test_a_trace_that_serves_only_one_size_is_refused():
    model = torch.nn.Linear(2, 3)
    compiled = Compiled(lambda inputs: [model(inputs["x"]).detach() / len(inputs["x"])], model, {"x": 1})
    with pytest.raises(InputError, match="has fixed their sizes"):
        compiled({"x": torch.ones(9, 2)})


def test_a_failed_trial_of_the_compiler_is_refused_before_the_clock(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "compile", mock.Mock(side_effect=RuntimeError("it raised:\nNo working compiler\nHint")))
    with pytest.raises(InputError, match=r"a trial failed here \(No working compiler\).*set compile=false"):
        train(described(Net), SMALL, out=tmp_path, compile=True)
    assert not (tmp_path / "result.json").exists()


@pytest.mark.exhaustive
def test_a_node_without_a_compiler_is_told_what_to_install(tmp_path):
    absent = {"CXX": str(tmp_path / "absent"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    words = ["train", "oc20", *TINY["oc20"], "compile=true", "device=cpu", f"out={tmp_path / 'run'}"]
    done = mlhpc(*words, env=absent, launcher=MLHPC, status=2)
    assert "needs a C++ compiler" in done.stderr and "set compile=false" in done.stderr
    assert "Traceback" not in done.stderr and not (tmp_path / "run/result.json").exists()
