"""Energy, memory and traces of real runs."""

import json
import mmap
import multiprocessing
import threading
import time

import pytest
import torch

from mlhpc.core.metrics import counters, energy, memory, meters
from mlhpc.errors import InputError
from mlhpc.formats.usage import Usage
from mlhpc.submission import score
from tests.support.commands import REPOSITORY
from tests.support.training import TINY, launcher, logged, settings_of, train

# Each rank sees a node whose one counter gains 7 J with every step.
METERED = """
import pathlib, sys
from mlhpc.cli.main import main
from mlhpc.core.metrics import counters, energy
from mlhpc.core.step.train_step import TrainStep
steps, accumulate = [], TrainStep.accumulate
TrainStep.accumulate = lambda *arguments: steps.append(accumulate(*arguments))
energy.SHARED_MEMORY = pathlib.Path(sys.argv.pop(1))
counters.of_node = lambda: [counters.Counter("rapl-package", "zone", lambda: len(steps), 7.0)]
sys.exit(main())
"""


@pytest.mark.slow
def test_two_ranks_count_their_node_once_trace_their_steps_and_carry_on_when_resumed(tmp_path):
    (tmp_path / "metered.py").write_text(METERED)
    out, start = tmp_path / "run", {"launcher": [*launcher("mpich", 2)[:-1], "metered", tmp_path], "cwd": tmp_path}
    words = [*TINY["cosmoflow"], "batch_size=1", "profile.steps=2,4-5", "profile.ranks=1"]
    first = train("cosmoflow", out, *words, "max_epochs=2", **start)
    assert (first["energy_joules"], first["energy_sources"]) == (8 * 7, ["rapl-package"])
    assert 10**8 < first["peak_host_memory_bytes"] < 10**10
    assert (first["peak_device_memory_bytes"] is None) == (first["hardware"]["device"] == "cpu")
    assert logged(out, "mlhpc_usage") == [{"format": 1, **Usage.read(first).document()}]

    traces = {path.name: json.loads(path.read_text())["traceEvents"] for path in (out / "profile").iterdir()}
    assert sorted(traces) == [f"rank1-steps{step}-{step}.pt.trace.json" for step in (2, 4, 5)]  # an epoch ends at 4
    names = {event["name"] for event in traces["rank1-steps4-4.pt.trace.json"]}
    assert {"step 4", "wait for data", "aten::convolution_backward"} <= names and "step 5" not in names

    second = train("cosmoflow", out, "resume=true", "max_epochs=3", **start)
    assert second["energy_joules"] == 12 * 7
    assert score(out)[0].runs[0].usage == Usage.read(second)


@pytest.mark.parametrize("hangs", [False, True])
def test_the_sampler_follows_wraps_unasked_and_a_counter_that_hangs_costs_only_the_figure(tmp_path, monkeypatch, hangs):
    readings, enough, released = [], threading.Event(), threading.Event()

    def read():
        readings.append(60 * len(readings) % 100)
        if len(readings) == 9:
            enough.set()
            released.wait(60 * hangs)
        return readings[-1]

    monkeypatch.setattr(energy, "SHARED_MEMORY", tmp_path)
    monkeypatch.setattr(meters, "PERIOD_SECONDS", 0.001)
    monkeypatch.setattr(counters, "of_node", lambda: [counters.Counter("rapl-dram", "zone", read, 1.0, 100)])
    running = meters.Meters(torch.device("cpu"), reads_node=True)
    running.start()
    assert enough.wait(60)
    running.stop(0.01 if hangs else 60)
    assert running.reading.joules == ({} if hangs else {"rapl-dram": 60 * (len(readings) - 1)})
    released.set()


def _keep_some_and_free_more(size, done):
    with mmap.mmap(-1, size) as kept:
        kept[::4096] = b"x" * (size // 4096)
        with mmap.mmap(-1, 2 * size) as freed:
            freed[::4096] = b"x" * (2 * size // 4096)
        done.set()
        time.sleep(60)


def test_a_worker_adds_its_own_peak_and_not_its_parents_pages():
    context, size = multiprocessing.get_context("fork"), 2**25
    inherited, done = bytearray(b"x") * 4 * size, context.Event()
    worker = context.Process(target=_keep_some_and_free_more, args=(size, done), daemon=True)
    worker.start()
    assert done.wait(60)
    together, alone = memory.peak_bytes([worker.pid]), memory.peak_bytes([])
    worker.kill()
    worker.join()
    assert alone > len(inherited) and 2.9 * size < together - alone < 4 * size
    assert memory.peak_bytes([worker.pid]) == 0


def test_steps_to_trace_are_numbers_and_ranges():
    for text in ("3,10-12", "[3, 10-12]", "3 10-12"):
        assert settings_of("oc20", f"profile.steps={text}").profile.spans == [range(3, 4), range(10, 13)]
    assert settings_of("oc20", "profile.steps=7").profile.spans == [range(7, 8)]
    for text in ("0", "5-3", "-1", "1.5", "all", "3:5"):
        with pytest.raises(InputError, match=r"profile\.steps"):
            settings_of("oc20", f"profile.steps={text}")
    with pytest.raises(InputError, match=r"profile\.ranks has 2, but the run has 2"):
        settings_of("oc20", "profile.steps=1", "profile.ranks=0,2").profile.check_ranks(2)


def test_a_usage_record_of_format_1_opens_and_older_files_have_none():
    formats = REPOSITORY / "tests" / "formats"
    assert score(formats / "usage-1" / "mllog.txt")[0].runs[0].usage == Usage(1234.5, ["rapl-package"], 426700800)
    assert Usage.read(json.loads((formats / "run-1" / "result.json").read_text())) == Usage()
