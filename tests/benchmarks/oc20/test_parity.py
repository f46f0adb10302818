"""Every value of parity/oc20/golden.json."""

import math

import numpy as np
import pytest
import torch
from pytest import approx

from mlhpc import api
from mlhpc.benchmarks.oc20.benchmark import learning_rate
from mlhpc.benchmarks.oc20.data import FrameSource
from mlhpc.benchmarks.oc20.layers.basis import Bases
from mlhpc.benchmarks.oc20.model import DimeNetPlusPlus
from mlhpc.errors import InputError
from tests.support.commands import mlhpc, shared
from tests.support.training import (
    Built,
    each_way,
    evaluate,
    final_weights,
    golden,
    hparams,
    metrics,
    norm,
    parity_weights,
    predicted_figures,
    settings_of,
    train,
)

STD = 2.887317180633545


@pytest.fixture(scope="module")
def gold():
    return golden("oc20")


@pytest.fixture(scope="module")
def given(tmp_path_factory):
    path = tmp_path_factory.mktemp("oc20") / "checkpoint.pt"
    state = {f"module.module.{name}": torch.from_numpy(value) for name, value in parity_weights("oc20").items()}
    units = {"mean": torch.tensor(0.0), "std": torch.tensor(STD)}
    torch.save({"state_dict": state, "normalizers": {"target": units, "grad_target": units}, "epoch": 0}, path)
    return [f"weights={path}", f"data.dir={shared('parity/oc20/data')}"]


def test_databases_hold_the_references_frames(gold):
    tolerances = gold["tolerances"]
    for folder, split, count in (("train", "train", 4), ("val", "val", 3), ("val_new", "val", 2)):
        frames = FrameSource(shared(f"parity/oc20/data/{folder}"))
        assert frames.count == len(gold["samples"][split])
        for index, wanted in enumerate(gold["samples"][split][:count]):
            fields, sample = frames.fields(index), frames.read(index)
            (source, target), offsets = sample["edge_index"], sample["cell_offsets"]
            pos, cell = sample["pos"].astype(float), sample["cell"].astype(float)
            undoes = (source[:, None] == target) & (offsets[:, None] + offsets == 0).all(-1)
            lengths = np.linalg.norm(pos[source] - pos[target] + offsets @ cell, axis=1)
            assert {
                "sid": fields["sid"],
                "fid": fields["fid"],
                "atoms": len(pos),
                "free_atoms": (~sample["fixed"]).sum(),
                "y": approx(fields["y"], abs=tolerances["y_abs"]),
                "edges": len(source),
                "max_in_degree": np.bincount(target).max(),
                "max_out_degree": np.bincount(source).max(),
                "self_edges": (source == target).sum(),
                "distance_sum": approx(lengths.sum(), rel=tolerances["distance_sum_rel"]),
                "triplets": ((target[:, None] == source) & ~undoes).sum(),
            } == wanted


def assert_same_frame(ours, theirs):
    """The reference's converter often spends one of an atom's 50 places on the atom itself, and so keeps 49."""
    for name in ("pos", "cell", "force", "fixed", "atomic_numbers"):
        np.testing.assert_array_equal(ours[name], theirs[name], strict=True)

    def lengths(sample, atom):
        (source, target), pos = sample["edge_index"], sample["pos"].astype(float)
        return np.sort(
            np.linalg.norm(pos[source] - pos[target] + sample["cell_offsets"] @ sample["cell"], axis=1)[target == atom]
        )

    for atom in range(len(ours["pos"])):
        found, stored = lengths(ours, atom), lengths(theirs, atom)
        assert len(found) == len(stored) or (len(found), len(stored)) == (50, 49)
        np.testing.assert_allclose(found[: len(stored)], stored, 1e-6)


def test_a_frame_stored_without_edges_gets_them():
    new, old = (FrameSource(shared(f"parity/oc20/data/{folder}")) for folder in ("val_new", "val"))
    assert "edge_index" not in new.fields(2)
    assert_same_frame(new.read(2), old.read(2))


def test_converting_the_raw_frames_gives_the_references(gold, tmp_path):
    mlhpc("data", "convert", "oc20", shared("parity/oc20/data/raw"), tmp_path)
    for split in ("train", "val"):
        folders = tmp_path / split, shared(f"parity/oc20/data/{split}")
        ours, theirs = map(FrameSource, folders)
        assert ours.count == theirs.count
        assert len({(folder / "data_log.0000.txt").read_text().strip() for folder in folders}) == 1
        for index in range(ours.count):
            assert_same_frame(ours.read(index), theirs.read(index))
            mine, wanted = ours.fields(index), theirs.fields(index)
            assert mine.keys() == wanted.keys()
            assert mine["y"] == approx(wanted["y"], abs=gold["tolerances"]["y_abs"])
            for name in mine.keys() - {"y", "edge_index", "cell_offsets"}:
                np.testing.assert_array_equal(mine[name], wanted[name], strict=True)


def test_bases(gold):
    wanted, bases = gold["basis"], Bases(6, 7, 6.0)
    bases.freq.copy_(torch.from_numpy(parity_weights("oc20")["rbf.freq"]))
    distances, cosines = torch.tensor(wanted["distance"]), torch.tensor(wanted["angle"]).cos()
    angular = bases.angular(cosines, torch.tensor(True)).T
    sbf = (bases.bessel(distances)[0].view(-1, 7, 6) * angular[:, :, None]).flatten(1)
    np.testing.assert_allclose(bases.radial(distances)[0], wanted["rbf"], 0, gold["tolerances"]["basis_abs"])
    np.testing.assert_allclose(sbf, wanted["sbf"], 0, gold["tolerances"]["basis_abs"])


def predict(built, source):
    with torch.no_grad(), built.hardware.autocast():
        energies, forces = built.model(built.batch(source))
    sizes = [len(source.read(index)["pos"]) for index in range(source.count)]
    return [part.sum().item() for part in energies.split(sizes)], forces.numpy()


def relative_error(ours, wanted):
    return norm(ours - np.array(wanted)) / norm(wanted)


@each_way
def test_initial_energies_forces_and_gradients(gold, given, extra):
    built, initial, tolerances = Built("oc20", *given, *extra), gold["initial"], gold["tolerances"]
    assert sum(parameter.numel() for parameter in built.model.parameters()) == gold["parameters"]
    for split, source in (("train", built.data.train), ("val", built.data.validation)):
        energies, forces = predict(built, source)
        assert energies == approx(initial[split]["energy"], abs=tolerances["energy_abs"])
        assert relative_error(forces, initial[split]["forces"]) < tolerances["forces_norm_rel"]
    trained = {name: value for name, value in built.model.named_parameters() if value.requires_grad}
    batch = built.batch(built.data.train)
    (total, count, _), gradients = built.benchmark.loss_and_gradients(
        built.model, batch, [*trained.values()], torch.ones(())
    )
    assert (total / count).item() == approx(initial["train_loss"], rel=tolerances["loss_rel"])
    norms = {name: norm(gradient / count) for name, gradient in zip(trained, gradients, strict=True)}
    assert norms == approx(initial["gradient_norms"], rel=tolerances["gradient_norm_rel"])


def test_bfloat16_stays_near(gold, given):
    built, tolerances = Built("oc20", *given, precision="bf16"), gold["tolerances"]
    _, forces = predict(built, built.data.validation)
    assert relative_error(forces, gold["initial"]["val"]["forces"]) < tolerances["bf16_forces_norm_rel"]
    with built.hardware.autocast():
        total, count, _ = built.benchmark.loss(built.model, built.batch(built.data.train))
    assert (total / count).item() == approx(gold["initial"]["train_loss"], rel=tolerances["bf16_loss_rel"])


@each_way
@pytest.mark.gpu
def test_evaluate_command(gold, given, extra):
    figures = evaluate("oc20", *given, *extra, "precision=fp32", "eval_batch_size=2")
    wanted = gold["initial"]["eval_loss"], gold["initial"]["eval_mae"]
    assert (figures["eval_loss"], figures["eval_metric"]) == approx(wanted, rel=gold["tolerances"]["loss_rel"])


@each_way
@pytest.mark.gpu
def test_training_run(gold, given, extra, tmp_path):
    values, tolerances = dict(gold["hyperparameters"]), gold["tolerances"]
    run = [f"{key}={values.pop(key)}" for key in ("batch_size", "max_epochs")]
    train("oc20", tmp_path, *given, *extra, *run, *hparams(values), "precision=fp32", "data.workers=2")
    for line, step in zip(metrics(tmp_path), gold["steps"], strict=True):
        assert line["epoch"] == step["epoch_num"]
        assert line["lr"] == approx(step["lr"], rel=tolerances["lr_rel"], abs=0)
        assert line["train_loss"] == approx(step["train_loss"], rel=tolerances["run_loss_rel"])
        assert line["eval_loss"] == approx(step["eval_loss"], rel=tolerances["run_loss_rel"])
        assert line["eval_metric"] == approx(step["eval_mae"], rel=tolerances["run_mae_rel"])
    final = final_weights(tmp_path)
    changes = {name: norm(final[name].numpy() - value) for name, value in parity_weights("oc20").items()}
    assert changes == approx(gold["final"]["update_norms"], rel=tolerances["run_update_norm_rel"])
    built = Built("oc20", *given, f"weights={tmp_path / 'checkpoint.pt'}")
    energies, forces = predict(built, built.data.validation)
    assert relative_error(forces, gold["final"]["val"]["forces"]) < tolerances["run_forces_norm_rel"]
    assert relative_error(energies, gold["final"]["val"]["energy"]) < tolerances["run_forces_norm_rel"]


def test_learning_rates(gold):
    for table in gold["lr_tables"]:
        settings = settings_of("oc20", *hparams(table["settings"]))
        rates = [learning_rate(settings.hparams, update) for update in table["updates"]]
        assert rates == approx(table["lr"], rel=gold["tolerances"]["lr_rel"], abs=0)


def test_fresh_weights_have_the_references_statistics(gold):
    torch.manual_seed(0)
    state = DimeNetPlusPlus(settings_of("oc20").hparams).state_dict()
    assert list(state)[1:] == list(parity_weights("oc20"))
    for name, wanted in gold["init"].items():
        # Four standard errors of the difference between two samples' deviations
        assert state[name].std().item() == approx(wanted["std"], rel=4 / math.sqrt(state[name].numel())), name
        assert state[name].abs().max().item() == approx(wanted["absmax"], rel=0.35), name


def test_the_references_checkpoint_loads_alone_and_predicts_the_references_values(gold, given):
    weights, root = (word.partition("=")[2] for word in given)
    model, frames = api.load(weights), api.dataset("oc20", root, "validation")
    figures = api.evaluate("oc20", {"weights": weights, "data.dir": root}, precision="fp32")
    assert predicted_figures(model, frames)[0] == approx(figures["eval_metric"], rel=1e-4)
    energies = [model.predict(frame)["energy"] / STD for frame in frames]  # this checkpoint's mean is 0
    assert energies == approx(gold["initial"]["val"]["energy"], abs=gold["tolerances"]["energy_abs"])


def test_energies_are_not_scored_from_another_mean_than_the_checkpoints(given):
    settings = dict(word.split("=") for word in given) | {"hparams.energy_coefficient": 1}
    with pytest.raises(InputError, match=r"set hparams\.target_mean=0$"):
        api.evaluate("oc20", settings)
