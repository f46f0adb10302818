"""Generating and converting."""

import contextlib
import lzma
import os
import shutil
import subprocess
import time
from pathlib import Path

import h5py
import numpy as np
import psutil
import pytest

from mlhpc.core.data import jobs
from mlhpc.data_prep import packing, runner
from mlhpc.errors import InputError
from tests.support.commands import MLHPC, mlhpc, mlhpc_json, shared
from tests.support.data import BENCHMARKS, contents, mounted, opened, samples
from tests.support.training import TINY, launcher, metrics, train


@pytest.mark.parametrize("name", BENCHMARKS)
@pytest.mark.slow
def test_a_seed_gives_the_same_bytes_however_the_work_is_shared(name, tmp_path):
    words = [*(["train=1100", "atoms=4"] if name == "oc20" else ["train=6"]), "validation=3"]
    mlhpc("data", "generate", name, tmp_path / "one", *words, "--workers=1")
    mlhpc("data", "generate", name, tmp_path / "many", *words, "--workers=2", launcher=launcher("mpiexec", 2))
    assert contents(tmp_path / "one") == contents(tmp_path / "many")
    refused = mlhpc("data", "generate", name, tmp_path / "one", *words, "seed=1", status=2)
    assert "seed was 0, and is now 1" in refused.stderr


@pytest.mark.parametrize("name", BENCHMARKS)
@pytest.mark.slow
def test_official_packed_and_staged_data_give_identical_samples_and_losses(name, official, tmp_path):
    source, made = official(name), tmp_path / "packed"
    before = contents(source)
    summary = mlhpc_json("data", "convert", name, source, made, f"--file-size={'2kB' if name == 'oc20' else '300kB'}")
    assert summary["to"] == "packed" and len(list((made / "train").iterdir())) > 1
    assert contents(source) == before
    np.testing.assert_equal(samples(name, made), samples(name, source))
    assert opened(name, made).facts == opened(name, source).facts

    runs = {"a": [source], "b": [made, "data.workers=1"], "c": [source, f"data.stage_dir={tmp_path / 'local'}"]}
    seen = set()
    for out, (root, *words) in runs.items():
        words += ["max_epochs=1", "batch_size=4", "checkpoint.every=never"]
        result = train(name, tmp_path / out, *TINY[name], f"data.dir={root}", *words)
        assert "the data is generated" in result["unofficial_because"]
        seen.add((metrics(tmp_path / out)[0]["train_loss"], result["eval_loss"]))
    assert len(seen) == 1


def test_a_killed_conversion_leaves_no_process_is_refused_for_training_and_resumes(official, tmp_path):
    source, words = official("cosmoflow"), ["--file-size=1", "--workers=2"]
    first = next((source / "train").iterdir())
    for number in range(400):
        os.link(first, first.with_name(f"{number}.tfrecord"))
    made = tmp_path / "packed"
    process = subprocess.Popen([*MLHPC, "data", "convert", "cosmoflow", source, made, *words])
    while len(list(made.glob("train/*.pack"))) < 3:
        assert process.poll() is None
        time.sleep(0.002)
    workers = psutil.Process(process.pid).children()
    process.kill()
    process.wait()
    for worker in workers:
        with contextlib.suppress(psutil.NoSuchProcess):
            deadline = time.monotonic() + 30
            while worker.status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < deadline
                time.sleep(0.05)
    with pytest.raises(InputError, match="is unfinished; run `mlhpc data convert` again"):
        opened("cosmoflow", made)
    summary = mlhpc_json("data", "convert", "cosmoflow", source, made, *words)
    assert 0 < summary["jobs_done_now"] <= summary["jobs"] - 3
    np.testing.assert_equal(samples("cosmoflow", made), samples("cosmoflow", source))
    assert not list(made.rglob(".*"))


def test_a_conversion_refuses_to_write_into_its_source_or_over_other_files(official, tmp_path):
    source = official("oc20")
    before = contents(tmp_path)
    assert "within the source" in mlhpc("data", "convert", "oc20", source, source / "packed", status=2).stderr
    assert "is not empty" in mlhpc("data", "convert", "oc20", source, tmp_path, status=2).stderr
    assert contents(tmp_path) == before


def test_data_that_would_not_fit_is_refused_before_it_is_written(tmp_path):
    with mounted(tmp_path / "small", "-t", "tmpfs", "-o", "size=10m", "none") as small:
        assert "needs about" in mlhpc("data", "generate", "deepcam", small, "--official-size", status=2).stderr
        assert not list(small.iterdir())


def test_deepcam_is_split_by_the_official_rule_and_gets_its_statistics(official, tmp_path):
    raw = tmp_path / "raw"
    raw.mkdir()
    for number, path in enumerate(sorted(official("deepcam").glob("*/*.h5"))):
        shutil.copy(path, raw / f"data-{number:02}.h5")
    mlhpc("data", "convert", "deepcam", raw, tmp_path / "made")
    names = sorted(os.listdir(raw))
    np.random.RandomState(12345).shuffle(names)
    for split, wanted in (("train", names[:10]), ("validation", names[10:11]), ("test", names[11:])):
        assert sorted(os.listdir(tmp_path / "made" / split)) == sorted(wanted)
    fields = (
        np.stack([sample["data"] for sample in samples("deepcam", tmp_path / "made")[0]]).reshape(-1, 16).astype(float)
    )
    wanted = {
        "count": 10,
        "mean": fields.mean(0),
        "sqmean": (fields**2).mean(0),
        "minval": fields.min(0),
        "maxval": fields.max(0),
    }
    with h5py.File(tmp_path / "made" / "stats.h5") as file:
        for key, values in wanted.items():
            np.testing.assert_allclose(file["climate"][key][()], values, 1e-6)


def test_missing_statistics_come_out_as_the_references(tmp_path):
    given = shared("parity/deepcam/data")
    shutil.copytree(given, tmp_path / "bare", ignore=shutil.ignore_patterns("stats.h5"))
    mlhpc("data", "convert", "deepcam", tmp_path / "bare", tmp_path / "made")
    with h5py.File(tmp_path / "made" / "stats.h5") as ours, h5py.File(given / "stats.h5") as theirs:
        for key, values in theirs["climate"].items():
            assert ours["climate"][key].dtype == values.dtype
            np.testing.assert_allclose(ours["climate"][key][()], values[()], 1e-5)


def test_whole_universes_go_to_one_split(tmp_path):
    (tmp_path / "raw" / "job").mkdir(parents=True)
    for number in range(9):
        with h5py.File(tmp_path / "raw" / "job" / f"univ_{number}.hdf5", "w") as file:
            file["full"], file["unitPar"] = np.full((4, 4, 4, 4), number, np.uint16), np.full(4, number / 10)
    mlhpc("data", "convert", "cosmoflow", tmp_path / "raw", tmp_path / "made", "--side=2")
    train_set, held_out = ([sample["x"].max() for sample in split] for split in samples("cosmoflow", tmp_path / "made"))
    assert (len(train_set), len(held_out)) == (64, 8) and not set(train_set) & set(held_out)


def test_raw_frames_convert_from_the_archives_layout_and_a_short_file_is_named(tmp_path):
    for split, name in (("train", "s2ef_train_200K"), ("val", "s2ef_val_id")):
        shutil.copytree(
            shared(f"parity/oc20/data/raw/{split}"), tmp_path / "raw" / name / name, copy_function=shutil.copyfile
        )
    mlhpc("data", "convert", "oc20", tmp_path / "raw", tmp_path / "made")
    assert [source.count for source in opened("oc20", tmp_path / "made").sources] == [4, 3]
    with pytest.raises(InputError, match="holds raw frames, not LMDB databases; run `mlhpc data convert oc20"):
        opened("oc20", tmp_path / "raw")
    path = tmp_path / "raw" / name / name / "0.extxyz.xz"
    path.write_bytes(lzma.compress(lzma.decompress(path.read_bytes())[:-300]))
    done = mlhpc("data", "convert", "oc20", tmp_path / "raw", tmp_path / "again", status=2)
    assert f"{path} has a bad frame, number 2" in done.stderr


def test_a_folder_on_lustre_is_striped(tmp_path, monkeypatch):
    """With a stand-in for `lfs`: there is no Lustre to test on."""
    (tmp_path / "lfs").write_text(f'#!/bin/sh\necho "$@" > {tmp_path}/asked\n')
    (tmp_path / "lfs").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    packing.stripe(tmp_path, 4)
    assert not (tmp_path / "asked").exists()
    monkeypatch.setattr(packing, "file_system", lambda folder: "lustre")
    packing.stripe(tmp_path, 4)
    assert (tmp_path / "asked").read_text() == f"setstripe --stripe-count 4 --stripe-size 16M {tmp_path}\n"


def test_packed_data_of_format_1_still_opens():
    data = opened("oc20", Path(__file__).parents[1] / "formats" / "packed-1")
    assert [source.count for source in data.sources] == [2, 1]
    assert data.train.read(1)["atomic_numbers"].tolist() == [29, 6, 6]


def test_a_second_command_does_not_write_into_a_folder_that_another_is_making(tmp_path):
    def rival(output):
        said = mlhpc("data", "generate", "cosmoflow", tmp_path, status=2).stderr
        assert "another command is writing" in said and os.listdir(tmp_path / "train") == [".a.mlhpc-00000000.part"]
        output.touch()

    (tmp_path / "train").mkdir()
    recipe = {"command": "generate", "benchmark": "cosmoflow", "train": 128, "validation": 32, "seed": 0, "side": 32}
    jobs.mark_making(tmp_path, recipe, complete=False)
    stages = [[jobs.Job(tmp_path / "train/.a.mlhpc-00000000.part", Path.touch)], [jobs.Job(tmp_path / "last", rival)]]
    runner.make(tmp_path, lambda: runner.Preparation(recipe, stages), workers=1)
    assert sorted(os.listdir(tmp_path)) == ["last", "making.json", "train"]
