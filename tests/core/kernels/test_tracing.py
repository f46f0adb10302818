import pytest
import torch

from mlhpc.core.kernels.tracing import Compiled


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
