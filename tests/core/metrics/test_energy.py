"""Energy counters, on files laid out as the kernel's powercap and HPE Cray's pm_counters documentation give them."""

import shutil
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlhpc.core.metrics import counters, energy
from mlhpc.core.metrics.counters import CRAY, NVML, RAPL_DRAM, RAPL_PACKAGE
from mlhpc.core.metrics.energy import EnergyMeter


def total(ranks, nodes):
    sums = {
        name: (sum(own.get(name, 0) for own in ranks), sum(name in own for own in ranks)) for name in counters.SOURCES
    }
    return energy.total(sums, len(ranks), nodes)


RANGE = 262_143_328_850
ZONES = {
    "intel-rapl:0": "package-0",
    "intel-rapl:0:0": "core",
    "intel-rapl:0:1": "uncore",
    "intel-rapl:0:2": "dram",
    "intel-rapl:1": "package-1",
    "intel-rapl:1:0": "dram",
    "intel-rapl:2": "psys",
    "intel-rapl-mmio:0": "package-0",
}


class Node:
    def __init__(self, root):
        self.powercap, self.cray = root / "class" / "powercap", root / "cray" / "pm_counters"
        (self.powercap / "intel-rapl").mkdir(parents=True)
        for zone, name in ZONES.items():
            kind, *numbers = zone.split(":")
            home = root.joinpath("devices/virtual/powercap", kind, *[f"{kind}:{numbers[0]}"] * (len(numbers) - 1), zone)
            home.mkdir(parents=True)
            for file, content in (("name", name), ("max_energy_range_uj", RANGE), ("energy_uj", 5_000_000)):
                (home / file).write_text(f"{content}\n")
            (self.powercap / zone).symlink_to(home)

    def file(self, zone):
        return self.powercap / zone / "energy_uj"

    def burn(self, joules):
        """In every zone."""
        for file in filter(lambda file: file.is_file(), map(self.file, ZONES)):
            file.write_text(f"{(int(file.read_text()) + joules * 10**6) % RANGE}\n")

    def set_cray(self, joules, stamp=" 1603141234567890 us"):
        self.cray.mkdir(parents=True, exist_ok=True)
        for name, part in (("energy", 1), ("cpu_energy", 2), ("memory_energy", 8), ("accel0_energy", 4)):
            (self.cray / name).write_text(f"{joules // part} J{stamp}\n")


@pytest.fixture
def node(tmp_path, monkeypatch):
    monkeypatch.setattr(counters, "SYSFS", tmp_path / "sys")
    monkeypatch.setattr(energy, "SHARED_MEMORY", tmp_path)
    return Node(tmp_path / "sys")


def started():
    return EnergyMeter(counters.of_node())


def test_packages_and_memory_count_but_no_zone_within_or_around_them(node):
    meter = started()
    node.burn(100)
    assert meter.stop() == pytest.approx({RAPL_PACKAGE: 200, RAPL_DRAM: 200})


def test_a_counter_may_wrap_many_times(node):
    meter = started()
    for _ in range(12):
        node.burn(100_000)
        meter.sample()
    assert meter.stop()[RAPL_PACKAGE] == pytest.approx(2 * 12 * 100_000, rel=1e-12)


@given(st.integers(0, 999), st.lists(st.tuples(st.integers(1, 99), st.booleans()), min_size=1, max_size=9))
def test_wraps_and_missed_readings_lose_nothing(tmp_path_factory, start, steps):
    ticks = [start]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(energy, "SHARED_MEMORY", tmp_path_factory.getbasetemp())
        meter = EnergyMeter([counters.Counter(RAPL_PACKAGE, "zone", lambda: ticks[0], 1.0, 1000)])
    total = 0
    for gain, readable in steps:
        total += gain
        ticks[0] = (start + total) % 1000 if readable else None
        meter.sample()
    ticks[0] = (start + total) % 1000
    assert meter.stop() == {RAPL_PACKAGE: total}


@pytest.mark.parametrize("when", ["start", "stop"])
@pytest.mark.parametrize("damage", ["refused", "gone", "", "n/a\n", "\xb2\n"])
def test_one_unreadable_socket_withdraws_the_source_and_no_other(node, when, damage):
    meter = started() if when == "stop" else None
    node.burn(10)
    file = node.file("intel-rapl:1")
    file.unlink()
    if damage == "refused":  # by an error that root gets too
        file.mkdir()
    elif damage != "gone":
        file.write_bytes(damage.encode("latin-1"))
    meter = meter or started()
    for zone in ("intel-rapl:0", "intel-rapl:0:2", "intel-rapl:1:0"):
        node.file(zone).write_text("25000000\n")
    assert meter.stop().keys() == {RAPL_DRAM}


def test_no_counter_a_still_one_and_a_wrap_of_unknown_range_give_nothing(node, monkeypatch, tmp_path):
    assert started().stop() == {}
    (node.powercap / "intel-rapl:0" / "max_energy_range_uj").unlink()
    meter = started()
    node.burn(RANGE // 10**6 - 1)
    assert meter.stop().keys() == {RAPL_DRAM}
    monkeypatch.setattr(counters, "SYSFS", tmp_path / "absent")
    assert total([started().stop()], 1) == (None, [])


def test_a_suspended_run_cannot_know_how_often_a_counter_wrapped(node, monkeypatch):
    node.set_cray(1000)
    meter, later = started(), energy.time.monotonic() + 600
    node.burn(10)
    node.set_cray(9000)
    monkeypatch.setattr(energy.time, "monotonic", lambda: later)
    assert meter.stop() == {CRAY: 8000}


@pytest.mark.parametrize("stamp", ["", " 1603141234567890 us"])
def test_crays_node_counter_replaces_all_others_and_a_reset_withdraws_it(node, stamp):
    node.set_cray(40_000, stamp)
    meter = started()
    node.burn(100)
    node.set_cray(40_750, stamp)
    assert total([{**meter.stop(), NVML: 300}], 1) == (750, [CRAY])
    meter = started()
    node.burn(100)
    node.set_cray(12, stamp)
    assert total([meter.stop()], 1) == (pytest.approx(400), [RAPL_PACKAGE, RAPL_DRAM])


def test_runs_that_share_a_node_add_up_to_it_and_a_dead_one_takes_no_share(node, tmp_path):
    first = started()
    (roll,) = tmp_path.glob("mlhpc-meters-*")
    (roll / "of-a-killed-run").write_text(" ".join(ZONES))
    node.burn(60)
    first.sample()
    second, third = started(), started()
    node.burn(300)
    for meter in (first, second, third):
        meter.sample()
    shares = [first.stop()]
    node.burn(40)
    third.sample()
    shares += [second.stop(), third.stop()]
    assert [share[RAPL_PACKAGE] / 2 for share in shares] == pytest.approx([160, 120, 120])
    assert not list(roll.iterdir())


def test_only_sources_that_cover_every_node_or_gpu_count():
    full, gpu = {RAPL_PACKAGE: 10, RAPL_DRAM: 1, NVML: 100}, {NVML: 100}
    assert total([full, gpu, full, gpu], 2) == (422, [RAPL_PACKAGE, RAPL_DRAM, NVML])
    assert total([full, gpu, gpu, gpu], 2) == (400, [NVML])
    assert total([{**full, CRAY: 999}, gpu, {RAPL_PACKAGE: 10}, gpu], 2) == (20, [RAPL_PACKAGE])
    assert total([full, {}], 2) == (None, [])


NVML_STAND_IN = """
#include <string.h>
static unsigned long long millijoules = 1ULL << 40;
static char new_gpu, old_gpu;
int nvmlInit_v2(void) { return 0; }
int nvmlDeviceGetHandleByUUID(const char *uuid, void **device) {
    *device = !strcmp(uuid, "GPU-a1") ? &new_gpu : !strcmp(uuid, "GPU-b2") ? &old_gpu : 0;
    return *device ? 0 : 6;  /* NVML_ERROR_NOT_FOUND */
}
int nvmlDeviceGetTotalEnergyConsumption(void *device, unsigned long long *energy) {
    if (device != &new_gpu) return 3;  /* NVML_ERROR_NOT_SUPPORTED */
    *energy = millijoules += 250000;
    return 0;
}
"""


def test_nvml_gives_millijoules_by_uuid_and_a_gpu_is_not_shared_with_the_node(node, tmp_path, monkeypatch):
    compiler, library = shutil.which("cc") or pytest.skip("needs a C compiler"), tmp_path / "nvml.so"
    monkeypatch.setattr(counters, "NVML_LIBRARY", str(library))
    assert counters.of_gpu("a1") == []
    build = [compiler, "-shared", "-fPIC", "-xc", "-", "-o", library]
    subprocess.run(build, input=NVML_STAND_IN, text=True, check=True)
    neighbour = started()
    found = {uuid: EnergyMeter(counters.of_gpu(uuid)).stop() for uuid in ("a1", "b2", "c3")}
    assert found == {"a1": {NVML: 250}, "b2": {}, "c3": {}}
    neighbour.stop()
