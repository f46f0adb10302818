"""A step that is replayed from graphs trains as the plain one does. The graphs here are a stand-in's."""

import copy
import gc
import weakref

import numpy as np
import pytest
import torch

import mlhpc
from mlhpc.benchmarks.deepcam.benchmark import DeepCam
from mlhpc.benchmarks.oc20 import buckets
from mlhpc.core.config import registry
from mlhpc.core.config.settings import Batching
from mlhpc.core.distributed.collectives import Group
from mlhpc.core.distributed.device import Hardware
from mlhpc.core.step.warmup import warmed_up_step
from tests.support.graphs import GraphHardware
from tests.support.steps import Net, with_optimizer
from tests.support.training import settings_of

CPU = torch.device("cpu")


class SmallDeepCam(DeepCam):
    def model(self):
        return torch.nn.Sequential(
            torch.nn.Conv2d(16, 4, 1, bias=False), torch.nn.BatchNorm2d(4), torch.nn.Conv2d(4, 3, 1)
        )


FIELDS = {"shape": [32, 16, 16], "minval": [0.0] * 16, "maxval": [2.0] * 16}
NARROW = ["hparams.hidden_channels=4", "hparams.out_emb_channels=4", "hparams.num_blocks=1", "hparams.num_spherical=2"]
CASES = {
    "cosmoflow": (
        registry.find("cosmoflow").benchmark(),
        ["cosmoflow", "hparams.conv_size=2", "hparams.n_conv_layers=2", "hparams.dropout=0.5", "hparams.l2=0.01"],
        {"shape": [8, 8, 8, 4]},
    ),
    "lamb": (SmallDeepCam, ["deepcam", "hparams.optimizer=LAMB", "hparams.weight_decay=0.01"], FIELDS),
    "adam": (SmallDeepCam, ["deepcam"], FIELDS),
    "oc20": (registry.find("oc20").benchmark(), ["oc20", *NARROW], {"atoms": 6}),
    "sgd": (with_optimizer(torch.optim.SGD, momentum=0.9), ["oc20"], {}),
    "rmsprop": (with_optimizer(torch.optim.RMSprop), ["oc20"], {}),
}


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    monkeypatch.setattr(buckets, "ladder", lambda size: [buckets.Bucket(16, 192), buckets.Bucket(24, 448)])


def prepared(case, hardware):
    kind, words, facts = CASES[case]
    benchmark = kind(settings_of(*words), facts, Batching(1, 2, 1), hardware, Group())
    torch.manual_seed(0)
    step = warmed_up_step(benchmark, benchmark.model(), [2, 1], [])
    step.model.train()
    return benchmark, step


def train(benchmark, step, numbers):
    """Accumulate over two steps, of which some are short, at a changing rate."""
    for number in numbers:
        random = np.random.RandomState(number)
        step.seed(number)
        step.accumulate(benchmark.collate([benchmark.made_up(random) for _ in range(1 if number % 3 == 2 else 2)]))
        if number % 2:
            step.update(0.001 * number)
    step.park()
    return [report.loss for report in step.reports()], step.step_records()


@pytest.mark.parametrize(
    ("case", "precision"),
    [*((case, "fp32") for case in CASES), ("cosmoflow", "fp16"), ("lamb", "fp16"), ("sgd", "fp16")],
)
def test_graphs_train_and_resume_as_the_plain_step_does_and_none_is_captured_late(case, precision):
    plain_benchmark, plain = prepared(case, Hardware(CPU, precision))
    wanted = [train(plain_benchmark, plain, numbers) for numbers in (range(3), range(3, 8))]

    benchmark, first = prepared(case, GraphHardware(CPU, precision))
    found = [train(benchmark, first, range(3))]
    hardware = GraphHardware(CPU, precision)
    benchmark, resumed = prepared(case, hardware)
    resumed.restore(copy.deepcopy(first.state()))  # with a step's gradients pending
    captured = len(hardware.captured)
    found.append(train(benchmark, resumed, range(3, 8)))

    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-6)
    torch.testing.assert_close(resumed.model.state_dict(), plain.model.state_dict(), rtol=1e-3, atol=1e-4)
    assert len(hardware.captured) == captured
    assert sum(graph.replays for graph in hardware.captured[:2]) == 5
    if case != "rmsprop":  # which keeps its count on the host, and so updates without a graph
        assert hardware.captured[-1].replays == 3


def test_a_shape_that_was_not_captured_runs_without_a_graph():
    hardware = GraphHardware(CPU)
    benchmark, step = prepared("sgd", hardware)
    step.accumulate(benchmark.collate([benchmark.made_up(np.random.RandomState(0))] * 3))
    assert [graph.replays for graph in hardware.captured] == [0, 0, 0]
    assert all(gradient.any() for gradient in step.gradients.sums)


def test_the_update_that_a_resumed_run_replaces_is_released_outside_a_capture():
    hardware = GraphHardware(CPU)
    _, step = prepared("sgd", hardware)
    step.restore(copy.deepcopy(step.state()))
    assert [graph.is_reset for graph in hardware.captured] == [False, False, True, False]


def test_validation_is_tried_while_the_graphs_hold_their_memory(monkeypatch):
    hardware, score, graphs = GraphHardware(CPU), Net.score, []
    monkeypatch.setattr(Net, "score", lambda *arguments: graphs.append(len(hardware.captured)) or score(*arguments))
    benchmark = Net(settings_of("oc20"), {}, Batching(1, 2, 1), hardware, Group())
    warmed_up_step(benchmark, benchmark.model(), [2], [4])
    assert graphs == [2]


def test_a_loss_that_reads_a_value_back_is_refused_with_the_setting(monkeypatch):
    loss = Net.loss
    monkeypatch.setattr(Net, "loss", lambda self, model, batch: batch["x"].sum().item() and loss(self, model, batch))
    with pytest.raises(mlhpc.RunError, match=r"cannot be captured.*gpu\.graphs=false"):
        prepared("sgd", GraphHardware(CPU))


def test_closing_releases_every_graph_and_no_step_waits_for_the_collector():
    hardware = GraphHardware(CPU)
    gc.disable()
    try:
        steps = [prepared("sgd", hardware)[1], prepared("sgd", Hardware(CPU))[1]]
        steps[0].close()
        references = list(map(weakref.ref, steps))
        del steps
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()
    assert [graph.is_reset for graph in hardware.captured] == [True] * 3
