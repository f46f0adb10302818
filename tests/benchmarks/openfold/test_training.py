"""Updates and whole runs against parity/openfold/golden.json, and what the rules ask of a run."""

import dataclasses
import hashlib
import re
import signal
import subprocess
import time

import numpy as np
import pytest
import torch
from pytest import approx
from torch.utils._pytree import tree_leaves

import mlhpc as api
from mlhpc import rules
from mlhpc.benchmarks.openfold import reference_checkpoint
from mlhpc.benchmarks.openfold.benchmark import OpenFold, learning_rate
from mlhpc.benchmarks.openfold.data import synthetic
from mlhpc.benchmarks.openfold.settings import OpenFoldHparams
from mlhpc.benchmarks.openfold.spec import OPENFOLD
from mlhpc.core.config import initial_checkpoint, loader
from mlhpc.core.config.settings import Batching
from mlhpc.core.distributed.collectives import Group
from mlhpc.core.distributed.device import Hardware
from mlhpc.core.step.train_step import TrainStep
from mlhpc.core.step.warmup import warmed_up_step
from mlhpc.core.training import eligibility
from mlhpc.errors import InputError
from tests.support.commands import forked, shared
from tests.support.graphs import GraphHardware
from tests.support.openfold import network, save_checkpoint, stored_sample, weights
from tests.support.training import (
    TWO_RANK_BACKEND,
    Built,
    golden,
    hparams,
    launcher,
    logged,
    metrics,
    norm,
    official_checker,
    records,
    settings_of,
    train,
)

CPU = torch.device("cpu")
SHORT = ["data.generate.train=6", "data.generate.validation=2", "hparams.val_every_iters=2", "precision=fp32", "seed=3"]
RANDOM = ["hparams.dropout=true", "hparams.num_recycling_iters=1"]
slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive


@pytest.fixture(scope="module")
def gold():
    return golden("openfold")


def words_of(gold, name, folder):
    """A run's settings, with the reference's iterations turned into updates. The batch is left to the caller."""
    values, rates = dict(gold["runs"][name]["settings"]), gold["runs"][name]["update_lr"]
    accumulation, _ = values.pop("gradient_accumulation_iters"), values.pop("local_batch_size")
    epochs = values.pop("num_train_iters") // values["val_every_iters"]
    values["val_every_iters"] //= accumulation
    if accumulation > 1:
        values.update(warmup_lr_iters=values["warmup_lr_iters"] // accumulation, warmup_lr_init=rates[0])
    path = save_checkpoint(folder / "start.pt", values.pop("adam_state"))
    words = [f"weights={path}", f"data.dir={shared('parity/openfold/data')}", f"max_epochs={epochs}", "precision=fp32"]
    return [*words, *hparams(gold["network"]), *hparams(values)]


def gradient_norm(step, samples):
    return norm([norm(gradient) for gradient in step.gradients.sums]) / float(samples * step.scaler.factor)


def scores(benchmark, model, samples):
    """The loss and the lDDT of each sample."""
    with torch.no_grad():
        return [[float(value) for value in benchmark.score(model, benchmark.collate([one]))[:2]] for one in samples]


def test_four_updates_and_their_average(gold):
    wanted, tolerances = gold["updates"], gold["tolerances"]
    settings = settings_of("openfold", *hparams({**gold["network"], **wanted["settings"]}))
    benchmark, model = OpenFold(settings, {}, Batching(1, 2, 1), Hardware(CPU), Group()), network(gold["network"])
    step, before = TrainStep(benchmark, model), weights()

    def assert_validation(key, loss_rel, lddt_abs):
        found = scores(benchmark, model, map(stored_sample, wanted[key]))
        assert found == [
            [approx(v["loss"], rel=loss_rel), approx(v["lddt"], abs=lddt_abs)] for v in wanted[key].values()
        ]

    def assert_changes(key):
        changes = {name: norm(value - before[name]) for name, value in model.state_dict().items()}
        by_module = {
            part: norm([v for name, v in changes.items() if name.split(".")[0] == part]) for part in wanted[key]
        }
        assert by_module == approx(wanted[key], rel=tolerances["update_norm_rel"])

    assert_validation("initial_validation", tolerances["initial_loss_rel"], tolerances["initial_lddt_abs"])
    for update, line in enumerate(wanted["steps"]):
        step.accumulate(benchmark.collate([stored_sample(name, line["recycling"]) for name in line["files"]]))
        norm_rel, loss_rel = (
            ("update_norm_rel", "update_loss_rel") if update else ("gradient_norm_rel", "loss_term_rel")
        )
        assert gradient_norm(step, 2) == approx(line["gradient_norm"], rel=tolerances[norm_rel])
        assert benchmark.learning_rate(update, 0) == approx(line["lr"], rel=tolerances["lr_rel"])
        step.update(benchmark.learning_rate(update, 0))
        assert step.reports()[0].loss == approx(line["loss"], rel=tolerances[loss_rel])
    assert_validation("final_validation", tolerances["update_loss_rel"], tolerances["update_lddt_abs"])
    assert_changes("update_norms")
    with step.validated_weights():
        assert_validation("averaged_validation", tolerances["update_loss_rel"], tolerances["update_lddt_abs"])
        assert_changes("averaged_update_norms")


def test_a_loss_term_that_is_not_finite_gets_one_warning(gold):
    settings = settings_of("openfold", *hparams(gold["network"]))
    benchmark, sample = OpenFold(settings, {}, Batching(1, 1, 1), Hardware(CPU), Group()), stored_sample("train_0", 0)
    sample["chi_angles_sin_cos"][0] = np.nan
    with torch.no_grad():
        assert benchmark.loss(network(gold["network"]), benchmark.collate([sample])).total.isfinite()
    assert benchmark.epoch_warnings() == ["a term of the loss was not finite 1 time, and counted as 0 for its batch"]
    assert benchmark.epoch_warnings() == []


def test_learning_rates(gold):
    for table in gold["lr_tables"]:
        settings = OpenFoldHparams(**{key: table[key] for key in table.keys() - {"iterations", "lr"}})
        rates = [learning_rate(settings, iteration - 1) for iteration in table["iterations"]]
        assert rates == approx(table["lr"], rel=gold["tolerances"]["lr_rel"])


@pytest.mark.parametrize(
    "name", [pytest.param("shallow", marks=slow), pytest.param("extra", marks=exhaustive), "accumulate"]
)
def test_each_updates_gradient_and_each_chains_score(gold, name, tmp_path):
    wanted, tolerances = gold["runs"][name], gold["tolerances"]
    built = Built("openfold", *words_of(gold, name, tmp_path))
    benchmark, model, settings = built.benchmark, built.model, built.settings
    chains, batch = [built.data.validation.read(index) for index in range(3)], built.batch(built.data.train)

    def assert_lddt(line, tolerance):
        found = dict(zip(gold["splits"]["validation"], scores(benchmark, model, chains), strict=True))
        assert {chain: lddt for chain, (_, lddt) in found.items()} == approx(line["lddt_by_chain"], abs=tolerance)
        return np.mean(list(found.values()), 0)

    loss, lddt = assert_lddt(wanted["initial"], tolerances["initial_lddt_abs"])
    assert loss == approx(wanted["initial"]["eval_loss"], rel=tolerances["initial_loss_rel"])
    assert lddt == approx(wanted["initial"]["eval_lddt"], abs=tolerances["initial_lddt_abs"])
    step = TrainStep(benchmark, model)
    step.start_optimizer(benchmark.reference_adam_state(settings.weights, model))
    for update, wanted_norm in enumerate(wanted["update_gradient_norm"]):
        step.accumulate(batch)
        assert gradient_norm(step, 1) == approx(wanted_norm, rel=tolerances["run_gradient_norm_rel"])
        step.update(benchmark.learning_rate(update, 0))
        epochs, rest = divmod(update + 1, settings.hparams.val_every_iters)
        if not rest:
            with step.validated_weights():
                assert_lddt(wanted["steps"][epochs - 1], tolerances["run_lddt_abs"])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "ranks", "size", "extra"),
    [
        pytest.param("accumulate", 1, 1, []),
        pytest.param("accumulate", 1, 2, ["data.workers=1"], marks=exhaustive),
        pytest.param("accumulate", 2, 1, [], marks=exhaustive),
        pytest.param("shallow", 1, 2, ["data.workers=1"], marks=exhaustive),
        pytest.param("shallow", 2, 1, [], marks=exhaustive),
        pytest.param("extra", 2, 1, [], marks=slow),
        pytest.param("extra", 1, 2, ["recompute=1"], marks=exhaustive),
        pytest.param("extra", 1, 2, ["compile=true"], marks=exhaustive),
    ],
)
def test_a_run_from_the_references_checkpoint(gold, name, ranks, size, extra, tmp_path):
    """Every run has 2 samples in an update, which accumulation completes where the ranks hold fewer."""
    wanted, tolerances, out = gold["runs"][name], gold["tolerances"], tmp_path / "run"
    words = [*words_of(gold, name, tmp_path), "global_batch_size=2", f"batch_size={size}", "log_every=1", *extra]
    train("openfold", out, *words, TWO_RANK_BACKEND, launcher=launcher("torchrun", ranks) if ranks > 1 else None)

    accumulation, theirs = 2 // (ranks * size), wanted["settings"]["gradient_accumulation_iters"]
    losses = np.repeat(wanted["iteration_loss"][::theirs], accumulation)
    assert logged(out, "train_loss") == approx(losses.tolist(), rel=tolerances["run_loss_rel"])
    rates = logged(out, "learning_rate")[accumulation - 1 :: accumulation]
    assert rates == approx(wanted["update_lr"], rel=tolerances["lr_rel"])
    assert [[line[key] for key in ("lr", "train_loss", "eval_loss", "eval_metric")] for line in metrics(out)] == [
        [
            approx(line["lr"], rel=tolerances["lr_rel"]),
            approx(line["train_loss"], rel=tolerances["run_loss_rel"]),
            approx(line["eval_loss"], rel=tolerances["run_loss_rel"]),
            approx(line["eval_lddt"], abs=tolerances["run_lddt_abs"]),
        ]
        for line in wanted["steps"]
    ]
    assert logged(out, "global_batch_size") == [2]
    assert logged(out, "init_checkpoint_sha256sum") == [
        hashlib.sha256((tmp_path / "start.pt").read_bytes()).hexdigest()
    ]
    cycle = ("epoch_start", "epoch_stop", "eval_start", "eval_accuracy", "eval_stop")
    events = [(each["key"], each["metadata"]["epoch_num"]) for each in records(out) if each["key"] in cycle]
    assert events == [(key, 4 * (number + 1)) for number in range(len(wanted["steps"])) for key in cycle]
    evaluated = api.evaluate("openfold", weights=out, precision="fp32")
    assert evaluated["eval_metric"] == approx(metrics(out)[-1]["eval_metric"], abs=1e-6)


def losses_of(out, *words):
    api.train("openfold", dict(word.split("=") for word in [*SHORT, "max_epochs=2", *words]), out=out)
    assert not any(line["skipped_updates"] for line in metrics(out))
    return [line[key] for line in metrics(out) for key in ("train_loss", "eval_loss")]


@slow
def test_accumulation_equals_the_larger_batch_with_random_draws(tmp_path):
    words = ["global_batch_size=2", "hparams.num_recycling_iters=1", "hparams.warmup_lr_iters=0"]
    whole, accumulated = (losses_of(tmp_path / str(size), *words, f"batch_size={size}") for size in (2, 1))
    assert accumulated == approx(whole, rel=1e-4)


@exhaustive
@pytest.mark.parametrize(("precision", "tolerance"), [("fp16", 0.005), ("bf16", 0.03)])
def test_mixed_precision_follows_float32(precision, tolerance, tmp_path):
    words = ["hparams.num_recycling_iters=1", "hparams.warmup_lr_iters=0"]
    lower, full = (losses_of(tmp_path / each, *words, f"precision={each}") for each in (precision, "fp32"))
    assert lower == approx(full, rel=tolerance)


@slow
def test_graphs_replay_every_number_of_passes_from_adams_saved_state(gold, tmp_path):
    sizes = {**gold["network"], **gold["features"]["settings"], "num_recycling_iters": 1}
    settings, path = settings_of("openfold", *hparams(sizes)), save_checkpoint(tmp_path / "start.pt", True)
    final = []
    for hardware in (Hardware(CPU), GraphHardware(CPU)):
        benchmark, model = OpenFold(settings, {}, Batching(1, 1, 1), hardware, Group()), network(gold["network"])
        step = warmed_up_step(benchmark, model, [1], [])
        step.start_optimizer(benchmark.reference_adam_state(path, model))
        for name, recycling in (("train_0", 1), ("train_2", 0)):
            step.accumulate(benchmark.collate([stored_sample(name, recycling)]))
            step.update(0.01)
        final.append(step.weights()["model"])
    assert [graph.replays for graph in hardware.captured] == [1, 1, 0, 2]
    torch.testing.assert_close(*final)


def test_the_warm_up_shows_the_compiler_every_kind_of_input_that_training_has(monkeypatch):
    """torch compiles a block again for other shapes, strides or types, and gives up after 8 kinds."""
    kinds = set()

    def noting(forward, **options):
        def call(block, *inputs):
            tensors = [each for each in tree_leaves(inputs) if each is not None]
            forms = ((each.shape, each.stride(), each.dtype, each.requires_grad) for each in tensors)
            kinds.add((forward, torch.is_grad_enabled(), *forms))
            return forward(block, *inputs)

        return call

    monkeypatch.setattr(torch, "compile", noting)
    words = ["preset=mini", "compile=true", *RANDOM, "hparams.template_blocks=2", "hparams.structure_blocks=1"]
    settings = settings_of("openfold", *words)
    benchmark = OpenFold(settings, {}, Batching(1, 1, 1), Hardware(CPU), Group())
    model = benchmark.model()
    benchmark.compile(model)
    step = warmed_up_step(benchmark, model, [1], [])
    assert len(kinds) == 6  # three stacks, with and without gradients
    short = dataclasses.replace(settings.hparams, train_sequence_crop_size=15, max_templates=0, num_recycling_iters=0)
    sample = synthetic.made_up(np.random.RandomState(0), dataclasses.replace(settings, hparams=short))
    step.accumulate(benchmark.collate([sample]))
    assert len(kinds) == 6


@slow
def test_a_killed_run_resumes_to_the_same_weights_and_average(tmp_path):
    words, whole, cut = [*SHORT, *RANDOM, "max_epochs=4"], tmp_path / "whole", tmp_path / "cut"
    train("openfold", whole, *words)
    with subprocess.Popen([*forked(), "train", "openfold", f"out={cut}", *words], start_new_session=True) as process:
        while not (cut / "checkpoint.pt").exists() and process.poll() is None:
            time.sleep(0.01)
        process.send_signal(signal.SIGKILL)
    assert not (cut / "result.json").exists()
    train("openfold", cut, "resume=true")
    first, second = (torch.load(out / "checkpoint.pt", weights_only=True) for out in (whole, cut))
    for key in ("model", "unaveraged_model"):
        torch.testing.assert_close(first[key], second[key], rtol=0, atol=0)
    assert not torch.equal(*(first[key]["evoformer_stack.linear.weight"] for key in ("model", "unaveraged_model")))


def complaints(out):
    """The keys of which the official checker complains."""
    passed, text = official_checker(out / "mllog.txt")
    assert not passed
    return set(re.findall(r"(?:CHECK for|occurrences? of|checks for) '?(\w+)", text))


@slow
def test_a_closed_log_fails_the_official_checker_only_where_the_run_differs(tmp_path):
    train("openfold", tmp_path, *SHORT, "max_epochs=1", "submission.division=closed", "target=0.8")
    reduced = {"model_parameters_count", "val_every_iters", "train_sequence_crop_size", "num_recycling_iters"}
    reduced |= {"max_msa_clusters", "max_extra_msa", "max_templates"}
    assert complaints(tmp_path) == {
        "train_samples",
        "eval_samples",
        "init_checkpoint_sha256sum",
        "eval_accuracy",
        *reduced,
    }


@exhaustive
def test_the_reference_preset_fails_it_only_in_the_counts_the_checksum_and_the_target(tmp_path):
    words = ["preset=reference", "data.generate.train=2", "data.generate.validation=1", "max_steps=1"]
    train("openfold", tmp_path, *words, "checkpoint.every=never", timeout=3600)
    assert complaints(tmp_path) == {"train_samples", "eval_samples", "init_checkpoint_sha256sum", "eval_accuracy"}


@pytest.mark.parametrize("rule_set", ["1.0.0", "2.0.0"])
def test_the_earlier_rule_sets_refuse_it(rule_set):
    with pytest.raises(InputError, match=f"rule set {rule_set} does not have openfold; set rules=3.0.0"):
        settings_of("openfold", f"rules={rule_set}")


def test_the_closed_division_refuses_another_checkpoint_before_it_logs(tmp_path):
    path, out = tmp_path / "other.pt", tmp_path / "run"
    torch.save({}, path)
    with pytest.raises(InputError, match=re.escape(f"{path} has the SHA-256 checksum")):
        api.train("openfold", preset="reference", weights=path, out=out)
    assert not (out / "mllog.txt").exists()


def test_the_published_checkpoint_is_found_beside_the_data_and_keeps_a_run_official(tmp_path):
    published = rules.InitialCheckpoint("start.pt", hashlib.sha256(b"weights").hexdigest())
    description = dataclasses.replace(OPENFOLD, rules=dataclasses.replace(OPENFOLD.rules, checkpoint=published))

    def deviations(*words):
        settings = loader.load(description, None, [f"data.dir={tmp_path}", *words])
        found = eligibility.settings_deviations(
            description, settings, initial_checkpoint.checksum(description, settings)
        )
        return settings.weights, [reason.text for reason in found if "not an MLPerf" not in reason.text]

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(rules.OFFICIAL, "openfold", description.rules)
        assert deviations() == (None, ["the closed division starts from weights=start.pt"])
        path = tmp_path / "start.pt"
        path.write_bytes(b"weights")
        assert deviations() == (path, [])
        assert deviations("submission.division=open") == (path, [])  # as in a sweep
        assert deviations("submission.division=open", "weights=null") == (None, [])
        path.write_bytes(b"cut")
        assert deviations("submission.division=open", f"weights={path}") == (path, ["it starts from given weights"])
        for words in ([], [f"weights={path}", "hparams.c_m=8", "submission.division=closed"]):
            with pytest.raises(InputError, match=r"start\.pt has the SHA-256 checksum"):
                deviations(*words)


def test_the_references_other_checkpoints_load_and_damaged_state_is_refused(tmp_path):
    model, path = torch.nn.Linear(2, 3), tmp_path / "file.pt"
    state = model.state_dict()
    averaged = {f"averaged_model.module.{name}": value for name, value in state.items()}
    torch.save({**averaged, "averaged_model.n_averaged": torch.tensor(5)}, path)
    torch.testing.assert_close(reference_checkpoint.weights(path), dict(state))
    assert reference_checkpoint.adam_state(path, model) == {}

    def read(stored):
        torch.save({"alphafold_state_dict": state, "optimizer_state_dict": {"state": stored}}, path)
        return reference_checkpoint.adam_state(path, model)

    entry = {"step": 7, "exp_avg": torch.ones(3), "exp_avg_sq": torch.ones(3)}
    assert read({1: entry})[model.bias]["step"] == 7  # older versions of torch keep a plain number
    for stored in ({0: entry}, {2: entry}, {1: {"step": 7}}, {1: None}, [entry]):
        with pytest.raises(InputError, match=r"file\.pt: .*optimizer_state_dict"):
            read(stored)


def test_the_official_network_warns_if_it_starts_from_fresh_weights_on_given_data(tmp_path):
    def warnings(*words):
        settings = loader.load(OPENFOLD, words=[f"data.dir={tmp_path}", "submission.division=open", *words])
        return settings.review(Batching(1, 1, 1))

    assert "fresh weights" in warnings("preset=rcp-128")[0]
    assert not warnings("preset=rcp-128", f"weights={tmp_path / 'given.pt'}")
    assert not warnings("preset=mini")
