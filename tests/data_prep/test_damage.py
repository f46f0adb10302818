"""Bad files end a run with their name, and `verify` lists them all."""

import os
import shutil

import h5py
import numpy as np
import pytest

from mlhpc.benchmarks.cosmoflow.data import write_file
from mlhpc.benchmarks.deepcam.data import write_group
from mlhpc.errors import InputError
from tests.support.commands import mlhpc, mlhpc_json
from tests.support.data import BENCHMARKS, flip, mounted, opened, samples
from tests.support.training import TINY, launcher


def other_shape(path):
    if path.suffix == ".h5":
        write_group(path, {"data": np.zeros((16, 16, 16), np.float32), "labels_0": np.zeros((16, 16), int)})
    else:
        write_file(path, np.zeros((8, 8, 8, 4)), np.zeros(4))


def spoil_content(path):
    if path.suffix == ".h5":
        with h5py.File(path, "r+") as file:
            file["climate/data"][3, 3, 3] = np.nan
    else:
        flip(path, path.stat().st_size // 2)


@pytest.mark.parametrize("name", ["cosmoflow", "deepcam"])
def test_verify_lists_every_bad_file(name, official):
    root = official(name)
    assert mlhpc_json("data", "verify", name, root)["samples"] == {"train": 8, "validation": 5}
    assert "train has 8 samples, not" in mlhpc("data", "verify", name, root, "--official", "--quick", status=1).stdout
    files = sorted(root.glob("train/*"))
    odd, cut, empty, spoilt, gone = *files[:4], next(root.glob("validation/*"))
    other_shape(odd)
    os.truncate(cut, cut.stat().st_size // 2)
    empty.write_bytes(b"")
    spoil_content(spoilt)
    gone.unlink()
    gone.symlink_to("nowhere")
    report = mlhpc_json("data", "verify", name, root, "--workers=2", status=1)
    assert report["bad_files"] == list(map(str, [odd, cut, empty, spoilt, gone]))
    for problem, said in zip(report["problems"], ["shape", "cut short", "is empty", "", "No such file"], strict=True):
        assert said in problem["message"]
    quick = mlhpc_json("data", "verify", name, root, "--quick", status=1)["bad_files"]
    assert {str(cut), str(empty), str(gone)} <= set(quick) and str(spoilt) not in quick


def test_verify_lists_every_bad_database(official):
    root = official("oc20")
    whole = root / "train" / "data.0000.lmdb"
    cut, empty, spoilt = (shutil.copy(whole, whole.with_name(f"data.000{number}.lmdb")) for number in (1, 2, 3))
    os.truncate(cut, whole.stat().st_size - 8192)
    empty.write_bytes(b"")
    spoilt.write_bytes(
        spoilt.read_bytes().replace(b"torch._utils\n_rebuild_tensor_v2", b"os\n" + b"system".ljust(28, b"_"))
    )
    report = mlhpc_json("data", "verify", "oc20", root, status=1)
    assert report["bad_files"] == list(map(str, [cut, empty, spoilt]))
    assert "asks to run code" in report["problems"][2]["message"]


def test_verify_finds_a_flipped_a_cut_a_swapped_and_a_missing_packed_file(official, tmp_path):
    mlhpc("data", "convert", "deepcam", official("deepcam"), tmp_path / "packed", "--file-size=1")
    flipped, cut, swapped, gone, other, *_ = sorted(tmp_path.glob("packed/train/*"))
    flip(flipped, 1000)
    os.truncate(cut, 5000)
    shutil.copy(other, swapped)
    gone.unlink()
    report = mlhpc_json("data", "verify", "deepcam", tmp_path / "packed", status=1)
    assert report["bad_files"] == list(map(str, [flipped, cut, swapped, gone]))


@pytest.mark.parametrize(("name", "words"), [("cosmoflow", ["data.workers=1"]), ("deepcam", ["backend=mpi"])])
def test_a_bad_sample_ends_all_ranks_with_its_name(name, words, official, tmp_path):
    root = official(name)
    bad = sorted(root.glob("train/*"))[2]
    spoil_content(bad)
    words = ["train", name, *TINY[name], f"data.dir={root}", f"out={tmp_path / 'run'}", "batch_size=2", *words]
    done = mlhpc(*words, launcher=launcher("mpiexec", 2), status=None, timeout=120)
    assert done.returncode != 0 and "Traceback" not in done.stderr
    assert f"{bad} " in done.stderr and "fetch or convert that file again" in done.stderr


@pytest.mark.parametrize("name", BENCHMARKS)
def test_stray_files_and_a_read_only_folder_do_no_harm(name, official, tmp_path):
    root = official(name)
    wanted = samples(name, root)
    for folder in [root, *filter(os.path.isdir, root.iterdir())]:
        first = min(folder.iterdir()).name
        for stray in (".DS_Store", f"._{first}", "README.md", f"{first}-lock", f"{first}.lock"):
            (folder / stray).write_bytes(b"\0\5\26\7")
    np.testing.assert_equal(samples(name, root), wanted)
    with mounted(tmp_path / "read-only", "--bind", "-o", "ro", root) as fixed:
        assert mlhpc_json("data", "verify", name, fixed)["ok"]


@pytest.mark.parametrize("name", BENCHMARKS)
def test_a_root_one_level_off_gets_the_right_one(name, official, tmp_path):
    root = official(name)
    for wrong in (tmp_path, root / "train"):
        with pytest.raises(InputError, match=f"did you mean data.dir={root}"):
            opened(name, wrong)


def test_missing_statistics_are_named_with_the_remedy(official):
    root = official("deepcam")
    (root / "stats.h5").unlink()
    with pytest.raises(InputError, match=r"stats\.h5 is missing.*mlhpc data convert deepcam"):
        opened("deepcam", root)
    assert "stats.h5 is missing" in mlhpc("data", "verify", "deepcam", root, "--quick", status=1).stdout
