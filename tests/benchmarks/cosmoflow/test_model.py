import math

import pytest
import torch
from pytest import approx
from torch.nn import functional

from mlhpc.benchmarks.cosmoflow.model import CosmoFlowNet
from mlhpc.benchmarks.cosmoflow.settings import CosmoFlowHparams


def test_fresh_weights_are_glorot_uniform_with_zero_biases():
    torch.manual_seed(0)
    model = CosmoFlowNet((128, 128, 128, 4), CosmoFlowHparams())
    assert sum(parameter.numel() for parameter in model.parameters()) == 8_907_556
    for name, value in model.state_dict().items():
        if name.endswith("bias"):
            assert not value.any()
        else:
            bound = math.sqrt(6 / (sum(value.shape[:2]) * value[0, 0].numel()))
            assert 0.95 * bound < value.abs().max() <= bound
            assert value.std().item() == approx(bound / math.sqrt(3), rel=2 / math.sqrt(value.numel()))


def test_dropout_scales_its_survivors_and_only_in_training():
    torch.manual_seed(0)
    model = CosmoFlowNet((32, 32, 32, 4), CosmoFlowHparams(conv_size=1, dropout=0.25, fc1_size=4000, fc2_size=4000))
    seen = []
    model.dropout.register_forward_hook(lambda _, inputs, output: seen.append(output / inputs[0]))
    model(torch.rand(1, 32, 32, 32, 4))
    model.eval()(torch.rand(1, 32, 32, 32, 4))
    assert len(seen) == 4
    for ratios in seen[:2]:
        assert (ratios == 0).float().mean().item() == approx(0.25, abs=0.03)
        assert ratios[ratios != 0].tolist() == approx([4 / 3] * int((ratios != 0).sum()))
    assert all((ratios == 1).all() for ratios in seen[2:])


@pytest.mark.parametrize("shape", [(32, 32, 32, 4), (35, 64, 33, 2)])
def test_pooling_first_equals_the_literal_order_even_where_windows_tie(shape):
    torch.manual_seed(0)
    model = CosmoFlowNet(shape, CosmoFlowHparams(conv_size=8, dropout=0))
    for layer in model.convolutions:
        torch.nn.init.normal_(layer.bias, std=0.1)
    x = torch.rand(2, *shape)
    x[:, :16] = 0
    literal = x.permute(0, 4, 1, 2, 3)
    for layer in model.convolutions:
        literal = functional.max_pool3d(
            functional.leaky_relu(functional.conv3d(literal, layer.weight, layer.bias, padding=1), 0.3), 2
        )
    literal = literal.permute(0, 2, 3, 4, 1).flatten(1)
    for layer in model.hidden:
        literal = functional.leaky_relu(layer(literal), 0.3)
    outputs = model(x), 1.2 * model.head(literal).tanh()
    torch.testing.assert_close(*outputs)
    for ours, wanted in zip(
        *(torch.autograd.grad(output.square().sum(), model.parameters()) for output in outputs), strict=True
    ):
        assert (ours - wanted).norm() < 3e-3 * wanted.norm()
