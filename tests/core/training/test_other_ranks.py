"""Resuming on another number of ranks."""

import shutil

import pytest
import torch

from mlhpc.core.config import loader, registry
from mlhpc.core.training import resume
from mlhpc.errors import InputError
from tests.support.commands import REPOSITORY
from tests.support.training import final_weights, launcher, logged, metrics, train

FIRST_RELEASE = REPOSITORY / "tests" / "formats" / "run-1"
COSMOFLOW = ["hparams.conv_size=4", "hparams.n_conv_layers=2", "hparams.dropout=0", "data.generate.side=8", "seed=7"]
COSMOFLOW += ["data.generate.train=24", "data.generate.validation=5", "precision=fp32", "target=0", "data.workers=0"]
OPEN = ["optim.name=AdamW", "optim.lr=0.001", "optim.schedule=cosine", "optim.clip_norm=0.5", "optim.average_decay=0.5"]


def on(ranks):
    return {"launcher": launcher("mpiexec", ranks)} if ranks > 1 else {}


@pytest.mark.parametrize(
    ("words", "stop"),
    [
        pytest.param(["batch_size=4"], 4, marks=pytest.mark.exhaustive),
        # This one stops within an update of the second epoch, and within a step of 4 ranks.
        pytest.param(["batch_size=1", "global_batch_size=8", *OPEN], 15, marks=pytest.mark.slow),
    ],
)
def test_a_run_stopped_on_two_ranks_ends_on_one_or_four_as_an_unbroken_one(words, stop, tmp_path):
    words = [*COSMOFLOW, *words, "max_epochs=3"]
    train("cosmoflow", tmp_path / "whole", *words, **on(2))
    train("cosmoflow", tmp_path / "stopped", *words, f"max_steps={stop}", **on(2))
    for ranks in (1, 4):
        out = shutil.copytree(tmp_path / "stopped", tmp_path / str(ranks))
        result = train("cosmoflow", out, "resume=true", "max_steps=null", **on(ranks))
        assert (result["ranks"], result["epochs"], logged(out, "global_batch_size")) == (ranks, 3, [8, 8])
        torch.testing.assert_close(final_weights(out), final_weights(tmp_path / "whole"), rtol=0, atol=1e-6)
        for key in ("updates", "lr", "eval_metric"):
            wanted = [line[key] for line in metrics(tmp_path / "whole")]
            assert [line[key] for line in metrics(out)] == pytest.approx(wanted, rel=1e-5)


@pytest.mark.slow
def test_a_run_of_the_first_release_goes_on_with_two_ranks(tmp_path):
    for ranks in (1, 2):
        out = shutil.copytree(FIRST_RELEASE, tmp_path / str(ranks))
        assert train("cosmoflow", out, "resume=true", "max_epochs=2", **on(ranks))["steps"] == 4


def test_the_batch_of_a_rank_gives_way_but_does_not_grow_unasked():
    def held(ranks, *words):
        cosmoflow = registry.find("cosmoflow")
        settings = loader.load(cosmoflow, None, [f"out={FIRST_RELEASE}", "resume=true", *words])
        return resume.hold_batch(cosmoflow, settings, ranks)[:2]

    assert [held(1), held(2), held(4, "batch_size=4"), held(2, "batch_size=1")] == [(4, 1), (2, 1), (1, 1), (1, 2)]
    with pytest.raises(
        InputError, match="global batch of 4, which does not divide over 3 ranks; resume it on 1 or 2 or 4"
    ):
        held(3)
    with pytest.raises(InputError, match="cannot be held on 2 rank"):
        held(2, "batch_size=3")


def test_the_first_command_resumes_a_run_again_after_other_ranks_have_changed_its_batch(tmp_path):
    out, cosmoflow = shutil.copytree(FIRST_RELEASE, tmp_path / "run"), registry.find("cosmoflow")
    first = shutil.copy(out / "config.yaml", out / "config.1.yaml")
    (out / "config.yaml").write_text(first.read_text().replace("\nbatch_size: 4", "\nbatch_size: 2"))  # on two ranks
    settings = loader.load(cosmoflow, first, [f"out={out}", "resume=true"])
    assert [resume.hold_batch(cosmoflow, settings, ranks)[:2] for ranks in (1, 2, 4)] == [(4, 1), (2, 1), (1, 1)]
