import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mlhpc.benchmarks.oc20 import buckets, synthetic
from mlhpc.benchmarks.oc20.data import frame_fields, to_sample
from mlhpc.benchmarks.oc20.graph import find_edges, join_frames
from mlhpc.benchmarks.oc20.layers.activation import silu
from mlhpc.benchmarks.oc20.model import DimeNetPlusPlus
from mlhpc.benchmarks.oc20.settings import Oc20Hparams


@given(st.integers(0, 10**6), st.integers(1, 5))
def test_edges_equal_a_brute_force_search(seed, atoms):
    random = np.random.RandomState(seed)
    cell = np.diag(random.uniform(2.5, 9, 3)) + random.uniform(-0.7, 0.7, (3, 3))
    pos = random.uniform(-1, 2, (atoms, 3)) @ cell
    (source, target), offsets = find_edges(pos, cell)
    lengths = np.linalg.norm(pos[source] - pos[target] + offsets @ cell, axis=1)
    images = (np.array(list(itertools.product(range(-9, 10), repeat=3))) @ cell)[:, None] + pos
    for centre in range(atoms):
        distances = np.sort(np.linalg.norm(images - pos[centre], axis=-1).ravel())[1:51]
        np.testing.assert_allclose(lengths[target == centre], distances[distances <= 6])


def test_generated_forces_are_the_slope_of_the_generated_energy():
    fields = synthetic.frame(np.random.RandomState(1), 12)
    pos, cell, numbers = (
        fields["pos"].astype(float),
        fields["cell"][0].astype(float),
        fields["atomic_numbers"].astype(int),
    )
    step = 1e-5 * np.random.RandomState(2).standard_normal(pos.shape)
    change = synthetic.morse(pos + step, cell, numbers)[0] - synthetic.morse(pos - step, cell, numbers)[0]
    assert change == pytest.approx(-2 * (fields["force"] * step).sum(), rel=1e-3)


def test_silu_has_the_right_first_and_second_derivatives():
    z = torch.linspace(-12, 12, 25, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(silu, z) and torch.autograd.gradgradcheck(silu, z)


def test_an_atom_without_edges_feels_no_force_and_disturbs_no_other_frame():
    torch.manual_seed(0)
    model = DimeNetPlusPlus(Oc20Hparams(hidden_channels=8, out_emb_channels=8))
    for block in model.output_blocks:
        torch.nn.init.normal_(block.lin.weight)
    lone = to_sample(frame_fields(np.zeros((1, 3)), 20 * np.eye(3), np.array([8]), np.ones((1, 3)), np.zeros(1)))
    slab = to_sample(synthetic.frame(np.random.RandomState(0), 6))

    def forces(*frames):
        return model({name: torch.from_numpy(array) for name, array in join_frames(frames).items()})[1]

    torch.testing.assert_close(forces(lone, slab), torch.cat([torch.zeros(1, 3), forces(slab)]))
    filled = buckets.padded([slab], buckets.Bucket(64, 640))
    assert (filled["incoming"].shape, len(filled["source"]), filled["fixed"][6:].all()) == ((64, 50), 640, True)
    padded = model({name: torch.from_numpy(array) for name, array in filled.items()})[1]
    torch.testing.assert_close(padded[:6], forces(slab))
    assert padded.isfinite().all()
    (forces(lone) - 1).abs().sum().backward()
    assert all(value.grad is None or not value.grad.any() for value in model.parameters())
