"""One rank among thousands, in torch's fake process group, whose collectives return at once."""

import collections
import sys

import pytest
import torch.distributed as dist

import mlhpc
from mlhpc.cluster import rank_env
from mlhpc.core.distributed import collectives, rendezvous, watchdog
from mlhpc.core.distributed.roster import Roster
from tests.support.commands import mlhpc as command

pytest.importorskip("torch.testing._internal.distributed.fake_pg")  # registers the backend


def train_as_rank_0(size, data, out, monkeypatch, counting=True):
    """Count the calls of set-up, a step, a validation and the end: all of them, and those to torch.distributed."""
    calls, made, open_torch = collections.Counter(), collections.Counter(), collectives.open_torch

    def join(place, member, *_):
        store = dist.HashStore()
        return rendezvous.Rendezvous(store, store, Roster({0: member, 1: member}, size, size // 2, 2, member.host))

    def open_fake(backend, *words):
        group = open_torch("fake", *words)
        group.split(2).barrier()  # as DeepCAM's batch norm does
        return group

    def note(frame, event, _):
        if event in ("call", "c_call"):
            calls["all"] += 1
        if event == "call" and frame.f_back.f_code.co_filename == collectives.__file__:
            module, name = frame.f_globals["__name__"], frame.f_code.co_name
            if module.startswith("torch.distributed") and not name.startswith(("get_", "WORLD")):
                made[frame.f_locals["func"].__name__ if "func" in frame.f_locals else name] += 1

    with monkeypatch.context() as patch:
        patch.setattr(rank_env, "discover", lambda: rank_env.Placement("srun", 0, size))
        patch.setattr(rendezvous, "join", join)
        patch.setattr(collectives, "open_torch", open_fake)
        patch.setattr(watchdog.Watchdog, "_keep_beating", lambda self: None)
        patch.setattr(watchdog.Watchdog, "_watch_store", lambda self: None)
        patch.setattr(watchdog.Watchdog, "close", lambda self: None)
        patch.setattr(watchdog.Watchdog, "fail", lambda self, error: pytest.fail(str(error)))
        settings = {"data.dir": data, "data.workers": 0, "hparams.hidden_channels": 16, "cache.flush": False}
        sys.setprofile(note if counting else None)
        try:
            result = mlhpc.train(
                "oc20", settings, preset="mini", out=out, device="cpu", batch_size=1, max_steps=1, seed=1, threads=1
            )
        finally:
            sys.setprofile(None)
    assert (result["ranks"], result["steps"]) == (size, 1)
    return calls["all"], made


@pytest.mark.slow
def test_a_ranks_calls_do_not_grow_with_the_number_of_ranks(tmp_path, monkeypatch):
    data = tmp_path / "data"
    command("data", "generate", "oc20", data, "train=2", "validation=1", "atoms=4")
    train_as_rank_0(4, data, tmp_path / "imports", monkeypatch, counting=False)
    few, few_made = train_as_rank_0(16, data, tmp_path / "few", monkeypatch)
    many, many_made = train_as_rank_0(2048, data, tmp_path / "many", monkeypatch)
    assert many - few < 2048 / 4  # a single call for each rank would show
    assert many_made == few_made
    # Most broadcasts carry the model's tensors, one each. Nothing is gathered.
    assert many_made <= collections.Counter(init_process_group=1, new_group=1, broadcast=150, all_reduce=20)
    assert many_made["all_reduce"] > 0
