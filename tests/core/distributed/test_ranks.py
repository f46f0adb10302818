"""However an update is spread over ranks and steps, it is the same update."""

import pytest
import torch
from pytest import approx

from tests.support.commands import mlhpc, mlhpc_json
from tests.support.training import TINY, final_weights, launcher, logged, metrics, train

# Adam turns the rounding noise in a gradient near zero into a whole step, so DeepCAM's rate is kept low.
WORDS = {
    "cosmoflow": [*TINY["cosmoflow"], "max_epochs=2", "hparams.l2=0.01"],
    "deepcam": [*TINY["deepcam"], "max_epochs=1", "hparams.start_lr=1e-6"],
    "oc20": [*TINY["oc20"], "max_epochs=2", "data.generate.train=9"],  # rank 1's last batch is empty
}


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    runs = {}

    def run(benchmark):
        if benchmark not in runs:
            runs[benchmark] = tmp_path_factory.mktemp(benchmark)
            train(benchmark, runs[benchmark], *WORDS[benchmark], "batch_size=4")
        return runs[benchmark]

    return run


def assert_same_run(first, second):
    for ours, wanted in zip(metrics(first), metrics(second), strict=True):
        for key in ("lr", "train_loss", "eval_loss", "eval_metric"):
            assert ours[key] == approx(wanted[key], rel=2e-4), key
    torch.testing.assert_close(final_weights(first), final_weights(second), rtol=1e-3, atol=2e-4)


@pytest.mark.parametrize(
    ("benchmark", "kind", "backend"),
    [
        ("cosmoflow", "torchrun", "gloo"),
        ("cosmoflow", "mpiexec", "mpi"),
        ("cosmoflow", "openmpi", "gloo"),
        ("oc20", "torchrun", "gloo"),
        ("oc20", "mpiexec", "gloo"),
        ("oc20", "mpiexec", "mpi"),
        ("deepcam", "torchrun", "gloo"),
        ("deepcam", "mpiexec", "mpi"),
    ],
)
def test_two_ranks_match_one_rank_with_twice_the_batch(alone, benchmark, kind, backend, tmp_path):
    """The 5 validation samples make uneven shards. CosmoFlow's ranks are new interpreters, as a user's are."""
    words = [*WORDS[benchmark], "batch_size=2", f"backend={backend}"]
    words += ["hparams.batchnorm_group_size=2"] * (benchmark == "deepcam")
    result = train(benchmark, tmp_path, *words, launcher=launcher(kind, 2, fresh=benchmark == "cosmoflow"))
    assert (result["ranks"], result["hardware"]["backend"]) == (2, backend)
    assert logged(tmp_path, "global_batch_size") == [4]
    assert_same_run(tmp_path, alone(benchmark))


@pytest.mark.parametrize("benchmark", ["cosmoflow", "oc20"])
def test_accumulation_equals_the_larger_batch(alone, benchmark, tmp_path):
    train(benchmark, tmp_path, *WORDS[benchmark], "batch_size=1", "global_batch_size=4", "data.workers=2")
    assert (logged(tmp_path, "global_batch_size"), logged(tmp_path, "gradient_accumulation_steps")) == ([4], [4])
    assert_same_run(tmp_path, alone(benchmark))


def test_balancing_evens_the_load_and_keeps_the_update(tmp_path):
    for atoms in (3, 24):
        mlhpc("data", "generate", "oc20", tmp_path / str(atoms), f"atoms={atoms}", "train=12", "validation=1")
    (tmp_path / "24/train/data.0000.lmdb").rename(tmp_path / "3/train/data.0001.lmdb")
    words = [*WORDS["oc20"], f"data.dir={tmp_path / '3'}", "batch_size=6", "max_epochs=1", "seed=3"]
    for name in ("false", "true"):
        train("oc20", tmp_path / name, *words, f"data.balance={name}", launcher=launcher("mpiexec", 2))
    assert_same_run(tmp_path / "true", tmp_path / "false")
    assert metrics(tmp_path / "false")[0]["load_balance"] < 0.8 < metrics(tmp_path / "true")[0]["load_balance"]


def test_more_ranks_than_validation_samples_give_the_exact_mean(alone):
    words = [
        "evaluate",
        "oc20",
        *WORDS["oc20"],
        "data.generate.validation=2",
        f"weights={alone('oc20') / 'checkpoint.pt'}",
    ]
    one, three = mlhpc_json(*words), mlhpc_json(*words, launcher=launcher("mpiexec", 3))
    assert (three["eval_loss"], three["eval_metric"]) == approx((one["eval_loss"], one["eval_metric"]), rel=1e-6)


def test_an_mpi_world_of_another_size_than_the_launchers_is_refused(tmp_path):
    words = ["train", "cosmoflow", f"out={tmp_path}", "backend=mpi"]
    done = mlhpc(*words, launcher=launcher("torchrun", 2), status=None)
    assert done.returncode != 0
    assert "of 2, but MPI sees rank 0 of 1" in done.stderr
    assert not (tmp_path / "mllog.txt").exists()
