import pytest

from mlhpc.cluster import memory


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/job/step\n",
            {
                "job/step/memory.max": "max\n",
                "job/step/memory.stat": "anon 1\nshmem 0\n",
                "job/memory.max": "9000\n",
                "job/memory.stat": "anon 3000\nfile 5000\nshmem 1000\n",
            },
        ),
        (
            "5:cpu:/other\n4:memory:/job\n",
            {"memory/job/memory.stat": "hierarchical_memory_limit 9000\ntotal_rss 3000\ntotal_shmem 1000\n"},
        ),
    ],
    ids=["cgroup v2", "cgroup v1"],
)
def test_a_jobs_limit_counts_but_its_page_cache_does_not(membership, files, tmp_path):
    for name, text in {**files, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert memory.spare_bytes(tmp_path, tmp_path / "membership") == 5000
    assert memory.spare_bytes(tmp_path / "none", tmp_path / "membership") > 10**6
