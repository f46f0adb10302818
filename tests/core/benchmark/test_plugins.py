"""Describing a benchmark, and finding it among sound and broken plug-ins."""

import codecs
import dataclasses
import typing

import pytest
from hydra import compose, initialize_config_dir

import mlhpc
from mlhpc.core.config import loader, registry
from tests.support.commands import mlhpc as command
from tests.support.commands import mlhpc_json

NEW = {"benchmark": "absent:Class", "metric": "error", "target": 0.1}


def test_broken_plug_ins_are_named_and_leave_the_others_alone(tmp_path, monkeypatch):
    sound = "import mlhpc\nIT = mlhpc.derive('sound', 'a copy', base='oc20', benchmark='absent:Class')\n"
    modules = {"sound": sound, "lacking": "\nimport absent", "leaving": "raise SystemExit(4)", "garbled": "def"}
    for name, text in modules.items():
        (tmp_path / f"plug_{name}.py").write_text(text)
    first = {name: f"plug_{name}:IT" for name in modules}
    first |= {"misnamed": "plug_sound:IT", "other": "plug_sound:mlhpc", "oc20": "plug_sound:IT", "twice": "a:IT"}
    for package, entries in (("first", first), ("second", {"twice": "b:IT"})):
        (folder := tmp_path / f"{package}-1.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Name: {package}\nVersion: 1\n")
        lines = [f"{name} = {value}" for name, value in entries.items()]
        (folder / "entry_points.txt").write_text("\n".join([f"[{registry.GROUP}]", *lines]))

    listed = mlhpc_json("list", cwd=tmp_path)
    assert [entry["name"] for entry in listed["benchmarks"]] == ["cosmoflow", "deepcam", "oc20", "openfold", "sound"]
    wanted = {
        "garbled": "SyntaxError",
        "lacking": "plug_lacking.py, line 2: No module named 'absent'",
        "leaving": "SystemExit",
        "misnamed": "it calls itself sound",
        "oc20": "that name is taken",
        "other": "not what mlhpc.define or mlhpc.derive returns",
        "twice": "of the package second",
    }
    assert [entry["name"] for entry in listed["broken"]] == list(wanted)
    for entry in listed["broken"]:
        assert wanted[entry["name"]] in entry["message"] and "of the package first" in entry["message"]
    assert command("train", "lacking", cwd=tmp_path, status=2).stderr.count("\n") == 1
    monkeypatch.syspath_prepend(tmp_path)
    assert mlhpc.find("oc20").official


@pytest.mark.parametrize(
    ("name", "parts", "said"),
    [
        ("../up", {}, "cannot name a benchmark"),
        ("DeepCAM", {}, "is the name of an MLPerf HPC benchmark"),
        ("mine", {"target": -1}, "target must be a number"),
        ("mine", {"metric": "Top-1 accuracy"}, "say which way Top-1 accuracy improves"),
        ("mine", {"higher_is_better": "False"}, "must be True or False"),
        ("mine", {"runs": 2}, "runs must be a whole number of at least 3"),
        ("mine", {"presets": "absent"}, "are not a folder"),
        ("mine", {"hparams": {"width": 1}}, "hparams must be a class"),
        ("mine", {"hparams": type("Untyped", (), {"width": 1})}, "hparams.width needs one of the types"),
        ("mine", {"hparams": dataclasses.make_dataclass("Bare", [("width", int)])}, "types and defaults"),
        ("mine", {"hparams": dataclasses.make_dataclass("Odd", [("width", typing.Any, 1)])}, "hparams.width needs"),
    ],
)
def test_a_bad_description_is_refused(name, parts, said):
    with pytest.raises(mlhpc.InputError, match=said):
        mlhpc.define(name, "", **{**NEW, **parts})


def test_a_changed_model_takes_the_presets_and_files_of_its_base_into_the_open_division(tmp_path):
    class Own:
        depth: int = 3

    changed = mlhpc.derive("mine", "", base="cosmoflow", benchmark="absent:Class", hparams=Own)
    (tmp_path / "base.yaml").write_text("benchmark: cosmoflow\npreset: rcp-64")
    with initialize_config_dir(str(tmp_path), version_base="1.3"):  # as in a user's own Hydra application
        settings = loader.load(changed, tmp_path / "base.yaml", ["hparams.depth=4"])
        assert compose("base").preset == "rcp-64"
    assert (settings.global_batch_size, settings.hparams.l2, settings.hparams.depth) == (64, 0.01, 4)
    assert settings.submission.division == "open" and not changed.official


def test_presets_are_optional_and_work_as_people_save_them(tmp_path):
    assert loader.load(mlhpc.define("mine", "", **NEW)).hparams.learning_rate == 0.001
    own = mlhpc.define("mine", "", **NEW, presets=tmp_path)
    (tmp_path / "fast.yaml").write_bytes(codecs.BOM_UTF8 + b"hparams.learning_rate: 1e-1\r\n")
    (tmp_path / "long.yaml").write_bytes(codecs.BOM_UTF8 + b"defaults: [fast, _self_]\r\nmax_epochs: 99\r\n")
    (tmp_path / "lost.yaml").write_text("defaults: [absent, _self_]")
    (tmp_path / "typo.yaml").write_text("max_epoch: 1")
    assert own.preset_names == ["fast", "long", "lost", "mini", "typo"]
    settings = loader.load(own, None, ["preset=long"])
    assert (settings.max_epochs, settings.hparams.learning_rate, loader.load(own).max_epochs) == (99, 0.1, 30)
    for name, said in (("lost", "absent"), ("typo", "did you mean max_epochs")):
        with pytest.raises(mlhpc.InputError, match=rf"{name}\.yaml: .*{said}"):
            loader.load(own, None, [f"preset={name}"])
