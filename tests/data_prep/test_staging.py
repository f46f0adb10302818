import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from mlhpc.core.data import packed, shares
from tests.support import forking
from tests.support.commands import MLHPC, mlhpc, mlhpc_json
from tests.support.data import flip, mounted, samples
from tests.support.training import TINY, launcher, logged, records, train

RUN = [*TINY["cosmoflow"], "max_epochs=1", "batch_size=2", "checkpoint.every=never"]


@pytest.fixture
def places(official, tmp_path):
    return [f"data.dir={official('cosmoflow')}", f"data.stage_dir={tmp_path / 'local'}"]


def staged(out):
    """Whether staging was on the clock, and its counts."""
    found = {record["key"]: record["metadata"] for record in records(out)}
    keys = list(found)
    return keys.index("staging_start") > keys.index("run_start"), [
        found["staging_stop"][key] for key in ("copied", "reused", "left_out")
    ]


def test_a_copy_is_reused_only_while_it_and_its_source_are_unchanged(places, tmp_path):
    two = launcher("mpiexec", 2)
    assert mlhpc_json("data", "stage", "cosmoflow", *places, launcher=two)["copied"] == 13
    flip(next(tmp_path.glob("local/*/train-00001.pack")), 500)
    os.utime(next(tmp_path.glob("official*/validation/*")), ns=(1, 1))
    train("cosmoflow", tmp_path / "run", *RUN, *places, launcher=two)
    assert staged(tmp_path / "run") == (False, [2, 11, 0])

    (tmp_path / "local" / "mine.txt").write_text("not ours")
    with shares.use(min(tmp_path.glob("local/mlhpc*"))):
        outcome = mlhpc_json("data", "stage", "cosmoflow", *places, "--clean")
    assert (outcome["removed"], outcome["in_use"]) == (1, 1)
    mlhpc("data", "stage", "cosmoflow", *places, "--clean")
    assert os.listdir(tmp_path / "local") == ["mine.txt"]


def test_under_older_rules_staging_is_timed_and_nothing_is_reused_or_left(places, tmp_path):
    mlhpc("data", "stage", "cosmoflow", *places)
    kept = sorted(tmp_path.glob("local/*"))
    train("cosmoflow", tmp_path / "run", *RUN, *places, "rules=1.0.0")
    assert staged(tmp_path / "run") == (True, [13, 0, 0])
    assert sorted(tmp_path.glob("local/*")) == kept


def test_instances_that_share_a_node_copy_once(places, tmp_path):
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda out: train("cosmoflow", tmp_path / out, *RUN, *places), "ab"))
    assert results[0]["eval_loss"] == results[1]["eval_loss"]
    assert sorted(staged(tmp_path / out)[1] for out in "ab") == [[0, 13, 0], [13, 0, 0]]


@pytest.mark.slow
def test_memory_is_timed_a_large_share_is_staged_in_part_and_a_full_disk_is_refused(places, tmp_path):
    whole = train("cosmoflow", tmp_path / "plain", *RUN, places[0])
    with mounted(tmp_path / "local", "-t", "tmpfs", "-o", "size=1500k", "none") as local:
        assert train("cosmoflow", tmp_path / "part", *RUN, *places)["eval_loss"] == whole["eval_loss"]
        assert staged(tmp_path / "part") == (True, [5, 0, 8])
        words = ["train", "cosmoflow", *RUN, *places, f"out={tmp_path / 'refused'}"]
        assert "this node's share needs 3.5" in mlhpc(*words, "rules=2.0.0", status=2).stderr
        (local / "ballast").write_bytes(bytes(1_400_000))
        done = mlhpc(*words, launcher=launcher("mpiexec", 2), status=None)
        assert done.returncode and f"data.stage_dir {local} has" in done.stderr and "make room" in done.stderr
    assert not (tmp_path / "refused" / "mllog.txt").exists()


def test_each_node_holds_a_random_share_and_trains_on_it_alone(official, tmp_path):
    """Two nodes: each rank has its own host name, and its own folder behind one path."""
    if os.geteuid() or subprocess.run(["unshare", "--uts", "--mount", "true"]).returncode:
        pytest.skip("needs the right to make namespaces")
    root, local = official("cosmoflow"), tmp_path / "local"
    script = tmp_path / "node.sh"
    script.write_text(
        f'mkdir -p {local} {local}$RANK; mount --bind {local}$RANK {local}; hostname node$RANK; exec "$@"\n'
    )
    start = [
        *forking.python(),
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=localhost",
        "--nproc-per-node=2",
    ]
    start += ["--no-python", "unshare", "--uts", "--mount", "sh", script, *MLHPC]
    words = [*RUN, f"data.dir={root}", f"data.stage_dir={local}"]
    train("cosmoflow", tmp_path / "run", *words, launcher=start, env={"GLOO_SOCKET_IFNAME": "lo"})
    assert logged(tmp_path / "run", "number_of_nodes") == [2]
    originals = samples("cosmoflow", root)[0]
    held = []
    for node in "01":
        copies = [packed.PackedFile(path, None).read(0) for path in tmp_path.glob(f"local{node}/*/train-*")]
        held.append(
            sorted(
                index
                for index, sample in enumerate(originals)
                for copy in copies
                if np.array_equal(copy["x"], sample["x"])
            )
        )
    assert sorted(held[0] + held[1]) == list(range(8))
    assert len(held[0]) == 4 and len(set(np.diff(held[0]))) > 1  # neither a block nor a stride
