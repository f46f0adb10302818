import json
import shutil

import pytest

from mlhpc.errors import InputError
from mlhpc.submission import score
from mlhpc.submission.packaging import research
from tests.support.bundles import SAID, usage_text, write_bundle, write_metadata, write_run
from tests.support.commands import REPOSITORY
from tests.support.logs import snapshot, write_launch

FORMATS = REPOSITORY / "tests" / "formats"


@pytest.fixture
def package(cli, tmp_path):
    def run(*paths, status=0, **fields):
        words = ["--division", "research", "--metadata", write_metadata(tmp_path, **fields), "--out", tmp_path / "out"]
        done = cli("package", *paths, *words, "--json", status=status)
        assert (tmp_path / "out").exists() == (status == 0)
        return done

    return run


def test_a_run_is_bundled_with_its_meters_and_without_its_checkpoint(package, tmp_path):
    run = write_run(tmp_path / "mine", quality=0.11, minutes=2, used=(6000, 2 * 10**9))
    before, answer = snapshot(run), package(run, budget={"memory_gb": 4}).json
    root = tmp_path / "out" / "ada-lovelace-a-higher-rate"
    (result,) = answer["results"]
    figures = ("quality", "seconds", "energy_joules", "power_watts", "peak_host_memory_bytes")
    assert [result[name] for name in figures] == [0.11, 120, 6000, 50, 2 * 10**9]
    assert (answer["package"], result["peak_device_memory_bytes"]) == (str(root), None)
    assert result["data"] == "generated data (128 + 32 samples, seed 0, side 32)"
    assert research.read(root).metadata.budget.memory_gb == 4
    assert not list(root.rglob("*.pt")) and snapshot(run) == before


def test_launches_score_the_same_inside_their_bundle(package, tmp_path):
    launches = [write_launch(tmp_path / metric, metric, 6) for metric in ("tts", "throughput")]
    (launches[0] / "scaling.json").write_text('{"scaling_factor": 1.5}')
    for index, log in enumerate(sorted(launches[1].glob("result_*"))):
        log.write_text(log.read_text() + usage_text(100, 10**9 + index))
    (launches[1] / "pruned_results").mkdir()
    (launches[1] / "result_5.txt").rename(launches[1] / "pruned_results" / "result_5.txt")
    answer = package(*launches, metric="iou").json
    timed, many = answer["results"]
    assert (timed["seconds"], timed["data"]) == (1.5 * 13 * 60, "official data")
    assert (many["models_per_minute"], many["energy_joules"]) == (5 / 14, 500)
    inside = score(tmp_path / "out")
    assert [result.figures for result in inside] == [score(launch)[0].figures for launch in launches]


def test_the_points_of_a_sweep_have_a_mean_time_and_a_failed_one_is_named(package, tmp_path):
    write_launch(tmp_path / "sweep" / "point-0", "tts", 2)
    write_launch(tmp_path / "sweep" / "point-1", "tts", [{}, {"quality": 0.5, "status": "aborted"}])
    write_launch(tmp_path / "sweep" / "point-2", "tts", 2, status=None)
    answer = package(tmp_path / "sweep", metric="IoU").json
    rows = [(row["name"], row["measure"], row["seconds"], row["quality"]) for row in answer["results"]]
    assert rows == [("sweep/point-0", "few", 630, 0.83), ("sweep/point-1", "few", None, pytest.approx(0.665))]
    assert "point-2" in answer["left_out"][0] and "cut short" in answer["left_out"][0]


def test_a_resumed_run_has_its_last_quality_and_no_time(package, tmp_path):
    run = write_run(tmp_path / "run", epochs=2, quality=0.3, status="aborted")
    later = write_run(tmp_path / "later", start=60, epochs=3, quality=0.15, mlhpc_resumed={"epoch": 2})
    (run / "mllog.txt").write_text((run / "mllog.txt").read_text() + (later / "mllog.txt").read_text())
    (result,) = package(run).json["results"]
    assert (result["quality"], result["seconds"]) == (0.15, None)


def test_only_a_class_report_needs_no_runs(package):
    assert "kind is science, which needs results" in package(status=2).err
    answer = package(kind="Class", authors="Grace Hopper", dataset=None, metric=None, hardware=None).json
    assert (answer["results"], answer["metadata"]["authors"]) == ([], ["Grace Hopper"])


@pytest.mark.parametrize("name", SAID)
def test_a_missing_or_misspelt_field_is_refused_by_name(package, name):
    run, misspelt = FORMATS / "run-1", name[:-2] + name[-1] + name[-2]
    for blank in (None, " "):
        assert f"{name} is missing" in package(run, status=2, **{name: blank}).err
    refusal = package(run, status=2, **{name: None, misspelt: SAID[name]}).err
    assert f"unknown field {misspelt!r}; did you mean {name}?" in refusal


def test_every_fault_is_told_at_once(package):
    fields = {"kind": "sciense", "authors": [{"name": "A"}], "licence": "TODO", "code": "javascript:alert(1)"}
    lines = package(status=2, **fields, email="nobody", budget={"memory_gb": "4 GB"}).err.splitlines()[1:]
    assert len(lines) == 6 and all(any(name in line for line in lines) for name in (*fields, "email", "memory_gb"))
    assert "'budget.memory'; did you mean memory_gb?" in package(status=2, budget={"memory": 4}).err


def test_the_metric_must_be_what_the_runs_measured(package):
    assert "write metric: mean absolute error" in package(FORMATS / "run-1", status=2, metric="accuracy").err


def test_the_template_is_refused_until_it_is_filled_in(cli, tmp_path):
    file = write_metadata(tmp_path)
    words = ["package", FORMATS / "run-1", "--division", "research"]
    assert "--template" in cli(*words, "--out", tmp_path / "out", status=2).err
    file.write_text(text := cli(*words, "--template").out)
    words += ["--metadata", file, "--out", tmp_path / "out", "--json"]
    assert cli(*words, status=2).err.count("is missing") == 6
    for name in list(SAID)[:6]:
        text = text.replace(f"\n{name}: ", f"\n{name}: {json.dumps(SAID[name])}")
    file.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    said = cli(*words).json["metadata"]
    assert (said["hardware"], said["metric"], said["title"]) == ("AMD EPYC", "mean absolute error", SAID["title"])


def test_a_write_up_and_its_images_must_be_there(package, tmp_path):
    fields = {"kind": "class", "text": "![a](my%20plot.png) ![b](https://example.org/b.png)"}
    assert "write_up: " in package(status=2, kind="class", text=" \n").err
    assert "absent.md: there is no such file" in package(status=2, kind="class", write_up="absent.md").err
    assert "my plot.png: there is no such file" in package(status=2, **fields).err
    (tmp_path / "my plot.png").write_bytes(b"picture")
    (image,) = research.read(tmp_path / package(**fields).json["package"]).images.values()
    assert image.read_bytes() == b"picture" and image.is_relative_to(tmp_path / "out")


def test_a_bundle_is_never_overwritten_and_any_title_names_one(tmp_path):
    root = write_bundle(tmp_path, "../../etc", kind="class", authors=["李"])
    before = snapshot(root)
    with pytest.raises(InputError, match="exists already"):
        write_bundle(tmp_path, "../../etc", text="Other.", kind="class", authors=["李"])
    assert root.parent == tmp_path / "bundles" and snapshot(root) == before
    assert write_bundle(tmp_path, "../../etc", kind="class", authors=["王"]) != root


def test_runs_that_show_nothing_or_differ_are_refused(package, tmp_path):
    assert "cut short" in package(write_run(tmp_path / "crashed", status=None), status=2).err
    (tmp_path / "empty").mkdir()
    assert "holds no run" in package(tmp_path / "empty", status=2).err
    mixed = write_launch(tmp_path / "mixed", "tts", [{}] * 4 + [{"reasons": ["the data is generated"]}])
    assert "differ in their data" in package(mixed, status=2, metric="IoU").err


def test_flags_of_another_division_are_refused(cli, tmp_path):
    launch, out = write_launch(tmp_path / "tts", "tts"), ["--out", tmp_path / "out"]
    assert "add --division research" in cli("package", launch, "--metadata", "x", *out, status=2).err
    assert "--system" in cli("package", "--division", "research", "--system", "x", *out, status=2).err
    assert "the logs say division 'closed'" in cli("package", launch, "--division", "open", *out, status=2).err
    assert "--out" in cli("package", launch, status=2).err and "name the" in cli("package", *out, status=2).err


def test_a_bundle_keeps_the_recipe_of_data_that_lay_elsewhere(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "generated.json").write_text('{"format": 1, "train": 128, "validation": 32, "seed": 9}')
    root = write_bundle(tmp_path, "Elsewhere", {"data": {"dir": str(tmp_path / "data")}})
    shutil.rmtree(tmp_path / "data")
    assert research.read(root).members[0].outcome.data == "generated data (128 + 32 samples, seed 9)"


def test_the_sample_of_format_1_opens():
    bundle = research.read(FORMATS / "bundle-1")
    (member,) = bundle.members
    recorded = json.loads((FORMATS / "run-1" / "result.json").read_text())
    assert (member.outcome.quality, member.outcome.seconds) == (recorded["eval_metric"], None)
    assert bundle.metadata.authors == SAID["authors"]
    assert bundle.images["curve.svg"].is_file() and "one epoch" in bundle.write_up


def test_a_write_up_made_on_windows_keeps_its_text_and_images(tmp_path):
    file = write_metadata(tmp_path, kind="class", write_up="notes\\été.md")
    (tmp_path / "notes" / "plots").mkdir(parents=True)
    (tmp_path / "notes" / "plots" / "loss.svg").write_text("<svg/>")
    text = tmp_path / "notes" / "été.md"
    text.write_bytes("![](C:\\Users\\me\\loss.svg)".encode("utf-16"))
    with pytest.raises(InputError, match="on a Windows drive"):
        research.package([], file, tmp_path / "out")
    text.write_bytes("Résumé\r\n![](plots\\loss.svg)".encode("utf-16"))
    bundle, _ = research.package([], file, tmp_path / "out")
    assert bundle.write_up.startswith("Résumé\n") and [path.read_text() for path in bundle.images.values()] == [
        "<svg/>"
    ]
