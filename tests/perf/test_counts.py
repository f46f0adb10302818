"""A GPU's step, on the meta device: it reads no value back, uses no host tensor, and stays within its counts."""

import pytest
import torch

from mlhpc.benchmarks.openfold.network import frames
from mlhpc.core.step.scoring import score_batch
from mlhpc.core.step.train_step import TrainStep
from perf.compute import meta_gpu
from perf.compute.counts import CASES, CountedStep, OnMeta, compiled_counts, eager_counts

pytestmark = pytest.mark.skipif(torch.__version__ < "2.13", reason="the stand-in patches the internals of torch 2.13")


def test_deepcam():
    counts = eager_counts(CASES["deepcam"])
    assert counts["forward_and_backward"]["operators"] <= 800
    assert counts["forward_and_backward"]["gflop"] == pytest.approx(8 * 1964, rel=0.001)
    # LAMB's norms, its fused Adam kernel and its two passes over the weights move 16 times their size.
    assert counts["optimizer_alone"]["gb"] <= 16.1 * counts["gradients_mb"] / 1000
    assert counts["update"]["operators"] <= 35


def test_deepcam_with_a_batch_norm_group():
    counts = eager_counts(CASES["deepcam_group"])
    assert counts["forward_and_backward"]["operators"] <= 1400
    assert counts["forward_and_backward"]["gb"] <= 21
    assert counts["collectives"] == 2 * 76 + 1


@pytest.mark.parametrize(("name", "operators"), [("cosmoflow", 132), ("oc20", 1902)])
def test_the_others_eagerly(name, operators):
    counts = eager_counts(CASES[name])
    assert counts["forward_and_backward"]["operators"] <= operators
    assert counts["update"]["operators"] <= 15


@pytest.mark.exhaustive
@pytest.mark.parametrize(("name", "calls", "gigabytes"), [("cosmoflow", 60, 1.5), ("oc20", 1000, 28)])
def test_through_inductor(name, calls, gigabytes):
    counts = compiled_counts(CASES[name])
    assert 0 < counts["calls"] <= calls and counts["gb"] <= gigabytes


@pytest.mark.parametrize(
    "blocks", [pytest.param(1, marks=pytest.mark.slow), pytest.param(48, marks=pytest.mark.exhaustive)]
)
def test_openfold_reads_nothing_back(blocks):
    """Four passes at the official size, the backward pass with some blocks computed anew, the update and a score."""
    pairs = ["preset=reference", f"hparams.evoformer_blocks={blocks}", "recompute=0.5"]
    if blocks == 1:
        pairs += ["hparams.num_recycling_iters=1", "hparams.extra_msa_blocks=1", "hparams.template_blocks=1"]
        pairs += ["hparams.structure_blocks=2"]
    with meta_gpu.imitating():
        on_meta = OnMeta(CountedStep("openfold", 1, {}, pairs, ranks=2), "fp32")
        step = TrainStep(on_meta.benchmark, on_meta.model)
        for name in frames.TABLES:  # the warm-up sends them from the host, once
            frames.table(name, meta_gpu.META)
        with meta_gpu.Kernels():
            step.accumulate(on_meta.batch())
            assert all(gradient is not None for gradient in step.gradients.sums)
            step.update(0.001)
            score_batch(on_meta.benchmark, on_meta.model.eval(), on_meta.batch())
    assert on_meta.group.collectives == 1
