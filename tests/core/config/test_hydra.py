"""What users of Hydra expect: defaults lists, interpolation, `+key=`, `--cfg`, `-m` and `DictConfig`."""

import codecs
import json
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import settings as examples
from hypothesis import strategies as st
from omegaconf import OmegaConf

import mlhpc
from mlhpc.cli.main import main
from mlhpc.core.config import loader, merging, overrides, schema
from mlhpc.errors import InputError
from mlhpc.launch.backends import batch
from mlhpc.launch.config import request

COSMOFLOW = mlhpc.find("cosmoflow")


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WHO", "zoë ${seed}")
    monkeypatch.delenv("UNSET", raising=False)


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return Path(name)


def load(files, *words):
    return loader.load(COSMOFLOW, write(files) if files else None, words)


def sweep(*words, files=None):
    return request.load(COSMOFLOW, "sweep", files and write(files), words)


def test_a_defaults_list_names_presets_files_and_groups_in_order():
    files = {
        "a b=é,/base.yml": codecs.BOM_UTF8 + b"submission: {org: 0123}\r\nmax_epochs: 3\r\nseed: 1",
        "a b=é,/hparams/fast.yaml": "l2: 0.5\nlr_schedule: {decay_schedule: {3: 0.5}}",
        "a b=é,/hparams/slow.yaml": "l2: 0.25",
        "a b=é,/data/whole.yaml": "# A comment.\n# @package _global_\nlog_every: 7",
        "a b=é,/experiment/long.yaml": "max_epochs: 99",
        "common.yaml": "threads: 2",
        "a b=é,/run.yaml": "defaults: [rcp-64, base, ../common, {hparams: fast}, data/whole, optional x: y]\nseed: 2",
    }
    settings = load(files)
    assert (settings.preset, settings.global_batch_size, settings.submission.org) == ("rcp-64", 64, "0123")
    assert (settings.max_epochs, settings.seed, settings.threads, settings.log_every) == (3, 2, 2, 7)
    assert (settings.hparams.l2, settings.hparams.lr_schedule.decay_schedule) == (0.5, {3: 0.5})
    settings = load(files, "hparams=slow", "+experiment=long", "preset=rcp-128")
    assert (settings.hparams.l2, settings.max_epochs, settings.global_batch_size) == (0.25, 99, 128)
    assert load({"run.yaml": "defaults: [_self_, preset: rcp-64]\nglobal_batch_size: 8"}).global_batch_size == 64


def test_a_preset_in_a_defaults_list_yields_to_a_launchs_defaults_and_to_a_sweep_over_presets():
    assert sweep("seed=1,2", files={"run.yaml": "defaults: [rcp-64]"}).settings.checkpoint.never
    asked = sweep("preset=rcp-32,rcp-128", files={"run.yaml": "defaults: [_self_, rcp-64]"})
    assert asked.at({"preset": "rcp-128"}, Path("point")).settings.global_batch_size == 128


def test_a_users_file_wins_over_a_preset_of_its_name_but_not_within_ours():
    assert load({"reference.yaml": "defaults: [reference]\nmax_epochs: 2"}).preset == "reference"
    assert load({"reference.yaml": "max_epochs: 2", "run.yaml": "defaults: [reference]"}).max_epochs == 2
    assert load({"run.yaml": "defaults: [rcp-64]"}).max_epochs == 128


def test_a_plug_ins_presets_build_on_those_of_its_base():
    write({"presets/big.yaml": "defaults: [rcp-64, _self_]\nout: runs/${global_batch_size}"})
    changed = mlhpc.derive("changed", "", base="cosmoflow", benchmark="absent:Class", presets="presets")
    settings = loader.load(changed, None, ["preset=big", "global_batch_size=32"])
    assert (settings.preset, settings.hparams.l2, settings.out.name) == ("big", 0.01, "32")


@pytest.mark.parametrize(
    ("defaults", "said"),
    [
        ("[rpc-64]", "did you mean rcp-64?"),
        ("[typo]", "typo.yaml: unknown setting 'sed'"),
        ("[circle]", "go round in a circle"),
        ("['${oc.env:WHO}']", "cannot be interpolated"),
        ("rcp-64", "must be a list"),
        ("[[a]]", "cannot be composed"),
        ("[null]", "cannot be composed"),
    ],
)
def test_a_bad_defaults_list_is_refused(defaults, said):
    with pytest.raises(InputError, match=r"\.yaml") as error:
        load({"typo.yaml": "sed: 1", "circle.yaml": "defaults: [circle]", "run.yaml": f"defaults: {defaults}"})
    assert said in str(error.value)


def test_several_files_merge_in_order_and_plus_signs_change_nothing():
    files = [write({"a.yaml": "seed: 1\nhparams: {l2: 1, dropout: 0.1}"}), write({"b.yaml": "hparams.l2: 2"})]
    settings = loader.load(COSMOFLOW, files, ["+max_epochs=2", "++hparams.dropout=0.2"])
    assert (settings.seed, settings.hparams.l2, settings.max_epochs, settings.hparams.dropout) == (1, 2, 2, 0.2)
    with pytest.raises(InputError, match="did you mean max_epochs"):
        load({}, "+max_epoch=2")


def test_a_groups_file_is_chosen_for_the_config_that_names_the_group():
    write({"optim/adam.yaml": "name: Adam", "optim/sgd.yaml": "name: SGD"})
    files = [write({"site.yaml": "seed: 1"}), write({"run.yaml": "defaults: [optim: adam]"})]
    assert [loader.load(COSMOFLOW, order, ["optim=sgd"]).optim.name for order in (files, files[::-1])] == ["SGD"] * 2
    assert loader.load(COSMOFLOW, files, ["optim={name:AdamW}"]).optim.name == "AdamW"
    assert loader.load(COSMOFLOW, files, ["~optim"]).optim.name is None
    for word, said in (("optim=sdg", "did you mean sgd"), ("optim=adam,sgd", "varies settings, not files")):
        with pytest.raises(InputError, match=said):
            loader.load(COSMOFLOW, files, [word])


def test_a_mandatory_value_must_be_given_later():
    files = {"run.yaml": "seed: ???\nout: ???\noptim.name: ???"}
    assert load(files, "seed=1", "optim.name=SGD", 'out="a,b=${seed}"').out == Path("a,b=1").absolute()
    assert sweep("seed=1,2", "optim.name=SGD,Adam", "out=a", files=files).count == 4
    with pytest.raises(InputError, match="give out=VALUE"):
        load(files, "seed=1", "optim.name=SGD")


@pytest.mark.parametrize(
    ("word", "said"), [("~seed", "KEY=null"), ("hydra.run.dir=a", "`out` names"), ("seed=1,2", "train -m")]
)
def test_a_habit_that_does_not_apply_is_told_what_does(word, said):
    with pytest.raises(InputError, match=said):
        load({}, word)


def test_interpolation_sees_the_final_settings_and_the_environment():
    text = """
        preset: ${oc.env:UNSET,rcp-64}
        out: ${benchmark}/${preset}-${global_batch_size}-${seed}/${submission.org}
        seed: 1
        submission: {org: "${oc.env:WHO}", platform: '\\${seed} ???'}
        hparams: {l2: "${.dropout}", lr_schedule.decay_schedule: {3: "${hparams.l2}"}}
        data.stage_dir: /${TMPDIR}/$$/$${seed}/$USER/${seed}
        cache.command: for f in a; do echo ${f} ${seed}; done
    """
    settings = load({"run.yaml": text}, "seed=7", "hparams.dropout=0.25", "profile.ranks=${seed}")
    assert settings.out == Path("cosmoflow/rcp-64-64-7/zoë ${seed}").absolute()
    assert (settings.submission.platform, settings.profile.ranks) == ("${seed} ???", [7])
    assert (settings.hparams.l2, settings.hparams.lr_schedule.decay_schedule) == (0.25, {3: 0.25})
    assert str(settings.data.stage_dir) == "/${TMPDIR}/$$/$${seed}/$USER/7"
    assert settings.cache.command == "for f in a; do echo ${f} ${seed}; done"


@pytest.mark.parametrize(
    ("word", "said"),
    [
        ("out=runs/${seed}", "seed has no value before the run starts"),
        ("out=${sed}", "did you mean seed"),
        ("out=${out}", "Recursive"),
        ("out=${oc.env:UNSET}", "UNSET"),
        ("out=${SCRATCH}/runs", "write ${oc.env:SCRATCH}"),
        ("out=a${b", "starts no interpolation"),
        ("seed=${oc.env:WHO}", "seed must be a whole number"),
        ("out=${call:1}", "no resolver 'call'"),
        ("out=${oc.decode:1}", "no resolver 'oc.decode'"),
        ("out=${oc.env:UNSET,\\${call:1}}", "no resolver 'call'"),
        ("out=${${oc.env:UNSET,call}:1}", "no resolver"),
    ],
)
def test_a_bad_interpolation_is_refused_and_calls_nothing(word, said):
    calls = []
    OmegaConf.register_new_resolver("call", calls.append, replace=True)
    try:
        with pytest.raises(InputError) as error:
            load({}, word)
    finally:
        OmegaConf.clear_resolver("call")
    assert said in str(error.value) and "\n" not in str(error.value) and not calls


@examples(max_examples=15)
@given(st.lists(st.sampled_from(["$", "{", "}", "\\", "${seed}", "${A}", "???", "a", ":"]), min_size=1).map("".join))
def test_any_text_survives_a_stored_file_and_a_printed_command(text):
    settings = loader.load(COSMOFLOW, None, overrides.words({"submission.org": text, "cache.command": text}))
    assert settings.submission.org == settings.cache.command == text
    assert loader.load(COSMOFLOW, values=[yaml.safe_load(loader.dump("cosmoflow", settings))]) == settings


def test_stored_settings_and_a_sites_values_are_never_interpolated():
    text = "${oc.env:WHO}"
    assert load({"old.yaml": f"format: 1\nsubmission:\n  org: {text}"}).submission.org == text
    assert load({"run.yaml": "defaults: [old]\nout: ${submission.org}"}).out.name == text
    write({"ours.yaml": f"account: {text}\nsetup: echo ${{x}}\nsubmission.platform: {text}"})
    asked = sweep("site=ours.yaml", f"site.job_name={text}", "out=\\${seed}", "seed=1,2")
    assert (asked.site.account, asked.site.job_name, asked.site.setup) == (text, text, ["echo ${x}"])
    again = sweep(files={"embedded.yaml": batch.settings_text("cosmoflow", {**asked.values, **asked.axes})})
    assert (again.settings.submission.platform, again.out.name, again.site) == ("zoë ${seed}", "${seed}", asked.site)


@pytest.mark.parametrize(
    ("word", "values"),
    [
        ("seed=range(1,4)", [1, 2, 3]),
        ("+hparams.l2=range(0, 0.35, 0.1)", [0, 0.1, 0.2, 0.3]),
        ("precision=choice(fp32, bf16)", ["fp32", "bf16"]),
        ("data.dir=choice(/a,'/b,é')", ["/a", "/b,é"]),
        ("profile.ranks=choice([0],[0,1])", [[0], [0, 1]]),
        ("profile.ranks=[0],[0,1]", [[0], [0, 1]]),
        ("max_steps=${oc.env:UNSET,3},${max_epochs},null", [3, 30, None]),
    ],
)
def test_a_sweep_takes_hydras_forms(word, values):
    assert sweep(word).axes == {overrides.key_of(word): values}


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["seed=range(1,1000000000000)"], "more than 20,000 values"),
        (["seed=range(1,4,0)"], "write range"),
        (["seed=range(3,1)"], "empty list"),
        (["seed=1,2", "out=${seed}"], "differs between the points"),
        (["preset=mini,reference", "max_steps=${max_epochs}"], "differs between the points"),
    ],
)
def test_a_bad_sweep_is_refused(words, said):
    with pytest.raises(InputError, match=said):
        sweep(*words)


@pytest.mark.parametrize("flags", [["--cfg"], ["--cfg", "job", "--resolve"]])
def test_cfg_prints_settings_that_read_back_and_runs_nothing(flags, capsys):
    words = ["seed=7", "out=runs/${seed}", "submission.org=${oc.env:WHO}"]
    assert main(["train", "cosmoflow", *flags, *words]) == 0
    printed = capsys.readouterr().out
    assert yaml.safe_load(printed)["out"] == str(Path("runs/7").absolute()) and not Path("runs").exists()
    assert load({"printed.yaml": printed}) == load({}, *words)
    assert main(["train", "cosmoflow", "--json", *flags, *words]) == 0
    assert json.loads(capsys.readouterr().out) == json.loads(json.dumps(yaml.safe_load(printed)))


def test_m_makes_a_sweep_whose_settings_cfg_prints_too(capsys):
    words = ["seed=range(1,3)", "+hparams.l2=choice(0,0.5)", "site=slurm", "site.time=12:30:00", "out=${benchmark}"]
    assert main(["train", "cosmoflow", "-m", *words, "--cfg"]) == 0
    again = sweep(files={"printed.yaml": capsys.readouterr().out})
    assert again.axes == {"seed": [1, 2], "hparams.l2": [0, 0.5]}
    assert (again.site, again.out.name) == (sweep(*words).site, "cosmoflow")
    assert request.load(COSMOFLOW, "sweep", None, ["seed=1"], always_grid=True).count == 1


def test_train_takes_a_dictconfig_with_lists_and_its_own_interpolations():
    run = {"hparams": {"n_conv_layers": 1, "conv_size": "${size}"}, "max_steps": 1, "profile": {"ranks": [0]}}
    run |= {"data": {"generate": {"train": 4, "validation": 2, "side": 4}}, "submission": {"org": "${oc.env:WHO}"}}
    config = OmegaConf.create({"size": 2, "shape": [4, 4, 4, 4], "run": run})
    mlhpc.train("cosmoflow", config.run, out="run", data={"sample_shape": config.shape})
    stored = loader.load(COSMOFLOW, values=[merging.from_program(OmegaConf.load("run/config.yaml"))])
    assert (stored.hparams.conv_size, stored.data.sample_shape, stored.submission.org) == (2, [4] * 4, "zoë ${seed}")
    with pytest.raises(InputError, match="cannot resolve seed"):
        mlhpc.train("cosmoflow", OmegaConf.create({"seed": "???"}))


def test_a_chain_of_interpolations_that_would_fill_the_memory_is_refused():
    keys = [key for key in schema.flat(COSMOFLOW.settings()) if key.startswith("hparams.")]
    words = [f"{key}=" + f"${{{following}}}" * 20 for key, following in zip(keys, [*keys[1:], "rules"], strict=True)]
    with pytest.raises(InputError, match="more than 4,096 characters"):
        load({}, *words)
