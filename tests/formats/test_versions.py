"""Files of the first release open in this one, and would still open after another version of every format."""

import json
import shutil
from pathlib import Path

import pytest

import mlhpc
from mlhpc.core.data import jobs
from mlhpc.core.data.datasets import open_data
from mlhpc.diagnose.assess import measurements
from mlhpc.errors import InputError
from mlhpc.formats import launch_record, reasons, versions
from mlhpc.formats.reasons import Deviation
from mlhpc.formats.run_folder import RunFolder
from mlhpc.launch import status
from mlhpc.report.results import studies
from mlhpc.submission.packaging import research
from mlhpc.submission.scoring import moving
from tests.support.training import settings_of

SAMPLES = Path(__file__).parent
LAUNCHES = SAMPLES.parent / "launch" / "samples"
FORMATS = [value for value in vars(versions).values() if isinstance(value, versions.Format)]


@pytest.fixture
def upgraded():
    """Give every format one more version, and collect the formats whose new upgrade is then used."""
    used = set()
    for stored_format in FORMATS:
        stored_format.upgrades.append(lambda document, name=stored_format.name: used.add(name) or {})
    yield used
    for stored_format in FORMATS:
        stored_format.upgrades.pop()


def test_every_sample_opens_whole_after_its_format_is_bumped(upgraded, tmp_path):
    run = shutil.copytree(SAMPLES / "run-1", tmp_path / "run")
    (first_epoch,) = RunFolder(run).read_metrics()
    assert mlhpc.score(run)[0]["deviations"][0]["code"] == "generated-data"
    assert mlhpc.train("cosmoflow", out=run, resume=True, max_epochs=2)["steps"] == 4
    assert RunFolder(run).read_metrics()[0] == first_epoch
    assert json.loads((run / "result.json").read_text())["format"] == versions.RESULT.version
    assert mlhpc.score(SAMPLES / "usage-1" / "mllog.txt")

    data = open_data(mlhpc.find("oc20"), settings_of("oc20", f"data.dir={SAMPLES / 'packed-1'}").data)
    assert data.deviations == [reasons.GENERATED] and data.train.read(1)["atomic_numbers"].tolist() == [29, 6, 6]
    assert jobs.find_making(SAMPLES / "making-1", {"command": "generate", "train": 4})

    assert [size["ranks"] for size in status.read(LAUNCHES / "sweep-1")["sizes"] if size["converged"]] == [2]
    assert len(status.read(LAUNCHES / "grid-1")["points"]) == 2
    assert status.read(SAMPLES / "rehearsal-1")["state"] == "finished"

    package = shutil.copytree(SAMPLES / "submission-1", tmp_path / "ACME")
    assert mlhpc.score(package)[0]["models_per_minute"] > 0
    assert len(moving.undo(package / "results/anvil/weak/deepcam")) == 1
    assert research.read(SAMPLES / "bundle-1").members[0].outcome.data.startswith("generated data")
    assert [size[0] for size in studies.read(SAMPLES / "bench-1" / "bench.json").sizes] == ["1", "2", "3"]
    assert measurements.read(SAMPLES / "assessment-1" / "measurements.json").ranks
    assert studies.read(SAMPLES / "assessment-1" / "assessment.json") and studies.read(SAMPLES / "feed-1" / "feed.json")

    # A .pack file has a version but no document, and the other two are written but never read back.
    unread = {versions.PACKED_FILE.name, versions.ANSWER.name, versions.IMPLEMENTATION.name}
    unread.add(versions.TIMING.name)  # a working file, which the rehearsal deletes
    assert {stored_format.name for stored_format in FORMATS} - upgraded == unread


@pytest.mark.parametrize("stated", [0, -1, 1.5, "one", None, [1], 99])
def test_an_unknown_version_is_refused(stated):
    with pytest.raises(InputError, match="upgrade mlhpc"):
        versions.LAUNCH.upgraded({"format": stated}, Path("launch.json"))


def test_a_launch_keeps_fields_that_this_release_does_not_know(tmp_path):
    document = json.loads((LAUNCHES / "sweep-1/ranks-2/launch.json").read_text())
    for part in (document, document["instances"][0], document["supervisors"][0]):
        part["later"] = "kept"
    (tmp_path / "launch.json").write_text(json.dumps(document))
    with launch_record.editing(tmp_path) as edited:
        edited.put(edited.instances)
    stored = json.loads((tmp_path / "launch.json").read_text())
    assert [part["later"] for part in (stored, stored["instances"][0], stored["supervisors"][0])] == ["kept"] * 3
    assert document.keys() <= stored.keys() and stored["instances"][0]["stop_reason"] == "target"


@pytest.mark.parametrize(
    ("sentence", "code", "value"),
    [
        ("the data is generated", Deviation.GENERATED_DATA, None),
        ("samples have the shape (32, 32, 32, 4), not (128, 128, 128, 4)", Deviation.SAMPLE_SHAPE, (32, 32, 32, 4)),
        ("1,024 validation samples, not 65,536", Deviation.SAMPLE_COUNT, 1024),
        ("the target is 1e-05, not 0.124", Deviation.TARGET, 1e-5),
        ("hparams.conv_size is not the reference's 32", Deviation.MODEL, None),
        ("it starts from given weights", Deviation.GIVEN_WEIGHTS, None),
        ("something else", Deviation.OTHER, None),
    ],
)
def test_the_first_releases_sentences_get_their_codes(sentence, code, value):
    result = versions.RESULT.upgraded({"format": 1, "unofficial_because": [sentence]}, Path())
    assert reasons.read_all(result["deviations"]) == [reasons.Reason(code, sentence, value)]


@pytest.mark.parametrize(
    ("state", "sentence", "code"),
    [
        ("success", "the target was met", "target"),
        ("aborted", "max_epochs was reached; it was still staging at the gate, and began 3.0 s late", "max-epochs"),
        ("aborted", "the launch was stopped by SIGTERM", "signal"),
        ("failed", "max_steps was reached", "error"),
        ("skipped", "no working node is left", None),
    ],
)
def test_the_first_releases_endings_get_their_codes(state, sentence, code):
    launch = versions.LAUNCH.upgraded({"instances": [{"status": state, "reason": sentence}]}, Path())
    assert launch["instances"][0]["stop_reason"] == code
