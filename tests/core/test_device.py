"""What can be shown of the GPU path without one."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mlhpc.core import registry
from mlhpc.core.collectives import Group
from mlhpc.core.hardware import Hardware
from mlhpc.core.learner import Learner
from mlhpc.core.settings import Batching
from tests.training import settings_of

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
    monkeypatch.setattr(Learner, "_exchange", lambda self: None)  # its one copy to the host is not waited for
    monkeypatch.setattr(torch.optim.AdamW, "step", lambda self: None)  # PyTorch's fused kernel has no meta form
    learner = Learner(benchmark, model)
    batches = [{key: tensor.to(meta) for key, tensor in batch.items()} for _ in range(3)]
    learner.accumulate(batches[0])  # sends the constants
    with OnlyOnTheDevice():
        learner.accumulate(batches[1])
        assert all(value.grad.is_meta for value in model.parameters() if value.requires_grad)
        learner.update(0.1)
        with torch.no_grad():
            assert all(benchmark.score(model.eval(), piece).metric.is_meta for piece in benchmark.pieces(batches[2]))
