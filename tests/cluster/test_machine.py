"""Finding cores, and flushing the cache."""

import ctypes
import mmap

import pytest

from mlhpc.cluster import cpus
from mlhpc.core.config.settings import CacheSettings
from mlhpc.core.data import page_cache
from mlhpc.core.distributed import device
from mlhpc.errors import InputError


def test_cores_are_shared_among_the_ranks_that_may_use_them():
    free, bound = 0xFF, 0xF00
    assert cpus.share(free, [free, free, bound], None) == 4
    assert cpus.share(bound, [free, free, bound], None) == 4
    assert cpus.share(free, [free], 2.5) == 2
    assert cpus.share(free, [free] * 16, None) == 1


def test_bfloat16_is_chosen_only_where_the_processor_has_it():
    assert [device.cpu_precision(flags) for flags in ("avx2 avx512f", "avx512_bf16", "amx_bf16")] == [
        "fp32",
        "bf16",
        "bf16",
    ]


def cached_pages(path):
    with path.open("r+b") as stream, mmap.mmap(stream.fileno(), 0) as mapped:
        flags, start = (ctypes.c_ubyte * (len(mapped) // mmap.PAGESIZE))(), ctypes.c_char.from_buffer(mapped)
        assert ctypes.CDLL(None).mincore(ctypes.byref(start), ctypes.c_size_t(len(mapped)), flags) == 0
        del start
    return sum(flag & 1 for flag in flags)


def test_a_flush_empties_the_page_cache_or_says_why_not(tmp_path):
    path = tmp_path / "data"
    path.write_bytes(bytes(2**22))
    assert cached_pages(path) > 0
    obstacle = page_cache.flush(CacheSettings(), [path], lambda: None)
    assert (obstacle is None) == (cached_pages(path) == 0)


def test_a_sites_flush_command_runs_and_its_failure_is_reported(tmp_path):
    page_cache.flush(CacheSettings(command=f"touch '{tmp_path}/flushed'"), [tmp_path], lambda: None)
    assert (tmp_path / "flushed").exists()
    with pytest.raises(InputError, match="status 4: denied"):
        page_cache.flush(CacheSettings(command="echo denied >&2; exit 4"), [tmp_path], lambda: None)
