"""What `auto` comes to on a GPU."""

import types

import pytest
import torch

import mlhpc
from mlhpc.core.config import loader
from mlhpc.core.distributed import device
from mlhpc.core.training.setup import settle
from tests.support.steps import Net, described

DERIVED = mlhpc.derive("mine", "", base="oc20", benchmark="absent:Class")


@pytest.fixture
def settled(monkeypatch):
    def settle_on_gpus(benchmark, ranks, *words, has_bf16=True):
        for name, value in {"device_count": 1, "set_device": None, "is_bf16_supported": has_bf16}.items():
            monkeypatch.setattr(torch.cuda, name, lambda *_, value=value, **__: value)
        monkeypatch.setattr(device, "device_type", lambda settings: "cuda")
        monkeypatch.setattr(torch, "set_num_threads", lambda threads: None)
        monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
        description = mlhpc.find(benchmark) if isinstance(benchmark, str) else benchmark
        asked = loader.load(description, None, list(words))
        world = types.SimpleNamespace(size=ranks, hardware=device.configure(asked, 0, 8), from_root=lambda work: work())
        settings, batching = settle(description, asked, world)
        return settings.precision, batching.size, batching.accumulation, settings.eval_batch_size

    return settle_on_gpus


@pytest.mark.parametrize(
    ("asked", "wanted"),
    [
        (("deepcam", 16, "preset=rcp-128"), ("fp16", 8, 1, 8)),
        (("deepcam", 2048, "preset=rcp-2048"), ("fp16", 1, 1, 8)),
        (("cosmoflow", 4, "preset=rcp-32"), ("fp16", 8, 1, 8)),
        (("oc20", 64, "preset=rcp-1024"), ("fp16", 16, 1, 128)),
        (("oc20", 8, "preset=rcp-256", "precision=bf16", "eval_batch_size=4"), ("bf16", 16, 2, 4)),
        (("oc20", 8, "batch_size=auto"), ("fp16", 8, 1, 128)),  # the global batch does not depend on the device
        ((DERIVED, 64, "preset=rcp-1024"), ("bf16", 8, 2, 8)),
        ((described(Net), 1), ("bf16", 16, 1, 16)),
    ],
)
def test_each_benchmark_chooses_its_precision_and_batch_sizes(settled, asked, wanted):
    assert settled(*asked) == wanted


def test_a_gpu_without_bfloat16_takes_float16_also_under_graphs(settled):
    assert settled(described(Net), 1, "gpu.graphs=true", has_bf16=False)[0] == "fp16"
