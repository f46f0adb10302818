"""`official` must be earned."""

import dataclasses
import os
import shutil

import pytest

from mlhpc.core.config import registry
from mlhpc.core.data import extents
from mlhpc.core.data.conversion import Conversion
from mlhpc.core.data.datasets import open_data
from mlhpc.data_prep.convert import convert
from mlhpc.data_prep.verify import verify
from mlhpc.formats.reasons import Deviation
from tests.support.commands import shared
from tests.support.data import BENCHMARKS, opened
from tests.support.training import settings_of

WAYS = {"hard link": os.link, "symbolic link": os.symlink, "copy": shutil.copyfile}


def codes(name, root):
    return {reason.code for reason in opened(name, root).deviations} - {Deviation.SAMPLE_SHAPE}


def disguised(root):
    """Remove what shows that DeepCAM's or CosmoFlow's data is generated."""
    (root / "generated.json").unlink()
    for number, path in enumerate(sorted(root.glob("*/*"))):
        path.rename(path.with_name(f"data-{number:03}{path.suffix}"))
    return root


@pytest.mark.parametrize("name", BENCHMARKS)
def test_generated_data_is_known_without_its_mark_and_the_references_data_is_not_taken_for_it(name, official):
    root = official(name)
    (root / "generated.json").unlink()
    assert codes(name, root) == {Deviation.GENERATED_DATA}
    assert codes(name, shared(f"parity/{name}/data")) == set()


@pytest.mark.parametrize("linked", ["*", "*/*"])
def test_generated_data_is_known_behind_links(linked, official, tmp_path):
    root, links = disguised(official("cosmoflow")), tmp_path / "links"
    assert codes("cosmoflow", root) == set()
    for path in root.glob(linked):
        (links / path.relative_to(root)).parent.mkdir(parents=True, exist_ok=True)
        (links / path.relative_to(root)).symlink_to(path)
    (root / "generated.json").write_text("{}")
    assert codes("cosmoflow", links) == {Deviation.GENERATED_DATA}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", BENCHMARKS)
@pytest.mark.parametrize(
    ("folder", "code"), [("train", Deviation.REPEATED_DATA), ("val*", Deviation.VALIDATION_IN_TRAINING)]
)
def test_a_file_that_occurs_twice_is_found(name, way, folder, code, official):
    root = official(name)
    original = min(root.glob("train/*"))
    WAYS[way](original, next(root.glob(folder)) / f"again{original.suffix}")
    assert codes(name, root) == {Deviation.GENERATED_DATA, code}


def test_packed_data_is_examined_too_and_verify_agrees(official, tmp_path, monkeypatch):
    root, description = disguised(official("deepcam")), registry.find("deepcam")
    for folder in ("train", "validation"):
        shutil.copyfile(min(root.glob("train/*")), root / folder / "again.h5")
    with monkeypatch.context() as older:  # as the first release packed it, with nothing in its manifest
        older.setattr("mlhpc.core.data.authenticity.deviations", lambda *_: [])
        convert(description, root, tmp_path / "packed", Conversion(file_bytes=300_000), workers=1)
    assert codes("deepcam", tmp_path / "packed") == {Deviation.REPEATED_DATA, Deviation.VALIDATION_IN_TRAINING}
    report = verify(description, root, quick=True, official=True, workers=1)
    assert "validation uses training data (in train/" in " ".join(report["unofficial_because"])


def test_among_many_files_of_one_size_few_are_opened_and_a_doubled_set_is_still_found(official, monkeypatch):
    root = disguised(official("cosmoflow"))
    for number in range(2500):
        (root / "train" / f"data-000-{number:04}.tfrecord").write_bytes(b"%08d" % (number // 2))
    digest, digested = extents.Extent.digest, []
    monkeypatch.setattr(extents.Extent, "digest", lambda extent: digested.append(extent) or digest(extent))
    assert codes("cosmoflow", root) == {Deviation.REPEATED_DATA}
    assert len(digested) <= 4 * 50 + 5


def test_a_larger_set_cut_to_the_official_size_is_not_official(official):
    root, description = disguised(official("cosmoflow")), registry.find("cosmoflow")
    rules = dataclasses.replace(description.rules, train_samples=8, eval_samples=4)
    settings = settings_of("cosmoflow", f"data.dir={root}", "data.train_samples=8", "data.eval_samples=4")
    deviations = open_data(dataclasses.replace(description, rules=rules), settings.data).deviations
    assert [(reason.code, reason.value) for reason in deviations[1:]] == [(Deviation.DATA_SUBSET, 5)]
