"""What can be shown of the GPU path without one."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from mlhpc.benchmarks.cosmoflow.optimizer import KerasSGD
from mlhpc.benchmarks.deepcam.optimizer import Lamb
from mlhpc.core.config import registry
from mlhpc.core.config.settings import Batching
from mlhpc.core.distributed.collectives import Group
from mlhpc.core.distributed.device import Hardware
from mlhpc.core.step.cuda_graphs import GraphedUpdate
from mlhpc.core.step.train_step import TrainStep
from tests.support.training import settings_of

FACTS = {
    "cosmoflow": {"shape": [128, 128, 128, 4]},
    "deepcam": {"shape": [768, 1152, 16], "minval": [0.0] * 16, "maxval": [1.0] * 16},
    "oc20": {"atoms": 20},
}


class OnlyOnTheDevice(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        tensors = [leaf for leaf in tree_leaves([args, kwargs]) if isinstance(leaf, torch.Tensor) and leaf.dim()]
        assert all(tensor.is_meta for tensor in tensors), f"{function} got a tensor of the host's"
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("name", "words"), [("cosmoflow", ["hparams.l2=0.01"]), ("deepcam", ["hparams.optimizer=LAMB"]), ("oc20", [])]
)
def test_a_step_stays_on_the_device_and_never_waits_for_it(name, words, monkeypatch):
    """The meta device holds no values, so reading one, or a shape that depends on one, raises."""
    meta = torch.device("meta")
    benchmark = registry.find(name).benchmark()(
        settings_of(name, *words), FACTS[name], Batching(1, 1, 1), Hardware(meta), Group()
    )
    batch = benchmark.collate([benchmark.made_up(np.random.RandomState(0))])
    model = benchmark.model().to(meta)
    monkeypatch.setattr(TrainStep, "_all_reduce", lambda self: None)  # its one copy to the host is not waited for
    # PyTorch's fused kernel has no meta form.
    monkeypatch.setattr(torch.optim, "AdamW", lambda parameters, **_: torch.optim.SGD(parameters, 0.1))
    train_step = TrainStep(benchmark, model)
    batches = [{key: tensor.to(meta) for key, tensor in batch.items()} for _ in range(3)]
    train_step.accumulate(batches[0])  # sends the constants
    with OnlyOnTheDevice():
        train_step.accumulate(batches[1])
        assert all(value.grad.is_meta for value in model.parameters() if value.requires_grad)
        train_step.update(0.1)
        with torch.no_grad():
            assert all(benchmark.score(model.eval(), piece).metric.is_meta for piece in benchmark.pieces(batches[2]))


class Recording(TorchDispatchMode):
    """Stands in for a CUDA graph: the same operations on the same memory, with every Python number frozen."""

    def __init__(self):
        super().__init__()
        self.calls, self.fresh = [], True

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert function is not torch.ops.aten._local_scalar_dense.default, "a graph cannot read a value back"
        result = function(*args, **(kwargs or {}))
        if "profiler" not in str(function):
            self.calls.append((function, args, kwargs or {}, result))
        return result

    def replay(self):
        if self.fresh:  # unlike a real graph, it ran while it was recorded
            self.fresh = False
            return
        now = {}
        with torch.no_grad():
            for function, args, kwargs, result in self.calls:
                args, kwargs = tree_map(lambda leaf: now.get(id(leaf), leaf), (args, kwargs))
                again = function(*args, **kwargs)
                now.update(zip(map(id, tree_leaves(result)), tree_leaves(again), strict=True))


@pytest.mark.parametrize(
    "make", [lambda w: KerasSGD([{"params": w, "weight_decay": 0.1}], 0.9), lambda w: Lamb(w, (0.9, 0.999), 0.01)]
)
def test_a_replayed_update_follows_the_rate_and_the_count_of_steps(make, monkeypatch):
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Recording)
    monkeypatch.setattr(torch.cuda, "graph", lambda graph, **_: graph)

    def trained(graphed):
        torch.manual_seed(0)
        weights = [torch.nn.Parameter(torch.randn(size)) for size in (5, 3)]
        optimizer = make(weights)

        def apply(rate):
            optimizer.param_groups[0]["lr"] = rate
            optimizer.step()

        for weight in weights:
            weight.grad = torch.zeros_like(weight)
        update = GraphedUpdate(apply, optimizer, torch.device("cpu")) if graphed else apply
        for rate in (0.1, 0.3, 0.02, 0.2, 0.05):
            for weight in weights:
                weight.grad.normal_()
            update(rate)
        return torch.cat(weights)

    torch.testing.assert_close(trained(True), trained(False))
