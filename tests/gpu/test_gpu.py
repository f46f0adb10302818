"""With the parity tests of the command line, which take the GPU where there is one, these make up the GPU check."""

import datetime
import functools

import pytest
import torch
import torch.distributed as dist
from pytest import approx

from mlhpc.core.config.settings import GPU_BACKENDS
from mlhpc.core.distributed.collectives import TorchGroup
from mlhpc.core.distributed.device import visible_gpu_type
from tests.support.training import SMALL, TINY, launcher, metrics, train

KIND = visible_gpu_type("auto")
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(KIND is None, reason="needs a GPU")]
SLOWLY = {
    "cosmoflow": TINY["cosmoflow"],
    "deepcam": [*TINY["deepcam"], "hparams.optimizer=LAMB", "hparams.start_lr=1e-6"],
    "oc20": TINY["oc20"],
    "openfold": [*SMALL, "hparams.val_every_iters=2", "hparams.num_recycling_iters=1", "recompute=1", "target=1"],
}


def losses(name, out, *words, **options):
    train(name, out, *SLOWLY[name], f"device={KIND}", "max_epochs=2", "checkpoint.every=never", *words, **options)
    return [line[key] for line in metrics(out) for key in ("train_loss", "eval_loss")]


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """A run's losses in float32, with no graph and nothing compiled."""
    return functools.cache(lambda name: losses(name, tmp_path_factory.mktemp(name), "batch_size=4"))


@pytest.mark.parametrize("name", SLOWLY)
@pytest.mark.parametrize(
    "words",
    ["compile=true", "gpu.graphs=true", pytest.param("compile=true gpu.graphs=true", marks=pytest.mark.exhaustive)],
)
def test_graphs_and_compiling_keep_the_losses(plain, name, words, tmp_path):
    assert losses(name, tmp_path, "batch_size=4", *words.split()) == approx(plain(name), rel=1e-3)


@pytest.mark.parametrize("name", SLOWLY)
@pytest.mark.parametrize("words", ["precision=auto", "precision=auto gpu.graphs=true", "precision=bf16"])
def test_mixed_precision_stays_near_the_losses(plain, name, words, tmp_path):
    assert losses(name, tmp_path, "batch_size=4", *words.split()) == approx(plain(name), rel=0.05)
    assert ("precision: fp16" in (tmp_path / "config.yaml").read_text()) == ("auto" in words and name != "openfold")


@pytest.mark.parametrize("precision", ["fp32", "auto"])
@pytest.mark.parametrize("name", SLOWLY)
def test_a_run_resumes_under_graphs(name, precision, tmp_path):
    words = ["batch_size=4", "gpu.graphs=true", f"precision={precision}"]
    losses(name, tmp_path / "broken", *words, "max_epochs=1", "checkpoint.every=1")
    resumed = losses(name, tmp_path / "broken", *words, "resume=true")
    assert resumed == approx(losses(name, tmp_path / "whole", *words), rel=1e-3 if precision == "fp32" else 0.02)


def test_the_gpus_own_backend_carries_sums_and_objects():
    dist.init_process_group(GPU_BACKENDS[KIND], store=dist.HashStore(), rank=0, world_size=1)
    group = TorchGroup(dist.group.WORLD, None, torch.device(KIND), datetime.timedelta(seconds=60))
    try:
        assert group.count(True) == 1 and group.read(group.broadcast(torch.ones(2, device=KIND))) == [1, 1]
    finally:
        group.close()


@pytest.mark.skipif(KIND is None or getattr(torch, KIND).device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("words", ["gpu.graphs=false", "gpu.graphs=true", "compile=true"])
def test_two_gpus_in_a_batch_norm_group_match_one_with_twice_the_batch_and_exit(plain, words, tmp_path):
    group = ["batch_size=2", "hparams.batchnorm_group_size=2", words]
    assert losses("deepcam", tmp_path, *group, launcher=launcher("torchrun", 2)) == approx(plain("deepcam"), rel=1e-3)
