"""A run's batches through the whole pipeline, in this process."""

import contextlib
import dataclasses
import multiprocessing
import os
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from mlhpc.core.config.settings import Batching, Settings
from mlhpc.core.data.loading import pipeline as pipeline_module
from mlhpc.core.data.loading.pipeline import Pipeline
from mlhpc.core.data.sampler import Sampler, seeded_permutation
from mlhpc.core.data.source import Data
from mlhpc.core.distributed.collectives import Group
from mlhpc.core.distributed.device import Hardware
from mlhpc.errors import InputError
from tests.support.sources import Numbers, indices_of


def piping(train, validation, workers=2, rank=0, ranks=1, sampler=None, stacks=True, max_steps=None, **data):
    """Return one rank's pipeline. Its collectives are those of a lone rank."""
    settings = Settings(seed=5, eval_batch_size=3, max_epochs=3, max_steps=max_steps)
    settings.data = dataclasses.replace(settings.data, **data)
    hardware = Hardware(torch.device("cpu"), workers=workers)
    benchmark = SimpleNamespace(
        settings=settings,
        hardware=hardware,
        batching=Batching(ranks, 2, 1),
        sampler=sampler or Sampler(),
        stacks_samples=stacks,
    )
    watchdog = SimpleNamespace(progress=lambda: None)
    world = SimpleNamespace(
        from_root=lambda work: work(),
        rank=rank,
        size=ranks,
        node=[rank],
        node_count=1,
        group=Group(),
        hardware=hardware,
        watchdog=watchdog,
        agreed=lambda e: e,
    )
    return contextlib.closing(Pipeline(Data(train, validation, {}, []), benchmark, world))


def epochs_of(pipeline, count=3):
    assert pipeline.start()
    return [(indices_of(pipeline.training(epoch, 0)[0]), indices_of(pipeline.validation())) for epoch in range(count)]


def test_workers_and_device_memory_leave_a_lone_ranks_batches_as_they_are():
    wanted = [(seeded_permutation(11, epoch, 5).tolist(), list(range(7))) for epoch in range(3)]
    for options, reads in (({"workers": 0}, 3), ({}, 3), ({"on_device": True}, 1)):
        train, validation = Numbers(11), Numbers(7)
        with piping(train, validation, **options) as pipeline:
            assert not any(train.reads) and not any(validation.reads)
            assert epochs_of(pipeline) == wanted
        assert set(train.reads) == set(validation.reads) == {reads}  # nothing twice, and nothing past the last epoch


def test_the_next_epoch_is_ordered_elsewhere_and_read_during_validation():
    orderers = multiprocessing.RawArray("i", 3)

    def permutation(count, epoch, seed):
        orderers[epoch] = os.getpid()
        return np.arange(count)

    train = Numbers(12)
    with piping(train, Numbers(3), sampler=Sampler(permutation=permutation)) as pipeline:
        list(pipeline.training(0, 0)[0])
        list(pipeline.validation())
        deadline = time.monotonic() + 30
        while train.reads[0] < 2:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        assert indices_of(pipeline.training(1, 0)[0]) == list(range(12))
    assert orderers[0] == os.getpid() != orderers[1]


def test_a_resumed_epoch_starts_at_its_step_and_max_steps_ends_the_reading():
    train = Numbers(12)
    with piping(train, Numbers(3), max_steps=8) as pipeline:
        batches, steps = pipeline.training(0, 4)
        assert (steps, indices_of(batches)) == (2, seeded_permutation(12, 0, 5)[8:].tolist())
        list(pipeline.validation())
        batches, steps = pipeline.training(1, 0)
        assert (steps, indices_of(batches)) == (2, seeded_permutation(12, 1, 5)[:4].tolist())
        list(pipeline.validation())
    assert sum(train.reads) == 8


def test_on_the_device_each_rank_keeps_a_random_share_and_reshuffles_it():
    shares = []
    for rank in range(3):
        train = Numbers(31)
        with piping(train, Numbers(2), workers=0, rank=rank, ranks=3, on_device=True) as pipeline:
            (first, _), (second, _) = epochs_of(pipeline, 2)
            next(pipeline.training(0, 0)[0])["x"].zero_()  # as DeepCAM normalises in place
            assert indices_of(pipeline.training(0, 0)[0]) == first
        assert first != second and sorted(first) == sorted(second) == np.flatnonzero(train.reads).tolist()
        assert len(set(np.diff(sorted(first)))) > 1  # neither a block nor a stride
        shares += first
    assert sorted(shares) == list(range(31))


def test_a_share_that_cannot_stay_on_the_device_is_refused_before_the_clock(monkeypatch):
    with pytest.raises(InputError, match="on_device needs batches that are stacks"):
        piping(Numbers(), Numbers(), stacks=False, on_device=True)
    monkeypatch.setattr(pipeline_module.memory, "spare_bytes", lambda: 10**5)
    with pytest.raises(InputError, match="on_device needs 328 kB for this rank's share"):
        piping(Numbers(), Numbers(), on_device=True)


@pytest.mark.parametrize(
    ("on_gpu", "ranks", "varies", "asked", "wanted"),
    [
        (True, 2, True, None, True),
        (True, 2, True, False, False),
        (True, 2, False, None, False),
        (True, 1, True, None, False),
        (False, 2, True, None, False),
        (False, 2, True, True, True),
    ],
)
def test_balancing_is_the_default_for_samples_of_varying_size_on_several_gpus(on_gpu, ranks, varies, asked, wanted):
    train, looked_up = Numbers(8), []
    train.sizes = lambda indices: looked_up.append(indices) or [1] * len(indices)
    with piping(train, Numbers(2), workers=0, ranks=ranks, balance=asked) as pipeline:
        train.spec = None if varies else train.spec
        pipeline._world.hardware = SimpleNamespace(on_gpu=on_gpu)
        pipeline.start()
    assert bool(looked_up) is wanted


def test_epochs_that_are_ordered_in_the_background_are_balanced_too():
    train = Numbers(12)
    train.sizes = list
    with piping(train, Numbers(2), balance=True) as pipeline:
        for indices, _ in epochs_of(pipeline):
            assert all(larger > smaller for larger, smaller in np.reshape(indices, (-1, 2)))
