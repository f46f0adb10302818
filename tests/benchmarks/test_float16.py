"""Training in float16, the default on a GPU, follows float32."""

import pytest
from pytest import approx

import mlhpc
from tests.support.training import TINY, metrics, train

SLOWLY = {"cosmoflow": [], "deepcam": ["hparams.optimizer=LAMB", "batch_size=4"], "oc20": ["batch_size=4"]}


@pytest.mark.parametrize(
    "name", [pytest.param("cosmoflow", marks=pytest.mark.slow), pytest.param("deepcam", marks=pytest.mark.slow), "oc20"]
)
def test_the_losses_follow_float32s_and_no_update_is_skipped(name, tmp_path):
    def losses(precision):
        settings = dict(word.split("=") for word in [*TINY[name], *SLOWLY[name], "checkpoint.every=never"])
        mlhpc.train(name, settings, out=tmp_path / precision, precision=precision, max_epochs=3)
        lines = metrics(tmp_path / precision)
        assert not any(line["skipped_updates"] for line in lines)
        return [line[key] for line in lines for key in ("train_loss", "eval_loss")]

    half, full = losses("fp16"), losses("fp32")
    assert half != full
    assert half == approx(full, rel=0.02 if name == "deepcam" else 0.005)


@pytest.mark.exhaustive
def test_opencatalyst_reaches_its_target(tmp_path):
    assert train("oc20", tmp_path, "seed=1", "precision=fp16", timeout=3600)["status"] == "success"
