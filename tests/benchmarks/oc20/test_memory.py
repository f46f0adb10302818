"""Nearly every batch of OpenCatalyst has a new shape, which must not make the memory grow."""

import os

import pytest
import torch
from torch import nn

from mlhpc.benchmarks.oc20.benchmark import OpenCatalyst
from mlhpc.benchmarks.oc20.settings import Oc20Settings
from mlhpc.core.config.settings import Batching
from mlhpc.core.distributed.collectives import Group
from mlhpc.core.distributed.device import Hardware
from perf import harness
from perf.compute import memory


@pytest.mark.slow
def test_the_peak_memory_levels_off(tmp_path):
    peaks = harness.in_fresh_process(memory.peaks, tmp_path / "run", 40, 3)
    assert peaks["120"] - peaks["40"] < 25, peaks


def test_a_changed_model_gets_the_same_small_kernel_caches(monkeypatch):
    class Changed(OpenCatalyst):
        def model(self):
            return nn.Linear(1, 1)

    monkeypatch.delenv("LRU_CACHE_CAPACITY", raising=False)
    Changed(Oc20Settings(), {}, Batching(1, 1, 1), Hardware(torch.device("cpu")), Group()).model()
    assert int(os.environ["LRU_CACHE_CAPACITY"]) < 100
