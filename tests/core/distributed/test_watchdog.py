"""Whom the watchdog blames, and when it must not. Ranks are watchdogs on one store, and GPUs are stand-ins."""

import dataclasses
import queue
import threading
import time
import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from mlhpc.cluster.rank_env import Placement
from mlhpc.core.config.settings import Timeouts
from mlhpc.core.distributed import collectives, rendezvous, watchdog
from mlhpc.core.distributed.device import Hardware
from mlhpc.core.distributed.roster import Member, Roster, Route
from mlhpc.core.distributed.watchdog import Heartbeat, Watchdog, stuck_ranks


@pytest.fixture
def watchdogs(monkeypatch):
    """Makes a watchdog for each of some ranks, each on its own node, and gives the queue of their verdicts."""
    made, verdicts = [], queue.Queue()

    class Harmless(Watchdog):
        """Its threads may outlive the test, and would then end the tests' process if a patch had been undone."""

        def _end(self, error):
            verdicts.put(str(error))
            self._closing.set()

    def make(size, timeouts):
        store = dist.HashStore()
        for rank in range(size):
            rendezvous._register(Placement(rank=rank), store, Member(f"n{rank}", 1), Route())
        for rank in range(size):
            roster = Roster({rank: Member(f"n{rank}", 1, "cuda")}, size, size, 1, "n0")
            made.append(Harmless(rendezvous.Rendezvous(store, store, roster), rank, timeouts))
        return made, verdicts

    monkeypatch.setattr(watchdog, "heartbeat_period", lambda size: 0.2)
    yield make
    for dog in made:
        dog._closing.set()


@pytest.mark.parametrize(
    ("ranks", "stuck"),
    [
        ([(8, False), (7, True), (8, False)], [1]),
        ([(8, True), (7, False), (8, True)], [1]),
        ([(9, False), (7, False), (8, False), (9, False)], [1]),  # rank 2 waits for rank 1 in their own group
        ([(7, False), (7, True), (8, False)], [1]),
        ([(7, False), (7, True)], [1]),
        ([(7, False), (7, False)], []),
    ],
)
def test_the_ranks_furthest_behind_are_stuck(ranks, stuck):
    assert stuck_ranks([Heartbeat(1, *rank) for rank in ranks]) == stuck


def test_a_hung_gpu_is_blamed_and_not_the_hosts_whose_queues_it_fills(watchdogs, monkeypatch):
    dogs, verdicts = watchdogs(3, Timeouts(stall=1))
    for rank, dog in enumerate(dogs):
        group = collectives.Group(dog, torch.device("cuda"))
        for number in range(1, 9):  # the hosts run ahead. GPU 1 hangs before the fifth, in which the others then wait
            event = types.SimpleNamespace(record=lambda: None, query=(number <= (4 if rank == 1 else 5)).__bool__)
            monkeypatch.setattr(collectives, "device_module", lambda _, e=event: types.SimpleNamespace(Event=lambda: e))
            group._mark_arrival()
        dog.waiting = rank == 1
    assert verdicts.get(timeout=30).endswith("stuck: rank 1 (on n1)")


def test_no_event_is_queried_during_a_capture(watchdogs, monkeypatch):
    """ROCm would abandon the capture."""
    monkeypatch.setattr(Hardware, "module", mock.MagicMock())
    (dog,), queried = watchdogs(1, Timeouts())[0], threading.Event()
    with Hardware(torch.device("cuda")).capturing(graph=None):
        dog.begin_collective(types.SimpleNamespace(query=queried.set))
        assert not queried.wait(0.7)
    assert queried.wait(60)


def test_deadlines_below_the_heartbeat_period_spare_a_healthy_run_and_still_find_a_silent_rank(watchdogs):
    dogs, verdicts = watchdogs(3, dataclasses.replace(Timeouts(), silence=0.01, stall=0.01))
    for _ in range(40):
        dogs[0].progress()
        time.sleep(0.05)
    assert verdicts.empty()
    dogs[2]._closing.set()
    while verdicts.empty():
        dogs[0].progress()
        time.sleep(0.05)
    assert verdicts.get() == "rank 2 (on n2) gave no sign of life for 0.8 s (timeout.silence)"
