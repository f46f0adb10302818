"""torch-geometric's classes for users' models, and the energy's share of the loss."""

import dataclasses
import functools
import runpy
import sys
import types
from unittest import mock

import numpy as np
import pytest
import torch
from pytest import approx

import mlhpc
from mlhpc.benchmarks.oc20 import graph, pyg, synthetic
from mlhpc.benchmarks.oc20.benchmark import OpenCatalyst
from mlhpc.benchmarks.oc20.data import FrameSource, to_sample
from mlhpc.core.config.settings import Batching
from mlhpc.core.distributed.collectives import Group
from mlhpc.core.distributed.device import Hardware
from mlhpc.core.kernels.tracing import Trace
from mlhpc.core.training.validation import validate
from tests.support import commands
from tests.support.training import settings_of


@pytest.fixture(scope="module")
def schnet():
    return runpy.run_path(commands.REPOSITORY / "examples/plugin/mlhpc_example/schnet.py")["PeriodicSchNet"]


class WithPyg(OpenCatalyst):
    pyg_batches = True


def frames(*sizes):
    return [to_sample(synthetic.frame(np.random.RandomState(size), size)) for size in sizes]


def built(kind, *words, **hardware):
    settings = settings_of("oc20", "hparams.hidden_channels=16", "hparams.num_blocks=1", *words)
    return kind(settings, {}, Batching(1, 4, 1), Hardware(torch.device("cpu"), **hardware), Group())


def test_the_official_records_come_as_data_and_go_through_pygs_loader():
    from torch_geometric.loader import DataLoader

    root = commands.shared("parity/oc20/data")
    dataset, records = mlhpc.dataset("oc20", root, "train"), FrameSource(root / "train")
    for name in ("pos", "atomic_numbers", "cell", "edge_index", "cell_offsets", "force", "fixed", "tags", "y"):
        assert np.array_equal(dataset[-1][name], records.fields(3)[name]), name
    (batch,) = DataLoader(dataset, batch_size=4, num_workers=1)
    assert batch.cell.shape == (4, 3, 3) and batch.y.tolist() == approx([frame.y for frame in dataset])
    assert torch.equal(*batch.batch[batch.edge_index])


def test_a_model_gets_the_whole_batch_that_pyg_would_make():
    from torch_geometric.data import Batch

    samples, benchmark = frames(30, 5, 40), built(WithPyg)
    (piece,) = benchmark.pieces(benchmark.collate(samples))
    ours, wanted = pyg.to_batch(piece), Batch.from_data_list(list(map(pyg.to_data, samples)))
    assert isinstance(ours, Batch) and all(torch.equal(ours[name], value) for name, value in wanted)
    assert ours.edge_vectors.norm(dim=1).max() <= 6.001 and ours.cell_offsets.any()


def test_the_examples_forces_are_the_slope_of_its_energy_across_the_cells_boundary(schnet):
    torch.manual_seed(0)
    model, benchmark, (frame,) = schnet(16, 16, 2, cutoff=6.0).double(), built(WithPyg), frames(5)
    frame["pos"] -= frame["pos"][-1] * [1, 1, 0]  # the last atom lies on two faces of the cell

    def outputs(step):
        moved = frame["pos"].astype(np.float64)
        moved[-1] += step
        moved %= np.diag(frame["cell"])  # a step back takes it to the cell's far side, where it has other edges
        edges, offsets = graph.find_edges(moved, frame["cell"], most=200)
        (piece,) = benchmark.pieces(
            benchmark.collate([{**frame, "pos": moved, "edge_index": edges, "cell_offsets": offsets}])
        )
        return model(pyg.to_batch(piece)).item(), pyg.energies_and_forces(model, piece)[1][-1].detach()

    slopes = [(outputs(step)[0] - outputs(-step)[0]) / 2e-4 for step in 1e-4 * np.eye(3)]
    assert -outputs(0)[1].numpy() == approx(slopes, rel=1e-3, abs=1e-6) and np.abs(slopes).min() > 1e-4


@pytest.mark.parametrize("kind", ["tables", "padded tables", "pyg"])
def test_the_energys_term_is_its_mean_error_over_the_frames_and_reaches_the_weights(schnet, kind):
    torch.manual_seed(0)
    samples, chosen = frames(4, 9, 6), WithPyg if kind == "pyg" else OpenCatalyst
    plain, both = built(chosen), built(chosen, "hparams.energy_coefficient=3")
    if kind == "padded tables":
        both.hardware, both.batching = dataclasses.replace(both.hardware, graphs=True), Batching(1, 3, 1)
    model = schnet(16, 16, 1, cutoff=6.0) if kind == "pyg" else both.model()
    last = model.lin2.weight if kind == "pyg" else model.output_blocks[0].lin.weight
    torch.nn.init.normal_(last, std=0.1)

    def whole(benchmark, method, some=samples):
        (piece,) = benchmark.pieces(benchmark.collate(some))
        return getattr(benchmark, method)(model, piece)

    errors = torch.cat([whole(plain, "predict", [frame])["energy"] - frame["y"][0] for frame in samples]).abs()
    free = torch.tensor([(~frame["fixed"]).sum() for frame in samples])
    wanted = 3 * errors.mean() / both.settings.hparams.grad_target_std
    found = (whole(both, "loss").total - whole(plain, "loss").total) / free.sum()
    assert found.item() == approx(wanted.item(), rel=1e-4)
    slopes = [torch.autograd.grad(value, last)[0] for value in (found, wanted)]
    assert slopes[1].any() and torch.allclose(*slopes, rtol=1e-3, atol=1e-3)
    with torch.no_grad():
        ((total, count),) = whole(both, "score").further
    assert (total.item(), count) == (approx(errors.sum().item(), rel=1e-4), 3)
    with pytest.raises(mlhpc.InputError, match="a frame has no energy"):
        both.collate([{name: array for name, array in samples[0].items() if name != "y"}])


def test_an_update_and_a_validation_weight_all_frames_alike_however_they_are_divided(schnet):
    samples, model = frames(4, 30, 6, 9, 5), schnet(8, 8, 1, cutoff=6.0)
    benchmark = built(WithPyg, "hparams.energy_coefficient=30")
    benchmark.batching = Batching(1, 2, 3)

    def losses(batches, pending):
        weighted = benchmark.training_batches((benchmark.collate(some) if some else {} for some in batches), pending)
        return [benchmark.loss(model, piece).total.item() for batch in weighted for piece in benchmark.pieces(batch)]

    (whole,) = losses([samples], 0)
    resumed, *parts = losses([samples[:1], samples[:2], [], samples[2:]], 2)
    assert sum(parts) == approx(whole, rel=1e-5) and [resumed] == losses([samples[:1]], 0)
    world = types.SimpleNamespace(hardware=benchmark.hardware, group=benchmark.group, watchdog=mock.Mock())
    quality = validate(benchmark, model, map(benchmark.collate, (samples[:2], samples[2:])), world)
    assert quality.loss == approx(whole / sum((~frame["fixed"]).sum() for frame in samples), rel=1e-5)


@pytest.mark.parametrize(
    ("kind", "forward", "said"),
    [
        (OpenCatalyst, lambda batch: batch["pos"], "set `pyg_batches = True`"),
        (OpenCatalyst, lambda batch: batch.atomic_numbers, "set `pyg_batches = True`"),
        (WithPyg, lambda batch: batch.pos.sum(1), r"an energy for each frame, of the shape \[2\], not the shape \[9\]"),
        (OpenCatalyst, lambda z, pos, batch=None: z, r"takes \(z, pos, batch\), but it gets one batch"),
        (WithPyg, lambda z, pos, batch=None: z, r"takes \(z, pos, batch\), but it gets one batch"),
        (WithPyg, lambda batch: batch.y, "no gradient for the positions"),
        (WithPyg, lambda batch: (batch.y, batch.y), "a force for each atom second"),
    ],
)
def test_a_model_that_does_not_fit_is_told_how(kind, forward, said):
    model, benchmark = torch.nn.Identity(), built(kind)
    model.forward = forward
    with pytest.raises(mlhpc.InputError, match=said):
        benchmark.loss(model, benchmark.pieces(benchmark.collate(frames(4, 5)))[0])


@pytest.mark.slow
def test_help_scoring_and_the_built_in_model_import_no_pyg(tmp_path):
    program = """if True:
        import sys, ase, mlhpc
        from mlhpc.cli.main import main
        small = ["data.generate.train=2", "data.generate.validation=1", "hparams.num_blocks=1", "max_epochs=1"]
        assert main(["--help"]) == main(["train", "oc20", "out=run", "batch_size=2", *small]) == 0
        mlhpc.score("run"), mlhpc.load("run").predict(ase.Atoms("H"))
        assert "torch_geometric" not in sys.modules and "matplotlib" not in sys.modules
    """
    commands.mlhpc("-c", program, launcher=[sys.executable], cwd=tmp_path)


@pytest.mark.exhaustive
def test_the_trace_that_is_compiled_gives_the_energys_gradients_at_another_size():
    benchmark = built(OpenCatalyst, "hparams.energy_coefficient=3")
    model, axes = benchmark.model(), {**graph.DYNAMIC_AXES, **graph.ENERGY_AXES, "factor": 0}
    torch.nn.init.normal_(model.output_blocks[1].lin.weight, std=0.1)
    pieces = (benchmark.pieces(benchmark.collate(some))[0] for some in (frames(4, 9), frames(5, 6, 7)))
    example, other = ({name: {**piece, "factor": torch.ones(())}[name] for name in axes} for piece in pieces)
    gradients = functools.partial(benchmark.traceable_gradients, model)
    trace = Trace(gradients, model, example, axes)
    with torch.no_grad():
        found = list(trace.graph(*trace.state, *other.values()))
    torch.testing.assert_close(found, gradients(other), rtol=1e-3, atol=1e-3)
