"""Only what mlhpc wrote is ever deleted."""

import dataclasses

import pytest

from mlhpc.core.config import registry
from mlhpc.core.data import generated
from mlhpc.data_prep.generate import generate
from mlhpc.errors import InputError
from tests.support.data import contents, opened


def recipe(name, **changes):
    return dataclasses.replace(registry.find(name).settings().data.generate, **{"train": 2, "validation": 1, **changes})


def provide(name, root, **changes):
    generated.provide(registry.find(name), root, recipe(name, **changes), True, lambda: None)


def test_a_run_replaces_the_data_of_an_earlier_attempt_and_keeps_equal_data(tmp_path):
    for name in ("oc20", "deepcam", "cosmoflow"):
        provide(name, tmp_path / "again")
    provide("cosmoflow", tmp_path / "fresh")
    assert contents(tmp_path / "again") == contents(tmp_path / "fresh")
    times = [path.stat().st_mtime_ns for path in tmp_path.rglob("*")]
    provide("cosmoflow", tmp_path / "again")
    assert [path.stat().st_mtime_ns for path in tmp_path.rglob("*")] == times
    assert opened("cosmoflow", tmp_path / "again").train.count == 2


@pytest.mark.parametrize("foreign", [None, ".notes", "train/mine.lmdb"])
def test_a_run_never_deletes_generated_data_that_it_did_not_write(foreign, tmp_path):
    if foreign:
        provide("oc20", tmp_path)
        (tmp_path / foreign).write_text("mine")
    else:
        generate(registry.find("oc20"), tmp_path, recipe("oc20"), workers=1)
    before = contents(tmp_path)
    with pytest.raises(InputError, match=f"mlhpc train did not write {foreign or ''}"):
        provide("oc20", tmp_path, seed=1)
    assert contents(tmp_path) == before


def test_generating_leaves_the_users_hidden_files_alone(tmp_path):
    (tmp_path / ".scratch").mkdir()
    for name in (".scratch/thesis", ".big.iso.part", ".film.20240101.part"):
        (tmp_path / name).write_text("mine")
    before = contents(tmp_path)
    generate(registry.find("deepcam"), tmp_path, recipe("deepcam"), workers=1)
    assert {name: content for name, content in contents(tmp_path).items() if name.startswith(".")} == before
