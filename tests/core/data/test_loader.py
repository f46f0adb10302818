"""The ring, its workers, and the copies to a stand-in for a GPU."""

import contextlib
import multiprocessing
import os
import resource
import signal
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from mlhpc.core.config.settings import Settings
from mlhpc.core.data.loading.loader import Loader, Pass
from mlhpc.core.data.loading.transfer import Transfer
from mlhpc.core.data.sampler import Shard
from mlhpc.core.data.source import damaged
from mlhpc.core.distributed.device import Hardware
from mlhpc.errors import InputError, RunError
from tests.support.sources import Numbers, indices_of

PLENTY = 2**40


def loading(sizes, workers=2, collate=None, hardware=None, spare=PLENTY, **sections):
    settings = Settings()
    for section, values in sections.items():
        vars(getattr(settings, section)).update(values)
    batcher = SimpleNamespace(
        settings=settings,
        hardware=hardware or Hardware(torch.device("cpu"), workers=workers),
        stacks_samples=collate is None,
        collate=collate,
        made_up=lambda random: {"x": np.zeros(1, np.int32), "index": np.array(0)},
    )
    return contextlib.closing(Loader(batcher, sizes, spare))


def whole(source, size):
    return Pass(source, Shard.of(range(source.count), size))


@pytest.mark.parametrize(("workers", "budget"), [(0, None), (1, None), (3, None), (3, 45_000), (3, 100_000)])
def test_passes_of_different_batch_sizes_arrive_whole_and_in_order(workers, budget):
    train, validation = Numbers(41), Numbers(19)
    with loading({train: 2, validation: 8}, workers, data={"prefetch_bytes": budget}) as loader:
        passes = [whole(train, 2), whole(validation, 8), Pass(train, Shard.of(range(40, -1, -1), 2))]
        for current, following in zip(passes, [*passes[1:], None], strict=True):
            assert indices_of(loader.batches(current, following)) == current.shard.indices.tolist()
        assert list(loader.batches(Pass(train, Shard(np.zeros((0, 2), int), 2, 3)))) == [{}] * 3
        assert budget is None or loader._prefetcher.ring.memory.nbytes <= budget
    assert set(train.reads) == {2} and set(validation.reads) == {1}


def test_nothing_is_read_until_asked_and_then_the_following_pass_is_read_ahead():
    train, validation = Numbers(6), Numbers(8)
    with loading({train: 2, validation: 2}) as loader:
        assert not any(train.reads) and not any(validation.reads)
        list(loader.batches(whole(train, 2), whole(validation, 2)))
        deadline = time.monotonic() + 30
        while not validation.reads[0]:
            assert time.monotonic() < deadline
            time.sleep(0.01)


def test_a_pass_that_was_broken_off_or_never_asked_for_leaves_nothing_behind():
    def on_read(index):
        if index == 0:
            raise damaged(Path("sample-0"), "is bad")

    source, unwanted = Numbers(), Numbers(on_read=on_read)
    with loading({source: 2, unwanted: 2}) as loader:
        next(loader.batches(whole(source, 2)))
        assert indices_of(loader.batches(whole(source, 2), whole(unwanted, 2))) == list(range(40))
        assert indices_of(loader.batches(whole(source, 2))) == list(range(40))
        with pytest.raises(InputError, match="sample-0 is bad"):
            next(loader.batches(whole(unwanted, 2)))


def test_a_batch_that_its_user_keeps_is_never_overwritten():
    source = Numbers(200)
    with loading({source: 2}) as loader:
        kept = [{name: tensor[:] for name, tensor in batch.items()} for batch in loader.batches(whole(source, 2))]
    assert indices_of(kept) == list(range(200))


def test_batches_are_used_in_place_without_page_faults():
    source = Numbers(words=2**18)
    with loading({source: 1}, workers=1) as loader:
        ring = loader._prefetcher.ring.memory
        list(map(len, loader.batches(whole(source, 1))))
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        for batch in loader.batches(whole(source, 1)):
            assert np.shares_memory(batch["x"].numpy(), ring) and batch["x"].max() == batch["index"]
        assert resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before < 256  # the pages of one sample


def ragged(samples):
    """Its size grows with the index, far past what the synthetic batch suggests."""
    index = int(samples[0]["index"])
    return {
        "long": torch.full((index**2 * 100,), index),
        "image": torch.arange(24.0).reshape(1, 2, 3, 4).to(torch.bfloat16, memory_format=torch.channels_last) + index,
        "strided": torch.arange(10)[::3] + index,
        "empty": torch.zeros(0, 3),
        "scalar": torch.tensor(index > 4),
        "sparse": (index * torch.eye(3)).to_sparse(),
        f"only in {index}": torch.ones(1),
    }


@pytest.mark.parametrize("budget", [None, 20_000])
def test_batches_of_any_form_arrive_even_if_larger_than_a_slot_or_the_ring(budget):
    source = Numbers(30)
    with loading({source: 1}, collate=ragged, data={"prefetch_bytes": budget}) as loader:
        for index, batch in enumerate(loader.batches(whole(source, 1))):
            wanted = ragged([{"index": index}])
            assert [(name, tensor.dtype) for name, tensor in batch.items()] == [(n, t.dtype) for n, t in wanted.items()]
            assert all(torch.equal(batch[name].to_dense(), tensor.to_dense()) for name, tensor in wanted.items())
            assert batch["image"].is_contiguous(memory_format=torch.channels_last)
    assert index == 29


def test_randomness_in_a_worker_follows_the_draws_and_not_the_worker():
    def noisy(samples):
        return {"noise": torch.tensor([np.random.rand(), torch.rand(()).item()])}

    source, seen = Numbers(8), []
    for workers in (1, 3):
        with loading({source: 1}, workers, noisy) as loader:
            seen.append([tuple(batch["noise"].tolist()) for batch in loader.batches(whole(source, 1))])
    assert seen[0] == seen[1] and len(set(np.ravel(seen[0]))) == 16


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), r"loader worker \d \(process \d+\) was killed by SIGKILL"),
        (lambda: os.kill(os.getpid(), signal.SIGSTOP), r"loader worker \d \(process \d+\) is frozen"),
        (lambda: time.sleep(600), r"loader worker \d \(process \d+\) gave no answer .* begin with sample-6"),
        (lambda: 1 / 0, r"loader worker \d failed: ZeroDivisionError"),
    ],
    ids=["killed", "frozen", "hung", "raising"],
)
def test_a_lost_worker_is_named_and_nothing_of_it_stays(fault, said):
    source, others = Numbers(on_read=lambda index: index == 7 and fault()), multiprocessing.active_children()
    with pytest.raises(RunError, match=said), loading({source: 2}, timeout={"silence": 1, "stall": 2}) as loader:
        address = f"{loader._prefetcher.ring.memory.ctypes.data:x}-"
        (mapping,) = [line for line in Path("/proc/self/maps").read_text().splitlines() if line.startswith(address)]
        list(loader.batches(whole(source, 2)))
    assert multiprocessing.active_children() == others
    assert mapping.endswith("/dev/zero (deleted)")  # nameless, so it goes with its last process


def test_too_little_memory_is_refused_with_the_remedy():
    source = Numbers(words=2**20)
    with pytest.raises(InputError, match=r"needs 16.8 MB of shared memory, but this rank can spare only 10 MB"):
        loading({source: 2}, spare=10**7)
    with pytest.raises(InputError, match=r"data.prefetch_bytes is 1000, but one batch takes"):
        loading({source: 2}, data={"prefetch_bytes": 1000})


class SlowGpu:
    """Stands in for a GPU that reads a batch's host memory as late as its streams and events allow."""

    on_gpu, device, workers = True, torch.device("cpu"), 2

    def __init__(self, monkeypatch, honest=True, pin_error=0):
        self.module, self.honest, self.pin_error = self, honest, pin_error
        self.calls, self.queued, self.on_side_stream = [], [], False
        self.early = []  # copies whose host memory changed before their event was seen to be complete
        monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: self.calls.append("record_stream"))
        monkeypatch.setattr(torch.Tensor, "to", lambda tensor, device, non_blocking: self.copy(tensor, non_blocking))

    def copy(self, tensor, non_blocking):
        self.calls.append(("copy", non_blocking, self.on_side_stream))
        self.queued.append((tensor, tensor.clone()))
        return tensor.clone() if self.honest else tensor.clone().index_fill_(-1, torch.tensor(0), -1)

    def record_event(self):
        copies, self.queued = self.queued, []

        def finish():
            self.early += [seen for host, seen in copies if not torch.equal(host, seen)]
            copies.clear()

        return SimpleNamespace(query=lambda: not copies, synchronize=finish)

    def Stream(self):
        return "side"

    @contextlib.contextmanager
    def stream(self, stream):
        self.on_side_stream = True
        yield
        self.on_side_stream = False

    def current_stream(self):
        return SimpleNamespace(wait_event=lambda event: self.calls.append("wait_event"))

    def cudart(self):
        return SimpleNamespace(
            cudaHostRegister=lambda address, size, flags: self.calls.append("pin") or self.pin_error,
            cudaHostUnregister=lambda address: self.calls.append("unpin"),
        )


def test_a_gpu_pins_once_copies_on_a_side_stream_and_holds_each_slot_until_its_copy_ends(monkeypatch):
    source, gpu = Numbers(), SlowGpu(monkeypatch)
    with loading({source: 2}, hardware=gpu) as loader:
        assert gpu.calls[0] == "pin"
        gpu.calls.clear()
        assert indices_of(loader.batches(whole(source, 2))) == list(range(40))
    one_batch = [("copy", True, True)] * 2 + ["wait_event"] + ["record_stream"] * 2
    assert gpu.calls == one_batch * 20 + ["unpin"]
    assert not gpu.early


def test_a_batch_with_a_sparse_tensor_is_copied_on_the_computing_stream(monkeypatch):
    """torch has `record_stream` only for dense tensors."""
    batch = {"x": torch.ones(2), "adjacency": torch.eye(2).to_sparse()}
    gpu = SlowGpu(monkeypatch)
    assert Transfer(gpu, Settings().gpu).copy(batch)[0].keys() == batch.keys()
    assert gpu.calls == [("copy", True, False)] * 2


def test_the_plain_path_pins_nothing_and_waits_for_each_copy(monkeypatch):
    source, gpu = Numbers(), SlowGpu(monkeypatch, pin_error=2)
    with loading({source: 2}, hardware=gpu, gpu={"pin_memory": False}) as loader:
        assert indices_of(loader.batches(whole(source, 2))) == list(range(40))
    assert set(gpu.calls) == {("copy", False, False)}


@pytest.mark.parametrize(
    ("fault", "said"), [({"honest": False}, "delivered other bytes than were sent"), ({"pin_error": 2}, "cannot pin")]
)
def test_a_gpu_path_that_fails_stops_before_any_sample_is_read_and_names_the_plain_one(fault, said, monkeypatch):
    source, others = Numbers(), multiprocessing.active_children()
    with pytest.raises((InputError, RunError), match=f"{said}.* set gpu.pin_memory=false"):
        loading({source: 2}, hardware=SlowGpu(monkeypatch, **fault))
    assert not any(source.reads) and multiprocessing.active_children() == others
