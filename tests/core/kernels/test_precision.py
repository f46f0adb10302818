"""Each bfloat16 convolution of a training step, against the same one in float32.

oneDNN has kernels that read unset memory for certain shapes. That seldom shows in fresh memory, so here every
allocation starts as NaN. Set MLHPC_TEST_OFFICIAL_SIZE=1 to take the official shapes, which needs 8 GB and minutes.
"""

import ctypes
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from mlhpc.core.config import registry
from mlhpc.core.config.settings import Batching
from mlhpc.core.distributed.collectives import Group
from mlhpc.core.distributed.device import Hardware, cpu_precision
from tests.support.training import settings_of

CASES = [("cosmoflow", (32, 32, 32, 4), 2), ("cosmoflow", (64, 64, 64, 4), 1)]
CASES += [("deepcam", (32, 48, 16), 2), ("deepcam", (128, 192, 16), 1)]
if os.environ.get("MLHPC_TEST_OFFICIAL_SIZE"):
    CASES = [("cosmoflow", (128, 128, 128, 4), 1), ("deepcam", (768, 1152, 16), 1)]


class Compared(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.errors = {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if "convolution" in str(function) and args[0].dtype == torch.bfloat16:
            call = f"{function} {tree_map_only(torch.Tensor, lambda tensor: tuple(tensor.shape), args)}"
            if call not in self.errors:
                wanted = function(*tree_map_only(torch.Tensor, torch.Tensor.float, args))
                pairs = zip(tree_leaves(result), tree_leaves(wanted), strict=True)
                self.errors[call] = [float((a - b).norm() / b.norm()) for a, b in pairs if a is not None]
        return result


@pytest.fixture
def poisoned():
    perturb, libc = -6, ctypes.CDLL("libc.so.6")
    libc.mallopt(perturb, 256)  # fills new blocks with the complement of its low byte
    yield
    libc.mallopt(perturb, 0)


@pytest.mark.skipif(cpu_precision(Path("/proc/cpuinfo").read_text()) != "bf16", reason="needs a CPU with bfloat16")
@pytest.mark.parametrize(("name", "shape", "size"), CASES)
def test_bfloat16_convolutions_are_sound(name, shape, size, poisoned):
    facts, hardware = (
        {"shape": shape, "minval": [0.0] * 16, "maxval": [1.0] * 16},
        Hardware(torch.device("cpu"), "bf16"),
    )
    benchmark = registry.find(name).benchmark()(settings_of(name), facts, Batching(1, size, 1), hardware, Group())
    random, model = np.random.RandomState(0), benchmark.model()
    with Compared() as compared:
        with hardware.autocast():
            loss = benchmark.loss(model, benchmark.collate([benchmark.made_up(random) for _ in range(size)]))
        loss.total.backward()
    assert len(compared.errors) >= 8
    assert {call: errors for call, errors in compared.errors.items() if not np.max(errors) < 0.02} == {}
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
