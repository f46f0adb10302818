"""A baseline counts only if it gives the reference's numbers."""

import numpy as np
import pytest
import torch
from pytest import approx

from mlhpc.benchmarks.oc20.data import FrameSource
from mlhpc.benchmarks.openfold.network.stacks import Kept, Masks
from perf.baselines import deepcam, oc20, openfold
from tests.support.commands import shared
from tests.support.openfold import network
from tests.support.training import golden, norm, parity_weights


def tensors(benchmark):
    return {name: torch.from_numpy(value) for name, value in parity_weights(benchmark).items()}


def check(network, loss, wanted_loss, wanted_norms, tolerances):
    loss.backward()
    assert loss.item() == approx(wanted_loss, rel=tolerances["loss_rel"])
    norms = {name: norm(value.grad) for name, value in network.parameters.items()}
    assert norms == approx(wanted_norms, rel=tolerances["gradient_norm_rel"])


def test_deepcam():
    gold, root, network = golden("deepcam"), shared("parity/deepcam/data"), deepcam.PlainDeepLab(tensors("deepcam"))
    batch = map(torch.cat, zip(*map(deepcam.loader(root), sorted(root.glob("train/*"))), strict=True))
    check(network, network.loss(*batch), gold["gradient"]["loss"], gold["gradient"]["norms"], gold["tolerances"])


def test_oc20():
    gold, frames, network = (
        golden("oc20"),
        FrameSource(shared("parity/oc20/data/train")),
        oc20.PlainDimeNet(tensors("oc20")),
    )
    loss = network.loss(oc20.join([frames.read(index) for index in range(frames.count)]))
    check(network, loss, gold["initial"]["train_loss"], gold["initial"]["gradient_norms"], gold["tolerances"])


def test_cosmoflow():
    pytest.importorskip("tensorflow", reason="needs the perf extra")
    from perf.baselines import cosmoflow

    gold = golden("cosmoflow")
    shape, l2, first = gold["hyperparameters"]["sample_shape"], gold["hyperparameters"]["l2"], gold["steps"][0]
    model = cosmoflow.network(shape, l2, dropout=0, rate=first["lr"])
    model.set_weights(list(parity_weights("cosmoflow").values()))
    (batch,) = cosmoflow.dataset(sorted(shared("parity/cosmoflow/data/train").iterdir()), shape, 4)
    np.testing.assert_allclose(
        model(batch[0]), gold["initial"]["train_predictions"], 0, gold["tolerances"]["prediction_abs"]
    )
    assert float(model.train_on_batch(*batch)) == approx(first["train_loss"], rel=gold["tolerances"]["run_loss_rel"])
    error = np.abs(model(batch[0]) - batch[1]).mean()
    assert error == approx(gold["steps"][1]["train_mae"], abs=gold["tolerances"]["run_mae_abs"])


def test_openfold():
    """Our own block is held to the reference's numbers, and the baseline to our block."""
    torch.manual_seed(0)
    block = network(golden("openfold")["network"]).evoformer_stack.blocks[0]
    plain = openfold.PlainEvoformerBlock(block.state_dict(), msa_heads=3, pair_heads=2, dropout=False)
    masks = Masks.of(torch.ones(1, 9), torch.ones(1, 4, 9), (torch.rand(1, 2, 9) < 0.7).float())
    m, z = torch.randn(1, 6, 9, 24), torch.randn(1, 9, 9, 12)
    ours, theirs = block(m, z, masks, Kept()), plain(m, z, masks.cells, torch.ones(1, 9, 9))
    torch.testing.assert_close(ours[0][masks.cells > 0], theirs[0][masks.cells > 0], rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(ours[1], theirs[1], rtol=1e-4, atol=1e-4)
