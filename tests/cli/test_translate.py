"""`mlhpc translate`: what it prints is read back as `mlhpc train --config` reads it."""

import importlib
import json
import re
import subprocess
import sys
import tarfile
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from hypothesis import HealthCheck, given
from hypothesis import settings as examples
from hypothesis import strategies as st
from pytest import approx

from mlhpc.cli.main import main
from mlhpc.core.config import loader, merging, registry, schema
from mlhpc.core.config.settings import Settings, plan_batches
from mlhpc.core.translate.argv import by_name
from mlhpc.core.translate.tables import Translation
from mlhpc.errors import InputError
from mlhpc.formats import logs
from tests.support.commands import mlhpc, shared
from tests.support.training import golden, hparams, metrics, parity_weights, settings_of, train
from tests.support.translating import cosmoflow_words, deepcam_words, oc20_words

BENCHMARKS = ("cosmoflow", "deepcam", "oc20", "openfold")
COSMO = """\
output_dir: results/first
mlperf: {org: 0123, division: closed, status: cloud, platform: SUBMISSION_PLATFORM_PLACEHOLDER}
data:
    name: cosmo
    data_dir: $COSMO_DATA/v2
    compression: GZIP
    n_train: 524_288
    n_valid: 65536
    sample_shape: [128, 128, 128, 4]
    batch_size: 4
    n_epochs: 128
    shard: True
    apply_log: yes
    stage_dir:
model: {name: cosmoflow, input_shape: [128, 128, 128, 4], target_size: 4, hidden_activation: ReLU, l2: 1e-2}
optimizer: {name: SGD, momentum: 0.9}
lr_schedule:
    base_lr: 0.0025
    scaling: sqrt
    base_batch_size: 32
    n_warmup_epochs: 2
    decay_schedule:
        16: 0.25  # é
train: {loss: mse, metrics: [mean_absolute_error], target_mae: 0.2}
"""


class Translated(NamedTuple):
    settings: Settings
    notes: str


@pytest.fixture
def translate(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(benchmark, *words, log=None):
        status = main(["translate", benchmark, *map(str, ["--from-log", log] if log else ["--", *words])])
        text, notes = capsys.readouterr()
        assert status == 0, notes
        (tmp_path / "translated.yaml").write_text(text)
        return Translated(loader.load(registry.find(benchmark), tmp_path / "translated.yaml"), notes)

    return run


@pytest.fixture
def refusal(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*words):
        status = main(["translate", *map(str, words)])
        text, message = capsys.readouterr()
        assert (status, text) == (2, ""), message
        return message

    return run


@pytest.mark.parametrize(("benchmark", "seed", "size"), [("cosmoflow", 0, 4), ("deepcam", 333, 1), ("oc20", 0, 8)])
def test_no_arguments_give_the_references_defaults(translate, benchmark, seed, size):
    settings, notes = translate(benchmark)
    assert (settings.seed, settings.batch_size, settings.precision) == (seed, size, "fp32")
    assert settings.hparams == settings_of(benchmark, "preset=reference").hparams
    assert settings.checkpoint.never == (benchmark == "deepcam")
    assert "no data is named" in notes


@pytest.mark.parametrize(
    ("benchmark", "start"),
    [("deepcam", "## 9. Reference flags"), ("cosmoflow", "## 7. Reference flags"), ("oc20", "| Setting | Meaning")],
)
def test_every_flag_and_key_of_the_specification_has_a_rule(benchmark, start):
    text = shared(f"spec/{benchmark}.md").read_text().partition(start)[2].partition("\n## ")[0]
    cells = " ".join(line.split("|")[1] for line in text.splitlines() if line.startswith("|"))
    tables = importlib.import_module(f"mlhpc.benchmarks.{benchmark}.translation")
    flags = {name for usage in tables.FLAGS for name in usage.split()[0].split("|")}
    names = [name.split()[0] for name in re.findall(r"`([^`]+)`", cells)]
    assert len(names) > 20
    for name in names:
        assert name in flags if name.startswith("-") else any(name in key for key in tables.KEYS), name


@pytest.mark.parametrize("benchmark", BENCHMARKS)
def test_every_flag_changes_a_setting_or_is_reported_or_refused(benchmark, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    description = registry.find(benchmark)
    flags = importlib.import_module(f"mlhpc.benchmarks.{benchmark}.translation").FLAGS

    def translated(*words):
        translation = Translation(description)
        description.translator().command(translation, words)
        translation.stop_if_refused()
        return translation

    plain = translated().values
    for name, usage in zip(by_name(flags), flags, strict=True):
        try:
            translation = translated(name, *["7"] * len(usage.split()[1:]))
        except InputError as error:
            assert name in str(error) or name == "--config-yml"
        else:
            assert translation.values != plain or name in translation.no_effect, name


def test_a_deepcam_script_line(translate, tmp_path):
    settings, notes = translate(
        *("deepcam", "OMP_NUM_THREADS=2", "srun", "-n", "8", "--cpu-bind=cores", "python3", "-u", "./src/train.py"),
        *("--wireup_method", "nccl-slurm", "--run_tag", "a: #b.py", "--output_dir=runs é", "--data_dir", "All-Hist"),
        *("--local_batch", "2", "--max_inter_threads", "4", "--optimizer", "LAMB", "--optimizer_betas", ".8", "0.95"),
        *("--start_lr=1", "--start_lr=4e-3", "--lr_warmup_steps", "100", "--channels", "0", "2", "--adam_eps", "1e-8"),
        *("--lr_schedule", "type=multistep,milestones=2048 4096,decay_rate=0.1,t_max=5", "--save_frequency", "2\r"),
    )
    assert (settings.out, settings.data.dir) == (tmp_path / "runs é/a: #b.py", tmp_path / "All-Hist")
    assert (settings.batch_size, settings.data.workers, settings.checkpoint.epochs) == (2, 2, 2)
    wanted = [
        "optimizer_betas=[0.8,0.95]",
        "weight_decay=1e-6",
        "channels=[0,2]",
        "gradient_accumulation_frequency=null",
    ]
    assert settings.hparams == settings_of("deepcam", "preset=rcp-512", *(f"hparams.{pair}" for pair in wanted)).hparams
    assert settings.submission.division == "closed"
    for name in ("srun -n 8", "--wireup_method", "--adam_eps", "--lr_schedule t_max"):
        assert re.search(f"no effect: .*{name}", notes)


@pytest.mark.parametrize(
    "words",
    [
        ["torchrun", "--nproc-per-node", "4", "train.py", "--seed", "5"],
        ["srun", "apptainer", "exec", "--", "image.sif", "python", "bind.py", "python", "train.py", "--see=5"],
        ["srun", "bash", "-c", "python train.py \\\n --seed 5"],
        ["python train.py --seed '5'"],
        ["--seed 5"],
    ],
)
def test_whatever_starts_the_script_is_passed_over(translate, words):
    assert translate("deepcam", *words).settings.seed == 5


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_cosmoflows_flags_override_its_file(translate, tmp_path, monkeypatch, encoding):
    monkeypatch.setenv("COSMO_DATA", "/data")
    Path("run.yaml").write_text(COSMO, encoding, newline="\r\n")
    words = ["-dv", "--batch-size", "1", "run.yaml", "--hidden-act", "LeakyReLU", "--amp", "--lr", "0.5"]
    settings, notes = translate("cosmoflow", *words, "--intra-threads=3")
    assert (settings.batch_size, settings.precision, settings.target, settings.threads) == (1, "fp16", 0.2, 3)
    assert (settings.out, settings.data.dir) == (tmp_path / "results/first", Path("/data/v2"))
    assert (settings.data.train_samples, settings.data.stage_dir, settings.hparams.l2) == (524288, None, 0.01)
    assert list(vars(settings.submission).values()) == ["0123", "closed", "cloud", "unspecified"]
    assert list(vars(settings.hparams.lr_schedule).values()) == [0.0025, "sqrt", 32, 2, {16: 0.25}]
    assert all(part in notes for part in ("no effect: --lr:", "--distributed", "--verbose", "is a placeholder"))


def test_cosmoflows_schedules_give_the_references_rates(translate):
    gold = golden("cosmoflow")
    for table in gold["lr_tables"]:
        values = {name: value for name, value in table["settings"].items() if value}  # the rest by omission
        batch = values.pop("global_batch_size")
        Path("run.yaml").write_text(json.dumps({"lr_schedule": values}))
        schedule = translate("cosmoflow", "run.yaml").settings.hparams.lr_schedule
        rates = [schedule.rate(batch, epoch) for epoch in range(len(table["lr"]))]
        assert rates == approx(table["lr"], rel=gold["tolerances"]["lr_rel"])


def test_without_a_schedule_the_rate_flag_counts(translate):
    Path("configs").mkdir()
    Path("configs/cosmo.yaml").write_text("optimizer: {name: SGD}")
    found = translate("cosmoflow", "--lr", "0.5").settings.hparams
    assert (found.momentum, [found.lr_schedule.rate(8, epoch) for epoch in (0, 99)]) == (0, [0.5, 0.5])


def test_oc20_merges_includes_then_the_file_then_overrides(translate, tmp_path):
    folder = tmp_path / "checkout/configs"
    folder.mkdir(parents=True)
    (folder / "base.yml").write_text(
        "trainer: mlperf_forces\nlogger: {name: wandb}\nslurm: {constraint: gpu}\n"
        "dataset: [{src: old, normalize_labels: true, grad_target_std: 3}, {src: old}]\n"
        "task: {mlperf_org: Centre, mlperf_division: open, target_forces_mae: 0.05, labels: [potential energy],\n"
        "  train_on_free_atoms: true}\n"
        "optim: {batch_size: 2, lr_initial: 0.1, lr_gamma: 0.5, num_workers: 3, optimizer: FusedAdam,\n"
        "  energy_coefficient: 0, force_coefficient: 50}\n"
    )
    (folder / "run.yml").write_text(
        "includes: [configs/base.yml]\noptim: {lr_initial: 1e-3, batch_size: 4}\nnotes: mine\n"
        "dataset: [{src: train, normalize_labels: true}, {src: val}]\n"
    )
    settings, notes = translate(
        *(
            "oc20",
            "python",
            "-m",
            "torch.distributed.launch",
            "main.py",
            "--mode=train",
            "--config",
            folder / "run.yml",
        ),
        *("--optim.batch_size=16", "--optim.lr_milestones=[100, 200]", "--model.num_blocks=2", "--slurm.mem=8"),
        *("--task.mlperf_platform='a=b'", "--distributed", "--cpu", "--amp", "--run-dir", "runs", "--identifier", "x"),
    )
    wanted = {"lr_initial": 0.001, "lr_gamma": 0.5, "lr_milestones": [100, 200], "num_blocks": 2}
    assert settings.hparams == settings_of("oc20", "preset=reference", *hparams(wanted)).hparams
    assert (settings.batch_size, settings.data.workers, settings.target) == (16, 3, 0.05)
    assert [settings.data.train_dir, settings.data.val_dir, settings.out] == [
        tmp_path / name for name in ("train", "val", "runs/x")
    ]
    assert (settings.device, settings.precision) == ("cpu", "fp32")
    assert list(vars(settings.submission).values()) == ["Centre", "open", "onprem", "a=b"]
    assert all(part in notes for part in ("logger", "slurm", "trainer", "notes in", "has no model"))


OC20 = {
    "dataset": {
        "train": {"src": "t", "normalize_labels": True, "grad_target_std": 2.5},
        "val": {"src": "v"},
        "test": {},
    },
    "task": {"train_on_free_atoms": True, "target_forces_mae": 0.036},
    "model": {"hidden_channels": 192, "out_emb_channels": 192, "num_blocks": 3, "cutoff": 6},
    "optim": {"energy_coefficient": 0, "force_coefficient": 50, "loss_force": "mae", "weight_decay": 0},
    "hide_eval_progressbar": True,
}


def oc20_file(without=None, **optim):
    content = json.loads(json.dumps(OC20))
    content["optim"] |= optim
    if without:
        *sections, name = without.split(".")
        del merging.item_at(content, sections)[name]
    Path("run.yml").write_text(json.dumps(content))
    return ["--config-yml", "run.yml"]


@pytest.mark.parametrize(
    ("absent", "key", "value"),
    [
        (None, "hparams.grad_target_std", 2.5),
        ("task.target_forces_mae", "target", 0),
        ("optim.force_coefficient", "hparams.force_coefficient", 30),
        ("optim.energy_coefficient", "hparams.energy_coefficient", 1),
        ("model.num_blocks", "hparams.num_blocks", 4),
        ("dataset.train.normalize_labels", "hparams.grad_target_std", 1),
    ],
)
def test_an_absent_oc20_key_gets_the_value_of_the_references_code(translate, absent, key, value):
    settings, notes = translate("oc20", *oc20_file(absent))
    assert schema.flat(settings)[key] == value and (absent is None or f"has no {absent}" in notes)
    assert (settings.data.train_dir.name, settings.data.val_dir.name) == ("t", "v")


@pytest.mark.parametrize("absent", ["task.train_on_free_atoms", "model.cutoff"])
def test_an_absent_oc20_key_that_would_give_another_run_is_refused(refusal, absent):
    assert f"{absent}, which run.yml leaves to the reference's code" in refusal("oc20", "--", *oc20_file(absent))


def test_a_trained_energy_is_translated_for_the_open_division(translate):
    energy = ["--dataset.train.target_mean=-1.5", "--dataset.train.target_std=2.5"]
    settings, notes = translate("oc20", *oc20_file(energy_coefficient=2, loss_energy="mae"), *energy)
    assert (settings.hparams.energy_coefficient, settings.hparams.target_mean) == (2, -1.5)
    assert "open division" in notes and "fixes hparams.energy_coefficient at 0.0" in settings.closed_deviations()


def test_oc20s_further_keys_are_known(translate, refusal):
    settings, notes = translate("oc20", *oc20_file(scheduler="Null", warmup_factor=-1, checkpoint_every=500))
    assert (settings.hparams.warmup_steps, settings.hparams.lr_milestones) == (0, [])
    assert all(name in notes for name in ("checkpoint_every", "hide_eval_progressbar", "optim.warmup_factor"))
    assert "optim.batch_size, optim.max_epochs, optim.lr_initial: not given" in notes
    translate("oc20", *oc20_file(optimizer_params={"betas": [0.9, 0.999], "eps": 1e-8, "amsgrad": False}))
    assert "torch's defaults" in refusal("oc20", "--", *oc20_file(optimizer_params={"betas": [0.8, 0.999]}))
    for key, value in [("loss_force", "l2mae"), ("weight_decay", 0.1), ("scheduler", "ReduceLROnPlateau")]:
        assert f"optim.{key} in run.yml: it is" in refusal("oc20", "--", *oc20_file(**{key: value}))


def test_a_value_without_effect_is_not_held_to_a_range(translate, refusal):
    words = ["--lr_schedule", "type=cosine_annealing,t_max=9", "--lr_warmup_factor", "0"]
    settings, notes = translate("deepcam", *words)
    assert not settings.closed_deviations() and "no effect: --lr_warmup_factor" in notes
    assert "must be at least 1" in refusal("deepcam", "--", *words, "--lr_warmup_steps", "5")
    assert settings_of("deepcam", "hparams.lr_warmup_factor=0").hparams.lr_warmup_factor == 0
    Path("run.yaml").write_text("lr_schedule: {base_lr: 0.1, base_batch_size: 0}")
    assert translate("cosmoflow", "run.yaml").settings.hparams.lr_schedule.rate(8, 0) == 0.1


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("deepcam -- --json", "--json: the reference has no such flag"),
        ("deepcam -- --help", "--help starts no run"),
        ("deepcam -- --config x.yaml", "--config: the reference has no such flag"),
        ("deepcam -- --start_rl 1 --seed x", "did you mean --start_lr?\n  --seed: seed must be a whole number"),
        ("deepcam -- train.py \u2013seed 1", "typographic dash"),
        ("cosmoflow -- emtpy.yaml", "did you mean empty.yaml?"),
        ("cosmoflow -- configs/far.yaml", "the path starts at"),
        ("deepcam -- --lr 1", "ambiguous option"),
        ("deepcam -- --optimizer_betas 0.9", "expected 2 arguments"),
        ("deepcam -- --lr_schedule type=multistep,milestones=1,2", "'2' is not KEY=VALUE"),
        ("deepcam -- --lr_schedule type=multistep,milestones=1", "needs decay_rate"),
        ("deepcam -- --lr_schedule type=multistep,milestones=1 2,decay_rate=1", "in quotes"),
        ("deepcam -- sbatch job.sh", "names no .py script"),
        ("cosmoflow -- --optimizer Adam", "--optimizer: it is 'Adam', but SGD is the only"),
        ("cosmoflow -- absent.yaml", "cannot read absent.yaml"),
        ("cosmoflow -- empty.yaml", "holds no settings"),
        ("cosmoflow -- code.yaml", "not valid YAML"),
        ("cosmoflow -- ours.yaml", "a config file of mlhpc already"),
        ("cosmoflow -- typo.yaml", "model.droput in typo.yaml: this key is not known"),
        ("oc20 -- --mode predict", "only trains and validates"),
        ("oc20 -- --optim.energy_coefficient=1 --dataset.train.target_std=2", "both have one unit"),
        ("oc20 -- --optim.lr_intial=1", "did you mean optim.lr_initial?"),
        ("oc20 -- --optim.batch_size 4", "--optim.batch_size=VALUE"),
        ("oc20 -- --optim=4", "must hold keys with values"),
        ("oc20 -- --optim.lr_milestones=[open('ran','w')]", "must be a whole number"),
        ("oc20 -- --config-yml loop.yaml", "includes itself"),
        ("oc20 --from-log ours.yaml", "holds no MLLOG record"),
        ("oc20 --from-log ours.yaml -- --amp", "either --from-log or a command line"),
        ("-- --amp", "name a benchmark"),
    ],
)
def test_refusals_name_the_word_and_the_cause(refusal, line, said):
    Path("code.yaml").write_text("data: !!python/object/apply:builtins.open [ran, w]")
    Path("empty.yaml").touch()
    Path("ours.yaml").write_text("preset: reference")
    Path("typo.yaml").write_text("model: {droput: 0}")
    Path("loop.yaml").write_text("includes: [loop.yaml]")
    assert said in refusal(*line.split())
    assert not Path("ran").exists()


@examples(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=15)
@given(st.floats(0, 10), st.text(st.characters(exclude_characters="\0/\r"), min_size=1).map("run{}x".format))
def test_numbers_and_text_arrive_unchanged(translate, rate, tag):
    settings = translate("deepcam", f"--start_lr={rate!r}", f"--run_tag={tag}").settings
    assert (settings.hparams.start_lr, settings.out.name) == (rate, tag)


def test_json_holds_the_config_and_the_notes_and_torch_is_not_imported():
    code = "import sys; from mlhpc.cli.main import main; main(sys.argv[1:]); assert 'torch' not in sys.modules"
    code += "; from mlhpc.benchmarks.oc20 import translation; from mlhpc.benchmarks.deepcam import translation"
    code += "; import mlhpc.formats.logs; assert 'torch' not in sys.modules"
    words = ["translate", "cosmoflow", "--json", "--", "--wandb", "--seed", "3"]
    document = json.loads(subprocess.run([sys.executable, "-c", code, *words], capture_output=True, check=True).stdout)
    assert (document["config"]["benchmark"], document["config"]["seed"]) == ("cosmoflow", 3)
    assert [entry["name"] for entry in document["no_effect"]] == ["--wandb"]
    assert len(document["warnings"]) == 2


def assert_same_run(translated, parity):
    """But for what does not bear on the numbers. The parity tests leave the seed to chance."""
    aside = ("preset", "seed", "out", "submission.", "checkpoint.", "data.generate.")
    ours, theirs = (
        {key: value for key, value in schema.flat(settings).items() if not key.startswith(aside)}
        for settings in (translated, parity)
    )
    assert ours == theirs


def test_deepcams_parity_runs_get_the_parity_tests_settings(translate):
    for run in golden("deepcam")["runs"].values():
        values = dict(run["hyperparameters"])
        translated = translate("deepcam", *deepcam_words(values, "/start.cpt")).settings
        _, size, epochs = (values.pop(key) for key in ("ranks", "local_batch_size", "epochs"))
        words = ["weights=/start.cpt", f"data.dir={shared('parity/deepcam/data')}", "log_every=1", "precision=fp32"]
        words += [f"batch_size={size}", f"max_epochs={epochs}", *hparams(values)]
        assert_same_run(translated, settings_of("deepcam", *words))


def test_cosmoflows_parity_run_gets_the_parity_tests_settings(translate, tmp_path):
    values = dict(golden("cosmoflow")["hyperparameters"])
    Path("start.h5").touch()
    translated = translate("cosmoflow", *cosmoflow_words(values, "start.h5", tmp_path)).settings
    others = {"batch_size": "batch_size", "n_epochs": "max_epochs", "sample_shape": "data.sample_shape"}
    others |= {"n_train": "data.train_samples", "n_valid": "data.eval_samples"}
    words = [f"{key}={values.pop(name)}" for name, key in others.items()]
    words += ["weights=checkpoint-000.h5", f"data.dir={shared('parity/cosmoflow/data')}", "precision=fp32"]
    assert_same_run(translated, settings_of("cosmoflow", *words, *hparams(values)))


def test_oc20s_parity_run_passes_through_translate_and_its_log_gives_the_settings_back(translate, tmp_path):
    gold, out = golden("oc20"), tmp_path / "run"
    state = {f"module.{name}": torch.from_numpy(value) for name, value in parity_weights("oc20").items()}
    torch.save({"state_dict": state}, "start.pt")
    words = oc20_words(gold["hyperparameters"], "start.pt", tmp_path)
    Path("run.yaml").write_text(mlhpc("translate", "oc20", "--", *words).stdout)
    train("oc20", out, "--config", tmp_path / "run.yaml")
    tolerances = gold["tolerances"]
    for line, step in zip(metrics(out), gold["steps"], strict=True):
        assert line["lr"] == approx(step["lr"], rel=tolerances["lr_rel"], abs=0)
        assert line["train_loss"] == approx(step["train_loss"], rel=tolerances["run_loss_rel"])
        assert line["eval_loss"] == approx(step["eval_loss"], rel=tolerances["run_loss_rel"])
        assert line["eval_metric"] == approx(step["eval_mae"], rel=tolerances["run_mae_rel"])
    borrowed = translate("oc20", log=out / "mllog.txt").settings
    assert (borrowed.global_batch_size, borrowed.seed) == (4, None)
    assert borrowed.hparams == loader.load(registry.find("oc20"), Path("run.yaml")).hparams


def write_log(*records):
    lines = [
        json.dumps({"time_ms": 1, "key": key, "value": value, "metadata": {}})
        for values in records
        for key, value in values.items()
    ]
    Path("log.txt").write_text("".join(f" 0: :::MLLOG {line}\r\n" for line in lines))
    return "log.txt"


def test_a_deepcam_log_keeps_the_update_and_the_span_of_batch_norm(translate, refusal):
    records = {"submission_benchmark": "deepcam", "global_batch_size": "64", "number_of_ranks": 8, "opt_lr": 0.002}
    records |= {"gradient_accumulation_frequency": 2, "opt_name": "FusedAdamW", "opt_momentum": 1}
    settings, notes = translate("deepcam", log=write_log(records, records))
    assert list(vars(plan_batches(settings, 4, 4)).values()) == [4, 8, 4]
    assert (settings.hparams.optimizer, settings.hparams.lr_schedule) == ("AdamW", None)
    assert "opt_momentum" in notes and "no opt_betas" in notes
    assert "opt_eps in log.txt" in refusal("--from-log", write_log(records, {"opt_eps": 1e-8}))
    assert "a single run" in refusal("--from-log", write_log(records, {"opt_lr": 0.1}))
    assert "not of oc20" in refusal("oc20", "--from-log", write_log(records))
    assert "no whole record of global_batch_size" in refusal("oc20", "--from-log", write_log({"seed": 1}))


@pytest.mark.parametrize(
    ("batch", "factor", "exact"), [(32, 4, True), (512, 8**0.5, True), (64, 0.5, True), (8, 3, False)]
)
def test_a_cosmoflow_log_keeps_its_peak_and_warm_up(translate, batch, factor, exact):
    names = ("warmup_epochs", "warmup_factor", "decay_boundary_epochs", "decay_factor")
    records = {f"opt_learning_rate_{name}": value for name, value in zip(names, (2, factor, [4, 6], 0.25), strict=True)}
    log = write_log(records, {"global_batch_size": batch, "opt_base_learning_rate": 0.004, "opt_name": "SGD"})
    settings, notes = translate("cosmoflow", log=log)
    schedule = settings.hparams.lr_schedule
    assert schedule.rate(batch, 2) == approx(0.004)
    assert (schedule.rate(batch, 0) == approx(0.004 / factor)) == exact == ("the warm-up factor is" not in notes)
    assert schedule.decay_schedule == {4: 0.25, 6: 0.0625} and "from the preset rcp-32" in notes


def first_logs(folder):
    for archive in sorted(shared("real/results").glob("*.tar.xz")):
        with tarfile.open(archive) as members:
            seen = set()
            for member in members:
                path = Path(member.name)
                if (
                    re.fullmatch(r"(strong|weak)/\w+/result_.*\.txt", "/".join(path.parts[-3:]))
                    and path.parent not in seen
                ):
                    seen.add(path.parent)
                    (folder / "log.txt").write_bytes(members.extractfile(member).read())
                    yield path.parent, folder / "log.txt"


def test_every_published_result_can_be_borrowed(translate, tmp_path):
    found = {}
    for folder, log in first_logs(tmp_path):
        records = logs.read(log)[0]
        values = {record.key: record.value for record in records}
        settings = found[folder.parts[-3], folder.name] = translate(folder.name, log=log).settings
        batch, borrowed = settings.global_batch_size, settings.hparams
        left_out = values["gradient_accumulation_steps"] if folder.name == "openfold" else 1
        assert batch == values["global_batch_size"] * left_out
        assert settings.max_epochs >= sum(record.key == "epoch_stop" for record in records)
        assert settings.submission.division == values["submission_division"] and not settings.closed_deviations()
        if folder.name == "deepcam":
            assert borrowed.start_lr == approx(values["opt_lr"], rel=1e-7)
            assert borrowed.lr_schedule.milestones == values.get("scheduler_milestones")
        elif folder.name == "openfold":
            assert borrowed.base_lr == values["opt_base_learning_rate"]
        elif folder.name == "oc20":
            assert borrowed.lr_initial == values["opt_base_learning_rate"]
            assert borrowed.lr_milestones == values["opt_learning_rate_decay_boundary_steps"]
        else:
            schedule = borrowed.lr_schedule
            assert schedule.rate(batch, schedule.n_warmup_epochs) == approx(values["opt_base_learning_rate"])
            for record in records:  # NVIDIA's code logs each epoch's rate, and 0 once it has converged
                if record.key == "epoch_start" and (record.about("lr") or [0])[0]:
                    assert schedule.rate(batch, record.about("epoch_num") - 1) == approx(record.about("lr")[0])
    assert len(found) >= 26
    for system, benchmark, preset in [
        ("perlmutter_128x4", "cosmoflow", "rcp-512"),
        ("fugaku_512xA64FX_tensorflow_closed", "cosmoflow", "rcp-512"),
        ("perlmutter_128x4", "oc20", "rcp-2048"),
    ]:
        assert found[system, benchmark].hparams == settings_of(benchmark, f"preset={preset}").hparams
    assert found["perlmutter_512x4", "deepcam"].hparams.start_lr == 0.0055
