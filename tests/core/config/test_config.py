import codecs
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlhpc.core.config import loader, registry, schema
from mlhpc.core.config.settings import plan_batches
from mlhpc.core.training import eligibility
from mlhpc.errors import InputError
from mlhpc.formats.reasons import Deviation
from mlhpc.launch.config import request
from tests.support.commands import REPOSITORY, mlhpc, mlhpc_json
from tests.support.training import settings_of

TEXT = "preset: rcp-64\nhparams:\n  l2: 1e-3\ndata:\n  dir: /data/my sets/a=b/été\nsubmission.org: 0123\n"
BENCHMARKS = ["cosmoflow", "deepcam", "oc20", "openfold"]
PRESETS = [(name, preset) for name in BENCHMARKS for preset in registry.find(name).preset_names]


@pytest.mark.parametrize(
    "content",
    [TEXT.encode(), codecs.BOM_UTF8 + TEXT.encode(), TEXT.replace("\n", "\r\n").encode(), TEXT.encode("utf-16")],
)
def test_files_work_as_people_save_them(content, tmp_path):
    path = tmp_path / "my config=é.yml"
    path.write_bytes(content)
    settings = loader.load(registry.find("cosmoflow"), path, ["hparams.dropout=.25"])
    assert (settings.global_batch_size, settings.hparams.l2, settings.hparams.dropout) == (64, 0.001, 0.25)
    assert (str(settings.data.dir), settings.submission.org) == ("/data/my sets/a=b/été", "0123")


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("seed: 1\nseed: 2", "line 2: not valid YAML: seed is given twice"),
        ("hparams:\n\tl2: 1", "indent with spaces"),
        ("submission:\n  org: Lab: west", "line 2: not valid YAML"),
        ('out: "runs\\mine"', "in 'single quotes'"),
        ("hparams: {learning_rate: 1}", "did you mean hparams.lr_schedule.base_lr or optim.lr?"),
        ("momentun: 1", "did you mean hparams.momentum or optim.momentum?"),
        ("", "is empty"),
        ("seed:\N{NO-BREAK SPACE}1\nout: a", "no-break spaces"),
        ("- seed", "key: value"),
        ("l2: 1", "did you mean hparams.l2?"),
        ("batch_size: 2.5", "batch_size must be a whole number"),
        ("benchmark: oc20", "it is for oc20"),
        ("format: 99", "upgrade mlhpc"),
        ("seed: !!python/object/apply:os.getpid []", "not valid YAML"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(content, said, tmp_path):
    (tmp_path / "bad.yaml").write_text(content)
    with pytest.raises(InputError, match=r"bad\.yaml") as error:
        loader.load(registry.find("cosmoflow"), tmp_path / "bad.yaml")
    assert said in str(error.value)


def test_keys_merge_but_tables_and_typed_schedules_are_replaced():
    schedule = settings_of(
        "cosmoflow", "preset=rcp-512", 'hparams.lr_schedule={decay_schedule:{"3":0.5}}'
    ).hparams.lr_schedule
    assert (schedule.base_lr, schedule.decay_schedule) == (0.006, {3: 0.5})
    assert settings_of("cosmoflow", "preset=rcp-32").hparams.lr_schedule.decay_schedule == {4: 0.25, 6: 0.0625}
    schedule = settings_of("deepcam", "preset=rcp-256", "hparams.lr_schedule.milestones=[5]").hparams.lr_schedule
    assert (schedule.milestones, schedule.decay_rate) == ([5], 0.1)
    schedule = settings_of(
        "deepcam", "preset=rcp-256", "hparams.lr_schedule={type:cosine_annealing,t_max:9}"
    ).hparams.lr_schedule
    assert (schedule.milestones, schedule.t_max) == (None, 9)


@pytest.mark.parametrize(("benchmark", "preset"), PRESETS)
def test_presets_survive_saving_and_hold_their_batch(benchmark, preset, tmp_path):
    description, settings = registry.find(benchmark), settings_of(benchmark, f"preset={preset}")
    (tmp_path / "config.yaml").write_text(loader.dump(benchmark, settings))
    assert loader.load(description, tmp_path / "config.yaml") == settings
    if preset.startswith("rcp"):
        assert (settings.submission.division, settings.closed_deviations(), settings.model_deviations()) == (
            "closed",
            [],
            [],
        )
        for ranks in (1, 8, 32):
            assert plan_batches(settings, ranks, description.batch_size).effective == int(preset[4:])


def test_deepcam_warns_when_batch_norm_spans_other_samples_than_at_the_convergence_point():
    for size, warned in (("auto", False), (2, True)):
        settings = settings_of("deepcam", "preset=rcp-128", f"batch_size={size}")
        assert bool(settings.review(plan_batches(settings, 8, 4))) == warned


@given(st.data(), st.sampled_from(BENCHMARKS), st.text("01.-e[]{}:, an'\"*&!", max_size=8))
def test_any_value_is_taken_or_refused_in_words(data, benchmark, text):
    kind = registry.find(benchmark).settings
    key = data.draw(st.sampled_from([key for key, _, _ in schema.walk(kind)]))
    try:
        assert key.partition(".")[0] in loader.read_pairs(kind, [f"{key}={text}"])
    except InputError as error:
        assert key.partition(".")[0] in str(error)


def test_list_and_help_need_no_torch():
    assert [entry["name"] for entry in mlhpc_json("list")["benchmarks"]] == BENCHMARKS
    assert "hparams.lr_schedule.base_lr=0.002" in mlhpc("list", "cosmoflow").stdout
    program = """
import contextlib, sys
from mlhpc.cli.main import COMMANDS, main
main(["list", "oc20"])
for name in COMMANDS:
    with contextlib.suppress(SystemExit):
        main([*name.split(), "--help"])
sys.exit("torch" in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_data_that_is_not_generated_starts_from_the_reference_preset(tmp_path):
    formats = REPOSITORY / "tests" / "formats"
    real, generated = settings_of("cosmoflow", f"data.dir={tmp_path}"), formats / "run-1" / "generated-data"
    assert (real.preset, real.hparams) == ("reference", settings_of("cosmoflow", "preset=reference").hparams)
    assert settings_of("oc20", f"data.train_dir={tmp_path}", f"data.val_dir={tmp_path}").preset == "reference"
    assert request.load(registry.find("deepcam"), "tts", None, [f"data.dir={tmp_path}"]).settings.preset == "reference"
    evaluated = loader.load_for_evaluation(registry.find("oc20"), None, [f"data.dir={tmp_path}", "weights=theirs.pt"])
    assert evaluated.preset == "reference"
    assert settings_of("cosmoflow", f"data.dir={generated / 'downloaded'}").preset == "reference"
    assert settings_of("oc20", f"data.train_dir={generated / 'train'}").preset == "mini"
    (tmp_path / "launch.yaml").write_text("format: 1\ndata: {dir: /data}")  # a launch of the first release
    assert loader.load(registry.find("oc20"), tmp_path / "launch.yaml").preset == "mini"
    for words in ([], [f"data.dir={generated}"], [f"data.dir={formats / 'packed-1'}"], ["data.dir=a", "preset=mini"]):
        assert settings_of("oc20", *words).preset == "mini"


@pytest.mark.parametrize(
    ("benchmark", "forbidden", "allowed"),
    [
        ("oc20", "hparams.warmup_factor=2", "hparams.warmup_factor=1"),
        ("oc20", "hparams.lr_gamma=3", "hparams.lr_gamma=0"),
        ("oc20", "hparams.lr_initial=0", "hparams.lr_initial=1"),
        ("oc20", "hparams.lr_milestones=[0]", "hparams.lr_milestones=[1]"),
        ("oc20", "hparams.weight_decay=0", "hparams.warmup_steps=0"),
        ("deepcam", "seed=0", "seed=1"),
        ("deepcam", "hparams.start_lr=0", "hparams.weight_decay=0"),
        ("deepcam", "hparams.lr_warmup_factor=0", "hparams.lr_warmup_factor=2"),
        ("deepcam", "hparams.lr_schedule.decay_rate=2", "hparams.lr_schedule.decay_rate=1"),
        ("deepcam", "hparams.lr_schedule=null", "hparams.optimizer=Adam"),
        ("cosmoflow", "hparams.momentum=0.8", "hparams.dropout=0"),
        ("cosmoflow", "hparams.lr_schedule.decay_schedule={0:0.5}", "hparams.lr_schedule.decay_schedule={1:0.5}"),
        ("cosmoflow", "hparams.lr_schedule.decay_schedule={1:1}", "hparams.lr_schedule.n_warmup_epochs=0"),
    ],
)
def test_the_closed_division_admits_only_what_the_rules_and_the_checker_do(benchmark, forbidden, allowed):
    preset = "preset=rcp-64" if benchmark == "cosmoflow" else "preset=rcp-256"
    for word, expected in ((forbidden, [Deviation.CLOSED_DIVISION]), (allowed, [])):
        found = eligibility.settings_deviations(registry.find(benchmark), settings_of(benchmark, preset, word))
        assert [reason.code for reason in found] == expected
