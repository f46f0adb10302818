"""Nearly every batch of OpenCatalyst has a new shape, which must not make the memory grow."""

import pytest

from perf import harness
from perf.compute import memory


@pytest.mark.slow
def test_the_peak_memory_levels_off(tmp_path):
    peaks = harness.in_fresh_process(memory.peaks, tmp_path / "run", 40, 3)
    assert peaks["120"] - peaks["40"] < 25, peaks
