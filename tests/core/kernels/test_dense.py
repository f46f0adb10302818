import pytest
import torch

from mlhpc.benchmarks.oc20.layers import dense
from mlhpc.core.kernels import products


@pytest.mark.skipif(not hasattr(torch.ops.mkldnn, "_linear_pointwise"), reason="this torch has no oneDNN")
def test_training_on_forces_gives_the_gradients_of_plain_layers(monkeypatch):
    monkeypatch.setattr(products, "_mkl_is_slow", lambda: True)
    monkeypatch.setattr(products, "_LEAST_MULTIPLICATIONS", 0)

    def gradients(layer):
        torch.manual_seed(0)
        model = torch.nn.Sequential(layer(6, 20), torch.nn.SiLU(), layer(20, 9, bias=False), torch.nn.SiLU())
        rows = torch.randn(50, 6, requires_grad=True)
        (forces,) = torch.autograd.grad(model(rows).sum(), rows, create_graph=True)
        return forces, torch.autograd.grad(forces.square().sum(), list(model.parameters()))

    torch.testing.assert_close(gradients(dense.Dense), gradients(torch.nn.Linear))
