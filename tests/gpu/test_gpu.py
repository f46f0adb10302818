"""With the parity tests of the command line, which take the GPU where there is one, these make up the GPU check."""

import datetime

import pytest
import torch
import torch.distributed as dist
from pytest import approx

from mlhpc.core.distributed.collectives import TorchGroup
from tests.support.training import TINY, launcher, metrics, train

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
SLOWLY = {"cosmoflow": [], "deepcam": ["hparams.start_lr=1e-6"], "oc20": []}


def losses(name, out, *words, **options):
    train(
        name,
        out,
        *TINY[name],
        *SLOWLY[name],
        "device=cuda",
        "max_epochs=2",
        "checkpoint.every=never",
        *words,
        **options,
    )
    return [line[key] for line in metrics(out) for key in ("train_loss", "eval_loss")]


@pytest.mark.parametrize("name", SLOWLY)
def test_graphs_a_side_stream_and_mixed_precision_keep_the_losses(name, tmp_path):
    plain = losses(name, tmp_path / "plain", "batch_size=4")
    assert losses(name, tmp_path / "graphs", "batch_size=4", "gpu.graphs=true", "gpu.side_stream=true") == approx(
        plain, rel=1e-3
    )
    assert losses(name, tmp_path / "mixed", "batch_size=4", "precision=auto") == approx(plain, rel=0.05)


def test_nccl_carries_sums_and_objects():
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    group = TorchGroup(dist.group.WORLD, None, torch.device("cuda"), datetime.timedelta(seconds=60))
    try:
        assert group.count(True) == 1 and group.read(group.broadcast(torch.ones(2, device="cuda"))) == [1, 1]
    finally:
        group.close()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_match_one_with_twice_the_batch(tmp_path):
    two = losses(
        "deepcam", tmp_path / "two", "batch_size=2", "hparams.batchnorm_group_size=2", launcher=launcher("torchrun", 2)
    )
    assert two == approx(losses("deepcam", tmp_path / "one", "batch_size=4"), rel=1e-3)
