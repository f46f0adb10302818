"""A GPU's step, on the meta device: it reads no value back, uses no host tensor, and stays within its counts."""

import pytest

from perf.compute.counts import CASES, compiled_counts, eager_counts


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
