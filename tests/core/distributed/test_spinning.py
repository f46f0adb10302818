"""OpenMP's threads stop spinning while the cores are crowded. `python -m perf sharing` has the speeds."""

import itertools
import threading
import time
from pathlib import Path

import psutil
import pytest

from mlhpc.cluster import cpus
from mlhpc.core.distributed import spinning
from mlhpc.utils.process import comes_true


@pytest.fixture
def waiting(monkeypatch):
    """Sets how many of the process's threads seem to wait for a core."""
    for name in ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(spinning, "_SAMPLE_SECONDS", 0.02)

    def set_crowd(threads):
        monkeypatch.setattr(spinning, "_seconds_kept_waiting", itertools.count(0, 0.02 * threads).__next__)

    return set_crowd


def has_idle_team():
    return any(thread.name == "idle team" for thread in threading.enumerate())


@pytest.mark.skipif("libgomp" not in Path("/proc/self/maps").read_text(), reason="needs a torch with GNU OpenMP")
def test_crowded_cores_bring_more_openmp_threads_than_cpus_until_the_run_ends(waiting):
    waiting(1)
    before = {thread.id for thread in psutil.Process().threads()}

    def added():
        return len({thread.id for thread in psutil.Process().threads()} - before)

    with spinning.only_on_free_cores(2):
        assert comes_true(lambda: added() > len(cpus.allowed()) + 1, 20)
    assert comes_true(lambda: added() == 0, 20)


@pytest.mark.parametrize(("crowd", "variables"), [(0.1, {}), (1, {"OMP_WAIT_POLICY": "active"})])
def test_free_cores_and_the_users_policy_are_left_alone(crowd, variables, waiting, monkeypatch):
    waiting(crowd)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with spinning.only_on_free_cores(2):
        assert not comes_true(has_idle_team, 0.3)


@pytest.mark.skipif(not Path("/proc/self/schedstat").exists(), reason="needs Linux's scheduler statistics")
def test_the_kernel_tells_how_long_threads_wait_for_a_core():
    before = spinning._seconds_kept_waiting()
    assert comes_true(lambda: time.sleep(0) or spinning._seconds_kept_waiting() > before > 0, 20)
