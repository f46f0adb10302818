"""Logs, bundles and zip files past their limits are refused before they cost much memory or time."""

import json
import tracemalloc
import zipfile

import pytest

from mlhpc.errors import InputError
from mlhpc.formats import logs
from mlhpc.report.leaderboard import archives
from mlhpc.submission.packaging import research
from mlhpc.submission.reading.discover import Place
from tests.support.bundles import write_bundle, write_metadata
from tests.support.logs import write_launch, write_log


@pytest.fixture
def little_memory():
    tracemalloc.start()
    yield
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 60e6


def grow(path, size):
    with path.open("ab") as stream:
        stream.truncate(size)  # sparse, so it costs no disk


@pytest.mark.parametrize("command", ["score", "check", "report"])
def test_a_huge_log_is_refused_unread_and_is_not_taken_for_a_failed_run(command, tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    grow(write_launch(tmp_path / "tts", "tts") / "result_1.txt", 600 * 10**6)
    assert "result_1.txt: the log is too large: it has 600 MB" in cli(command, "tts", status=2).err


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (logs.MARKER + b"x" * 2 * 10**6, "a record has 2 MB"),
        ((logs.MARKER + b"\n") * (logs.MOST_RECORDS + 1), "1,000,000 records"),
        ((logs.MARKER + b"[" + b"[]," * 300_000 + b"0]\n") * 26, "15,000,000 values"),
    ],
    ids=["record", "records", "values"],
)
def test_a_log_that_would_be_costly_to_parse_is_refused_first(content, cause, tmp_path, little_memory):
    (tmp_path / "log").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        logs.read(tmp_path / "log")


def test_long_lines_of_other_output_do_no_harm_and_chosen_lines_can_be_read_at_any_size(tmp_path, monkeypatch):
    log = write_log(tmp_path / "log")
    records = logs.read(log)[0]
    log.write_bytes(b"50%\r" * 10**6 + log.read_bytes())
    assert logs.read(log) == (records, [])
    monkeypatch.setattr(logs, "LARGEST_LOG", 100)
    assert [record.key for record in logs.read(log, only=b'"run_st')[0]] == ["run_start", "run_stop"]


def test_a_bundle_is_refused_for_its_size_or_for_listing_a_result_again(tmp_path):
    root = write_bundle(tmp_path, "Large", {})
    grow(root / "filler", research.LARGEST // 2)
    (root / "again").symlink_to("filler")
    with pytest.raises(InputError, match="may hold 500 MB in 20,000 files"):
        research.read(root)
    (root / "again").unlink()
    document = json.loads((root / "bundle.json").read_text())
    (root / "bundle.json").write_text(json.dumps(document | {"results": document["results"] * 1000}))
    with pytest.raises(InputError, match="listed twice"):
        research.read(root)


@pytest.mark.parametrize(
    "text", ["![](a.png) " * 100, f"[a]: https://a/{'b' * 10**5}\n\n" + "[a] " * 600], ids=["image", "link"]
)
def test_a_write_up_that_repeats_an_image_or_a_link_into_a_huge_page_is_refused(text, tmp_path):
    grow(tmp_path / "a.png", 10**6)
    with pytest.raises(InputError, match="add up to over 50 MB"):
        research.package([], write_metadata(tmp_path, text, kind="class"), tmp_path / "out")


@pytest.mark.parametrize(
    ("method", "sizes", "cause"),
    [
        (zipfile.ZIP_DEFLATED, [10**6], "holds more than a bundle may"),
        (zipfile.ZIP_STORED, [0] * 11, "holds more than a bundle may"),
        (zipfile.ZIP_BZIP2, [10], "not compressed in the usual way"),
    ],
)
def test_a_zip_file_past_the_limits_is_not_unpacked(method, sizes, cause, tmp_path, monkeypatch):
    monkeypatch.setattr(research, "LARGEST", 10**5)
    monkeypatch.setattr(research, "MOST_FILES", 10)
    with zipfile.ZipFile(tmp_path / "a.zip", "w", method) as packed:
        for index, size in enumerate(sizes):
            packed.writestr(f"{index}/bundle.json", bytes(size))
    with pytest.raises(InputError, match=cause):
        archives.bundles(Place(tmp_path / "a.zip", "a.zip"), tmp_path)
    assert not list(tmp_path.rglob("bundle.json"))
