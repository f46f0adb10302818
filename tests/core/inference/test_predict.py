"""`mlhpc.load`, `mlhpc.evaluate`, `mlhpc.dataset` and `mlhpc predict`, on runs made in this process."""

import csv
import json
import shutil

import ase.io
import numpy as np
import pytest
import torch
from ase.build import add_adsorbate, fcc111, molecule
from ase.constraints import FixAtoms
from ase.optimize import BFGS
from pytest import approx

import mlhpc
from mlhpc.cli.main import main
from tests.support.commands import REPOSITORY
from tests.support.training import TINY, predicted_figures

EACH = ["cosmoflow", "oc20", pytest.param("deepcam", marks=pytest.mark.exhaustive)]
OWN = {
    "cosmoflow": {"optim.average_decay": 0.5},
    "oc20": {"hparams.energy_coefficient": 1, "hparams.num_blocks": 1, "hparams.lr_initial": 0.01},
    "deepcam": {},
}


@pytest.fixture(scope="module")
def run_of(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")

    def run(name):
        if not (root / name).exists():
            words = [*TINY[name], *(f"{key}={value}" for key, value in OWN[name].items()), "batch_size=4"]
            assert main(["train", name, f"out={root / name}", "max_epochs=1", *words]) == 0
        return root / name

    yield run
    shutil.rmtree(root)


@pytest.fixture
def predict(capfd, tmp_path):
    def command(*words, status=0, out=tmp_path / "out é"):
        capfd.readouterr()
        assert main(["predict", *map(str, words), "--out", str(out), "--json"]) == status
        printed = capfd.readouterr()
        return printed.err if status else json.loads(printed.out)

    return command


@pytest.mark.parametrize("name", EACH)
def test_predictions_reproduce_the_evaluation_and_the_run(run_of, name):
    run = run_of(name)
    figures = mlhpc.evaluate(name, weights=run, precision="fp32")
    random = torch.get_rng_state()
    with torch.inference_mode():
        metric, further = predicted_figures(mlhpc.load(run), mlhpc.dataset(name, run / "generated-data", "validation"))
    assert metric == approx(figures["eval_metric"], rel=1e-4)
    assert metric == approx(json.loads((run / "result.json").read_text())["eval_metric"], rel=1e-4)
    assert further == approx(list(figures["further_metrics"].values()), rel=1e-4)
    assert torch.equal(random, torch.get_rng_state())


@pytest.mark.skipif(not hasattr(torch.backends.cudnn, "conv"), reason="needs torch's newer flags")
@pytest.mark.skipif(not hasattr(torch.backends.cudnn, "conv"), reason="needs torch 2.9 or later")
def test_a_gpu_predicts_in_float32_and_leaves_the_users_tf32_alone(run_of, monkeypatch, request):
    model, flags, seen = mlhpc.load(run_of("cosmoflow")), torch.backends.cudnn.conv, []
    before, flags.fp32_precision = flags.fp32_precision, "tf32"  # torch's default
    request.addfinalizer(lambda: setattr(flags, "fp32_precision", before))
    monkeypatch.setattr(type(model.benchmark.hardware), "on_gpu", True)
    model.network.register_forward_hook(lambda *_: seen.append(flags.fp32_precision))
    for allowed in (True, False):
        model.benchmark.settings.gpu.tf32 = allowed
        model.predict(np.ones(model.benchmark.facts["shape"]))
    assert (seen, flags.fp32_precision) == (["tf32", "ieee"], "tf32")


def test_a_lone_checkpoint_needs_no_data_and_the_first_releases_still_loads(run_of, tmp_path):
    cube = mlhpc.dataset("cosmoflow", run_of("cosmoflow") / "generated-data")[0]["x"]
    alone = shutil.copy(run_of("cosmoflow") / "checkpoint.pt", tmp_path / "best model.pt")
    wanted = mlhpc.load(run_of("cosmoflow")).predict({"x": cube})["parameters"]
    assert mlhpc.load(str(alone)).predict(cube.numpy())["parameters"].tolist() == wanted.tolist()

    old = REPOSITORY / "tests/formats/run-1"
    metric, _ = predicted_figures(mlhpc.load(old), mlhpc.dataset("cosmoflow", old / "generated-data", "validation"))
    assert metric == approx(json.loads((old / "result.json").read_text())["eval_metric"], rel=1e-2)


def test_cosmoflows_table_has_a_row_for_each_cube_and_is_never_overwritten(run_of, predict, tmp_path):
    run, unlabelled = run_of("cosmoflow"), tmp_path / "a=b, c.npy"
    cubes = mlhpc.dataset("cosmoflow", run / "generated-data", "validation")
    np.save(unlabelled, cubes[0]["x"])
    table, picture = predict(run, run / "generated-data", unlabelled, "device=cpu")["files"]
    with open(table) as stream:
        rows = list(csv.DictReader(stream))
    assert len(rows) == 6 and (rows[5]["sample"], rows[5]["h_0"], rows[5]["true_h_0"]) == ("a=b, c", rows[0]["h_0"], "")
    assert float(rows[1]["true_sigma_8"]) == approx(cubes[1]["y"][1].item()) and picture.endswith("parameters.png")
    assert "never overwritten" in predict(run, unlabelled, status=2)


def test_ase_reads_the_predicted_frames_from_official_packed_and_other_files(run_of, predict, tmp_path):
    run, packed = run_of("oc20"), tmp_path / "packed"
    assert main(["data", "convert", "oc20", str(run / "generated-data"), str(packed), "--workers=1"]) == 0
    ase.io.write(tmp_path / "POSCAR", fcc111("Pt", (1, 1, 2), vacuum=6))
    written = predict(run, run / "generated-data/val", packed, tmp_path / "POSCAR")
    official, from_packed, (bare,) = (ase.io.read(path, ":") for path in written["files"][:3])
    frame = mlhpc.dataset("oc20", packed, "validation")[4]
    wanted = mlhpc.load(run).predict(frame)
    for atoms in (official[4], from_packed[4]):
        assert atoms.get_forces(apply_constraint=False) == approx(wanted["forces"], abs=1e-6)
        assert atoms.get_potential_energy() == approx(wanted["energy"]) and atoms.info["true_energy"] == frame.y
        assert atoms.arrays["true_forces"] == approx(frame.force.numpy(), abs=1e-6)
    assert written["samples"] == 11 and "true_forces" not in bare.arrays
    again = predict(run, *written["files"][0:3:2], out=tmp_path / "again")["files"]
    assert ase.io.read(again[0], 4).arrays["true_forces"] == approx(frame.force.numpy(), abs=1e-6)
    assert ase.io.read(again[0], 4).info["true_energy"] == frame.y and "true_forces" not in ase.io.read(again[1]).arrays


def test_ases_optimiser_moves_the_free_atoms_along_the_predicted_forces(run_of):
    model, slab = mlhpc.load(run_of("oc20")), fcc111("Cu", (2, 2, 1), vacuum=6)
    add_adsorbate(slab, "O", 1.2, (0.3, 0.2))
    slab.set_constraint(FixAtoms(range(4)))
    slab.calc, start = model.calculator(), slab.positions.copy()
    force = slab.get_forces()[4]
    assert force == approx(model.predict(slab)["forces"][4]) and np.abs(force).max() > 1e-3
    optimiser = BFGS(slab, logfile=None)
    optimiser.run(fmax=1e-6, steps=3)
    moved = slab.positions - start
    assert optimiser.nsteps == 3 and moved[4] @ force > 0 and not moved[:4].any()
    assert model.predict(molecule("H2O"))["forces"].sum(0) == approx(0, abs=1e-5)
    assert not model.predict(ase.Atoms("H"))["forces"].any()
    force = slab.get_forces()
    slab.positions[4] += 1000 * slab.cell[0]
    assert slab.get_forces() == approx(force, abs=1e-4) and model.prepared(slab)["fixed"].sum() == 4


def test_bad_input_gets_a_short_error(run_of, predict, tmp_path):
    cosmoflow, oc20 = run_of("cosmoflow"), run_of("oc20")
    cubes, frames = mlhpc.load(cosmoflow), mlhpc.load(oc20)
    (tmp_path / "notes.txt").write_text("no weights")
    one = {"pos": np.zeros((1, 3)), "cell": np.eye(3) * 9}
    for attempt, said in [
        (lambda: cubes.predict(np.zeros((16, 16, 16, 4))), r"shape \(16, 16, 16, 4\), and this model takes \(32,"),
        (lambda: cubes.predict(np.full((32, 32, 32, 4), np.nan)), "not finite"),
        (lambda: cubes.predict({"data": 1}), "no array 'x', only data"),
        (lambda: cubes.predict(molecule("H2")), "must be an array of numbers"),
        (lambda: frames.predict(ase.Atoms("Cf")), r"unknown element Cf \(98\)"),
        (lambda: frames.predict(ase.Atoms("X")), r"unknown element X \(0\)"),
        (lambda: frames.predict({**one, "atomic_numbers": [1.5]}), "unknown element 1.5"),
        (lambda: frames.predict({**one, "atomic_numbers": [1, 1]}), r"atomic_numbers of shape \(2,\)"),
        (lambda: frames.predict({**one, "atomic_numbers": None}), "a frame is ASE's Atoms"),
        (lambda: frames.predict(ase.Atoms()), "has 0 atoms"),
        (lambda: frames.predict(np.zeros(3)), "a frame is ASE's Atoms"),
        (lambda: mlhpc.load(oc20, benchmark="cosmoflow"), "checkpoint of oc20, not of cosmoflow"),
        (lambda: mlhpc.load(oc20, {"hparams.num_blocks": 2}), "trained with hparams.num_blocks=1"),
        (lambda: mlhpc.load(tmp_path / "notes.txt"), "not a checkpoint of ours or of the reference"),
        (lambda: mlhpc.load(oc20.parent), "holds no checkpoint; name one run"),
        (lambda: mlhpc.dataset("oc20", oc20 / "generated-data", "trian"), "did you mean train"),
    ]:
        with pytest.raises(mlhpc.InputError, match=said):
            attempt()
    database, record = oc20 / "generated-data/val/data.0000.lmdb", min(cosmoflow.glob("*/validation/*"))
    assert "not an input for cosmoflow" in predict(cosmoflow, database, status=2)
    assert "not an input for oc20" in predict(oc20, record, status=2)
    assert "holds no input for oc20" in predict(oc20, record.parent, status=2)
    assert not list((tmp_path / "out é").iterdir())


class Line(mlhpc.Benchmark):
    def model(self):
        return torch.nn.LazyLinear(1)

    def predict(self, model, batch):
        return {"y": model(batch["x"])[:, 0]}

    def loss(self, model, batch):
        return mlhpc.Loss((self.predict(model, batch)["y"] - batch["y"]).abs().sum(), len(batch["y"]))

    def score(self, model, batch):
        total, count, _ = self.loss(model, batch)
        return mlhpc.Totals(total, total, count)


def point(random):
    x = random.normal(size=3)
    return {"x": x, "y": x.sum()}


def test_a_changed_cosmoflow_needs_the_hidden_layers_only_for_l2(run_of, tmp_path):
    def model(self):
        return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.LazyLinear(4))

    changed = type("Flat", (mlhpc.find("cosmoflow").benchmark(),), {"model": model})
    flat = mlhpc.derive("flat", "one layer", base="cosmoflow", benchmark=changed)
    settings = {"data": {"dir": run_of("cosmoflow") / "generated-data", "workers": 0}, "max_steps": 1}
    assert mlhpc.train(flat, settings, out=tmp_path / "plain")["steps"] == 1
    with pytest.raises(mlhpc.InputError, match=r"set hparams\.l2=0"):
        mlhpc.train(flat, settings, hparams={"l2": 0.1}, out=tmp_path / "penalised")


def test_a_benchmark_of_ones_own_loads_predicts_and_gives_a_dataset(tmp_path):
    line = mlhpc.define("line", "a sum", benchmark=Line, generate=point, metric="error", target=0)
    result = mlhpc.train(line, {"data.generate": {"train": 16, "validation": 3}}, out=tmp_path, max_epochs=1)
    model, points = mlhpc.load(tmp_path, benchmark=line), mlhpc.dataset(line, tmp_path / "generated-data", "validation")
    (batch,) = torch.utils.data.DataLoader(points, 3, num_workers=1)
    errors = [abs(model.predict({"x": x})["y"] - y.item()) for x, y in zip(batch["x"], batch["y"], strict=True)]
    assert np.mean(errors) == approx(result["eval_metric"], rel=1e-2)
    for sample, said in [({"x": [1, 2]}, r"shape \(2,\), not \(3,\)"), ({"y": 1}, "no array 'x'"), (3, "a dictionary")]:
        with pytest.raises(mlhpc.InputError, match=said):
            model.predict(sample)
    with pytest.raises(mlhpc.InputError, match="line, which is not installed"):
        mlhpc.load(tmp_path)


def test_the_command_computes_with_the_threads_that_it_is_given(run_of, predict, monkeypatch):
    run, asked = run_of("cosmoflow"), []
    monkeypatch.setattr(torch, "set_num_threads", asked.append)
    predict(run, run / "generated-data", "threads=3")
    assert asked == [3]
