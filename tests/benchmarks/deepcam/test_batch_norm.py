"""Batch norm over two ranks equals batch norm over both their batches, by each of its three routes."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from mlhpc.benchmarks.deepcam import batch_norm
from mlhpc.core.distributed.collectives import Group


class Pair(Group):
    """One of two threads."""

    def __init__(self, rank, table, barrier):
        super().__init__()
        self.rank, self.size, self._table, self._barrier = rank, 2, table, barrier

    def all_gather(self, tensor):
        assert tensor.is_contiguous()
        self._table[self.rank] = tensor
        self._barrier.wait()
        gathered = torch.stack(self._table)
        self._barrier.wait()
        return gathered

    def all_reduce(self, tensor, op="sum"):
        return tensor.copy_(self.all_gather(tensor).sum(0))


def per_channel(values):
    return values.view(-1, 1, 1)


def gather_stats(x, means, inverses, running_mean, running_var, momentum, eps, counts):
    assert (counts.dtype, counts.shape) == (running_mean.dtype, means.shape[:1])
    shares = (counts / counts.sum())[:, None]
    mean = (shares * means).sum(0)
    variance = (shares * (inverses**-2 - eps + (means - mean) ** 2)).sum(0)
    running_mean.lerp_(mean, momentum)
    running_var.lerp_(variance * counts.sum() / (counts.sum() - 1), momentum)
    return mean, (variance + eps).rsqrt()


def backward_reduce(gradient, x, mean, inverse, weight, *wanted):
    total, moment = gradient.sum((0, 2, 3)), (gradient * (x - per_channel(mean))).sum((0, 2, 3))
    return total, moment, moment * inverse, total.clone()


def backward_elemt(gradient, x, mean, inverse, weight, total, moment, counts):
    assert counts.dtype == torch.int32
    slope, shift = per_channel(moment * inverse**2 / counts.sum()), per_channel(total / counts.sum())
    return (gradient - shift - (x - per_channel(mean)) * slope) * per_channel(inverse * weight)


# What ATen's Normalization.cuh computes. They are registered under torch's own schemas, which check every call.
KERNELS = {
    "batch_norm_stats": lambda x, eps: (x.mean((0, 2, 3)), (x.var((0, 2, 3), correction=0) + eps).rsqrt()),
    "batch_norm_gather_stats_with_counts": gather_stats,
    "batch_norm_elemt": lambda x, weight, bias, mean, inverse, eps: (
        (x - per_channel(mean)) * per_channel(inverse * weight) + per_channel(bias)
    ),
    "batch_norm_backward_reduce": backward_reduce,
    "batch_norm_backward_elemt": backward_elemt,
}


@pytest.fixture
def gpu_kernels():
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name, kernel in KERNELS.items():
            library.impl(name, kernel, "CPU")
        yield


def outcome(forward, layer, x, gradient):
    x = x.clone().requires_grad_()
    y = forward(x)
    y.backward(gradient)
    return y.detach(), x.grad, layer.weight.grad, layer.bias.grad, layer.running_mean, layer.running_var


@pytest.mark.parametrize("route", ["portable", "fused"])
def test_two_ranks_equal_one_with_both_batches(route, gpu_kernels):
    torch.manual_seed(0)
    whole = nn.BatchNorm2d(3)
    nn.init.normal_(whole.weight)
    nn.init.normal_(whole.bias)
    x, gradient = 5 + torch.randn(4, 3, 5, 2).cumsum(0), torch.randn(4, 3, 5, 2)
    table, barrier = [None, None], threading.Barrier(2, timeout=30)

    def on_rank(rank):
        layer, group = batch_norm.BatchNorm(3), Pair(rank, table, barrier)
        layer.bn = bn = copy.deepcopy(whole)
        batch_norm.pool_statistics(layer, group)
        forward = layer if route == "portable" else lambda x: batch_norm._Fused.apply(x, bn.weight, bn.bias, bn, group)
        return outcome(forward, bn, x.chunk(2)[rank], gradient.chunk(2)[rank])

    with ThreadPoolExecutor(2) as pool:
        y, for_x, for_weight, for_bias, means, variances = zip(*pool.map(on_rank, range(2)), strict=True)
    found = torch.cat(y), torch.cat(for_x), sum(for_weight), sum(for_bias), means[1], variances[1]
    torch.testing.assert_close(found, outcome(whole, whole, x, gradient))


class Twin(Group):
    """The other rank has the same batch, plus one."""

    def __init__(self):
        super().__init__()
        self.size, self.calls = 2, []

    def all_gather(self, tensor):
        self.calls.append("all_gather")
        return torch.stack([tensor, tensor + torch.tensor([[0], [1]])])

    def all_reduce(self, tensor, op="sum"):
        self.calls.append("all_reduce")
        return tensor.mul_(2)


def test_compiled_layers_make_one_graph_with_the_same_numbers_and_collectives():
    def run(compiled):
        torch.manual_seed(0)
        model, group = nn.Sequential(batch_norm.BatchNorm(3), nn.ReLU(inplace=True), batch_norm.BatchNorm(3)), Twin()
        batch_norm.pool_statistics(model, group)
        if compiled:
            model.compile(fullgraph=True, backend="aot_eager")
        return outcome(model, model[0].bn, *torch.randn(2, 2, 3, 4, 4)), group.calls

    (found, calls), (wanted, wanted_calls) = run(True), run(False)
    torch.testing.assert_close(found, wanted)
    assert calls == wanted_calls == ["all_gather"] * 2 + ["all_reduce"] * 2
