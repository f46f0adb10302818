"""`cache_clear` is true only when the data is out of memory, and finding that out opens few files."""

import ctypes
import mmap
import multiprocessing
import os
import signal
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from mlhpc.cli.main import main
from mlhpc.cluster import mounts
from mlhpc.core.config.settings import CacheSettings, Settings, Timeouts
from mlhpc.core.data.cache import flushing, residency
from mlhpc.core.data.cache.flushing import FileGroup
from mlhpc.core.data.cache.node import NodeFiles
from mlhpc.core.data.sampler import Sampler, fixed_placement
from mlhpc.core.data.source import Data, FileSource
from mlhpc.errors import InputError, RunError
from mlhpc.utils.process import comes_true


@pytest.fixture
def disk(tmp_path):
    if mounts.file_system(tmp_path) in mounts.IN_MEMORY:
        pytest.skip("needs a temporary folder on a disk")
    return tmp_path


@pytest.fixture
def path(disk):
    (disk / "data").write_bytes(os.urandom(2**20))
    return disk / "data"


def cached_pages(path):
    with open(path, "r+b") as stream, mmap.mmap(stream.fileno(), 0) as mapped:
        flags, start = (ctypes.c_ubyte * (len(mapped) // mmap.PAGESIZE))(), ctypes.c_char.from_buffer(mapped)
        assert ctypes.CDLL(None).mincore(ctypes.byref(start), ctypes.c_size_t(len(mapped)), flags) == 0
        del start
    return sum(flag & 1 for flag in flags)


def flush(path, stopping=lambda: False, stall=60, **cache):
    settings = Settings(cache=CacheSettings(**cache), timeout=Timeouts(stall=stall))
    return flushing.flush(settings, [FileGroup([str(path)])], lambda: None, stopping)


@pytest.mark.parametrize("command", [None, "true"])
def test_a_flush_empties_the_page_cache_and_says_when_a_mapping_holds_the_data(command, path):
    with path.open("rb") as stream, mmap.mmap(stream.fileno(), 0, prot=mmap.PROT_READ) as mapped:
        assert mapped[: 2**19]
        assert "stays in memory; does another process have" in flush(path, command=command)
    assert cached_pages(path) > 0
    assert flush(path, command=command) is None and cached_pages(path) == 0


def flush_as_a_stranger(path, answers):
    os.chdir(path.parent)
    os.setuid(65534)
    with open(path.name, "rb") as stream, mmap.mmap(stream.fileno(), 0, prot=mmap.PROT_READ) as mapped:
        assert mapped[:]
        held = flush(path.name)
    answers.send((held, flush(path.name)))


def test_a_file_that_the_user_may_only_read_is_judged_as_well(path):
    """`mincore` tells such a user that every page is in memory."""
    if os.geteuid():
        pytest.skip("needs the right to become another user")
    path.parent.chmod(0o755)
    ours, theirs = multiprocessing.Pipe()
    stranger = multiprocessing.get_context("fork").Process(target=flush_as_a_stranger, args=(path, theirs))
    stranger.start()
    stranger.join(60)
    assert stranger.exitcode == 0
    held, free = ours.recv()
    assert held.startswith("100% of") and free is None and cached_pages(path) == 0


@pytest.mark.parametrize(
    ("kind", "command", "said"),
    [
        ("gpfs", None, "is on gpfs, whose own cache only cache.command can empty"),
        ("fuse.daos", None, "only cache.command"),
        ("gpfs", "true", None),
        ("lustre", None, None),
        ("tmpfs", "true", "is in memory"),
    ],
)
def test_a_file_system_with_its_own_cache_needs_the_sites_command(
    kind, command, said, path, tmp_path_factory, monkeypatch
):
    link = tmp_path_factory.mktemp("elsewhere") / "link"
    link.symlink_to(path)
    table = [SimpleNamespace(mountpoint="/", fstype="ext4"), SimpleNamespace(mountpoint=str(path.parent), fstype=kind)]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: table)
    obstacle = flush(link, command=command)
    assert said in obstacle if said else obstacle is None


def test_a_closed_launch_learns_of_such_a_file_system_before_it_starts(official, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: [SimpleNamespace(mountpoint="/", fstype="gpfs")])
    words = [
        "launch",
        "tts",
        "cosmoflow",
        "preset=reference",
        f"data.dir={official('cosmoflow')}",
        f"out={tmp_path / 'out'}",
    ]
    for more, is_named in (([], True), (["cache.command=true"], False)):
        assert main([*words, *more]) == 2
        assert ("whose own cache only cache.command can empty" in capsys.readouterr().err) is is_named
    assert not (tmp_path / "out").exists()


def test_a_sites_command_runs_and_its_failure_is_reported(path):
    flush(path, command=f"touch '{path}.flushed'")
    assert Path(f"{path}.flushed").exists()
    script = path.with_name("drop-caches")
    script.write_text("echo denied >&2; exit 4")
    with pytest.raises(InputError, match="status 4: denied"):
        flush(path, command=f"sh '{script}'")


@pytest.mark.parametrize("ending", ["deadline", "signal", "death"])
def test_a_hung_command_ends_with_the_run(ending, path):
    note = path.with_name("pid")
    command = f"(trap '' TERM; exec sleep 600) & echo $! > '{note}.new'; mv '{note}.new' '{note}'; wait"
    if ending == "deadline":
        with pytest.raises(RunError, match=r"cache.command did not end in 1.5 s"):
            flush(path, command=command, stall=2)
    elif ending == "signal":
        assert flush(path, note.exists, command=command) == "a signal stopped cache.command"
    else:
        run = multiprocessing.get_context("fork").Process(target=flush, args=(path,), kwargs={"command": command})
        run.start()
        assert comes_true(note.exists, 60)
        os.kill(run.pid, signal.SIGKILL)
        run.join()

    def has_ended():
        try:
            return psutil.Process(int(note.read_text())).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert comes_true(has_ended, 60)


class Files(FileSource):
    def read(self, index):
        return self.path(index).read_bytes()


@pytest.fixture
def nodes(disk, monkeypatch):
    """Flushes one of 8 nodes, all of which share this machine's cache, and returns the files that it opened."""
    for split, count in (("train", 160), ("validation", 40)):
        (disk / split).mkdir()
        for number in range(count):
            (disk / split / f"{number:03}.bin").write_bytes(bytes(mmap.PAGESIZE))
    data = Data(Files(disk / "train", ".bin"), Files(disk / "validation", ".bin"), {}, [])
    assert flushing.flush(Settings(), [FileGroup(list(map(str, disk.glob("*/*"))))], lambda: None) is None
    opens, really_open = [], residency.opened
    monkeypatch.setattr(residency, "opened", lambda path: opens.append(path) or really_open(path))
    monkeypatch.setattr(tempfile, "tempdir", str(disk))

    def files_of(node, sampler=None):
        world = SimpleNamespace(node=[node], size=8, node_count=8, is_root=node == 0)
        return NodeFiles(data, sampler or Sampler(), world)

    def flush_node(*arguments):
        opens.clear()
        assert flushing.flush(Settings(), files_of(*arguments).groups(), lambda: None) is None
        return list(opens)

    return SimpleNamespace(train=data.train, files_of=files_of, flush=flush_node)


def test_fresh_nodes_together_open_little_more_than_each_file_once(nodes):
    nodes.train.read(0)  # as rank 0 probes it
    assert sum(len(nodes.flush(node)) for node in range(8)) == 200 + 6


def test_a_node_drops_what_it_has_read_and_goes_further_only_if_its_sample_shows_more(nodes):
    read = np.arange(0, 160, 4)
    nodes.files_of(3).note(read)
    list(map(nodes.train.read, read))
    assert len(nodes.flush(3)) == 40 + 25
    assert len(nodes.flush(3)) == 25
    list(map(nodes.train.read, range(160)))  # another program
    assert len(nodes.flush(3)) == 160 + 5
    assert not any(map(cached_pages, nodes.train.files()))


def test_a_node_that_keeps_to_its_share_looks_at_that_share(nodes):
    placement = fixed_placement(160, 0)
    share = {str(nodes.train.path(index)) for index in placement[3::8]}
    list(map(nodes.train.read, placement[3::8]))
    assert {path for path in nodes.flush(3, Sampler().confined(placement, [3])) if "/train/" in path} == share
    assert not any(map(cached_pages, nodes.train.files()))


def test_one_large_file_in_memory_outweighs_many_small_ones_that_are_not(path):
    small = [path.with_name(f"small-{number}") for number in range(120)]
    for file in small:
        file.write_bytes(b"a structure")
    with path.open("rb") as stream, mmap.mmap(stream.fileno(), 0, prot=mmap.PROT_READ) as mapped:
        assert mapped[:]
        obstacle = flushing.flush(Settings(), [FileGroup(list(map(str, [path, *small])))], lambda: None)
    assert f"have {path} mapped" in obstacle
