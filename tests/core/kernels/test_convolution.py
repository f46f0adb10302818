"""The detours give what PyTorch's own convolutions give in float64."""

import random

import pytest
import torch
from torch.nn import functional

from mlhpc.benchmarks.cosmoflow import pooling
from mlhpc.core.kernels import convolution, geometry, products, winograd


@pytest.fixture(autouse=True)
def detours_for_small_layers(monkeypatch):
    monkeypatch.setattr(convolution, "_LEAST_MULTIPLICATIONS", 0)
    monkeypatch.setattr(products, "_LEAST_MULTIPLICATIONS", 0)
    monkeypatch.setattr(products, "_PATCH_BYTES", 50_000)
    monkeypatch.setattr(geometry, "has_avx512", lambda: False)
    torch.manual_seed(0)


def channel_last(*shape):
    return torch.randn(shape[0], *shape[2:], shape[1]).movedim(-1, 1)


def assert_same_passes(ours, plain, x, weight, tolerance=1e-5, of_x=True):
    results, gradient = [], None
    for function, dtype in ((plain, torch.float64), (ours, torch.float32)):
        inputs = [x.to(dtype).requires_grad_(of_x), weight.to(dtype).requires_grad_()]
        y = function(*inputs)
        gradient = torch.randn(y.shape) if gradient is None else gradient
        results.append([y, *torch.autograd.grad(y, inputs[not of_x :], gradient.to(y.dtype))])
    for expected, found in zip(*results, strict=True):
        assert found.shape == expected.shape and (found - expected).abs().max() <= tolerance * expected.abs().max()


def layer(seed):
    draw = random.Random(seed)
    axes, inputs, outputs = draw.choice([2, 3]), draw.choice([3, 32, 70]), draw.choice([3, 32, 70])
    x = channel_last(draw.randint(1, 2), inputs, draw.randint(1, 17), *(draw.randint(1, 6) for _ in range(axes - 1)))
    plain = functional.conv2d if axes == 2 else functional.conv3d
    return x, channel_last(outputs, inputs, *[3] * axes), draw.choice([1, 1, 2, 5]), plain


@pytest.mark.parametrize("route", [convolution.convolve, winograd.convolve])
def test_any_layer_keeps_its_output_and_gradients(route):
    for x, weight, gap, plain in map(layer, range(25)):
        assert_same_passes(
            lambda x, w, gap=gap: route(x, w, dilation=gap),
            lambda x, w, gap=gap, plain=plain: plain(x, w, padding=gap, dilation=gap),
            x,
            weight,
        )


@pytest.mark.parametrize("width", [1, 3])
def test_a_strided_layer_keeps_them(width):
    assert_same_passes(
        lambda x, w: convolution.convolve(x, w, stride=2),
        lambda x, w: functional.conv2d(x, w, stride=2, padding=width // 2),
        channel_last(2, 64, 13, 8),
        channel_last(5, 64, width, width),
    )


@pytest.mark.parametrize(("bfloat16", "tolerance"), [(False, 1e-5), (True, 2e-2)])
def test_a_transposed_layer_keeps_them(bfloat16, tolerance):
    def ours(x, weight):
        with torch.autocast("cpu", enabled=bfloat16):
            return convolution.convolve(x, weight, stride=2, transposed=True)

    def plain(x, weight):
        return functional.conv_transpose2d(x, weight, stride=2, padding=1, output_padding=1)

    assert_same_passes(ours, plain, channel_last(2, 64, 9, 7), channel_last(64, 48, 3, 3), tolerance)


@pytest.mark.parametrize(("planes", "width"), [(4, 3), (12, 3), (8, 5)])
def test_pooling_in_slabs_keeps_them(planes, width):
    assert_same_passes(
        lambda x, w: pooling.pooled_in_slabs(x, w, planes),
        lambda x, w: functional.max_pool3d(functional.conv3d(x, w, padding="same"), 2),
        channel_last(2, 4, 24, 6, 7),
        channel_last(8, 4, width, width, width),
        of_x=False,
    )
