"""The storage feed: its search, its clock on a source of known speed, and whole runs. `perf feed` throttles a disk."""

import contextlib
import json
import math
import sys
import types
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlhpc.core.config import registry
from mlhpc.core.distributed.collectives import Group
from mlhpc.diagnose.feed import emulation, search, settings
from mlhpc.errors import InputError
from tests.support.commands import REPOSITORY, forked, mlhpc, mlhpc_json

SAMPLE = json.loads((REPOSITORY / "tests/formats/feed-1/feed.json").read_text())
MPIEXEC = Path(sys.executable).with_name("mpiexec")
# So slow an accelerator, and so little asked of it, that any machine keeps up.
EASY = ["feed.samples_per_second=20", "feed.utilisation=0.001", "feed.seconds=0.1", "batch_size=1"]


def load(benchmark, *pairs, file=None):
    return settings.load(registry.find(benchmark), file, pairs)


@given(
    st.floats(0.05, 3000), st.sampled_from([0.5, 0.7, 0.9, 0.99]), st.integers(1, 4000), st.sampled_from([0.5, 1, 2])
)
def test_the_search_finds_the_largest_count_in_few_trials(supply, required, most, steepness):
    tried = []

    def utilisation(count):
        tried.append(count)
        return min(1.0, (supply / count) ** steepness)

    found = search.largest(utilisation, required, most)
    assert len(set(tried)) == len(tried) <= 2 * math.log2(most) + 6 and max(tried) <= most
    exact = sum(utilisation(count) >= required for count in range(1, most + 1))
    assert exact / 1.03 <= found <= exact


class Storage:
    """Stands for a rank's accelerators, on a clock of its own. Their loaders finish together, a round at a time."""

    def __init__(self, seconds_per_step, workers):
        self.now, self._taken, self._each, self._round = 0.0, 0, seconds_per_step, max(1, workers)

    def sleep(self, seconds):
        assert seconds >= 0
        self.now += seconds

    def tell(self, messages):
        pass

    def wait(self):
        self._taken += 1
        self.now = max(self.now, 0.5 + math.ceil(self._taken / self._round) * self._round * self._each) + 0.001


@given(st.floats(0.001, 1), st.integers(0, 6), st.integers(19, 300))
def test_utilisation_is_the_arithmetic_one_however_short_the_data(supply_seconds, workers, steps):
    storage, accelerator = Storage(supply_seconds, workers), settings.Accelerator(None, 0.02, 1, workers, 0.9)
    world = types.SimpleNamespace(group=Group(), watchdog=types.SimpleNamespace(progress=lambda: None))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(emulation, "time", types.SimpleNamespace(perf_counter=lambda: storage.now, sleep=storage.sleep))
        window = emulation.run_pass(storage, [[[0]] * steps], accelerator, 2.0, world)
    assert window.steps * 0.02 / window.seconds == pytest.approx(min(1, 0.02 / supply_seconds))


def test_published_rates_and_the_users_own(tmp_path):
    assert load("cosmoflow")[2] == settings.Accelerator("h100", pytest.approx(0.0035), 1, 4, 0.7)
    assert load("cosmoflow", "feed.accelerator=A100", "batch_size=2")[2].step_seconds == pytest.approx(0.01102)
    (file := tmp_path / "feed.yaml").write_bytes(
        b"\xef\xbb\xbfbatch_size: 2\r\nfeed: {samples_per_second: 5, most: 9}\r\n"
    )
    _, feed, own = load("deepcam", "feed.samples_per_second=40", "data.workers=0", file=file)
    assert (own, feed.most) == (settings.Accelerator(None, 0.05, 2, 0, 0.9), 9)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["deepcam", "feed.accelerator=a100"], "or give feed.samples_per_second"),
        (["cosmoflow", "feed.accelerator=h10"], "did you mean h100"),
        (["cosmoflow", "feed.accelerator=a100", "feed.samples_per_second=3"], "not both"),
        (["cosmoflow", "feed.utilisation=90"], "below 1"),
        (["cosmoflow", "feed.second=3"], "did you mean feed.seconds"),
    ],
)
def test_bad_settings_are_refused(words, message):
    with pytest.raises(InputError, match=message):
        load(*words)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("feed") / "data"
    mlhpc("data", "generate", "cosmoflow", root, "train=16", "validation=1", "side=8", "--workers=1")
    return root


def test_a_search_leaves_its_document_and_never_overwrites_one(data, tmp_path):
    words = ["feed", "cosmoflow", f"data.dir={data}", f"out={tmp_path}", "data.workers=1", *EASY]
    result = mlhpc_json(*words)
    assert result == json.loads((tmp_path / "feed.json").read_text())
    for new, old in ((result, SAMPLE), (result["data"], SAMPLE["data"]), (result["trials"][0], SAMPLE["trials"][0])):
        assert new.keys() >= old.keys()
    assert result["format"] == SAMPLE["format"]
    assert [trial["accelerators"] for trial in result["trials"]][-1] == result["accelerators"] == 4
    assert result["limited_by"] == "data"
    assert result["data"]["bytes"] == sum(path.stat().st_size for path in (data / "train").iterdir())
    assert result["fits_in_memory"] and "would fit in memory" in result["warnings"][0]
    assert "already holds a measurement" in mlhpc(*words, status=2).stderr


@pytest.mark.skipif(not MPIEXEC.exists(), reason="needs the mpich wheel")
def test_ranks_add_their_accelerators_up_and_generated_data_is_removed(tmp_path):
    words = [f"out={tmp_path}", "data.workers=0", "data.generate.train=16", "data.generate.validation=1", "feed.most=5"]
    result = mlhpc_json("feed", "oc20", *words, *EASY, launcher=[MPIEXEC, "-n", 2, *forked()])
    assert [trial["accelerators"] for trial in result["trials"]] == [2, 4]
    assert (result["accelerators"], result["limited_by"], result["nodes"]) == (4, "search", 1)
    assert [path.name for path in tmp_path.iterdir()] == ["feed.json"]


@contextlib.contextmanager
def cut_short(path):
    content = path.read_bytes()
    path.write_bytes(content[:40])
    try:
        yield
    finally:
        path.write_bytes(content)


def test_too_little_data_and_a_damaged_file_are_named(data, tmp_path):
    words = ["feed", "cosmoflow", f"data.dir={data}", f"out={tmp_path}", *EASY]
    assert "too few for 2 accelerator(s)" in mlhpc(*words, "feed.accelerators=2", status=2).stderr
    with cut_short(path := sorted((data / "train").iterdir())[3]):
        done = mlhpc(*words, "feed.accelerators=4", "data.workers=1", status=2)
    assert str(path) in done.stderr and "Traceback" not in done.stderr
    assert not (tmp_path / "feed.json").exists()
