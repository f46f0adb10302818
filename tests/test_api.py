"""`import mlhpc`, in this process as in a script or a notebook."""

import json
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import mlhpc
from tests.support import commands
from tests.support.training import launcher, logged

SMALL = {"data.generate": {"train": 8, "validation": 4}, "batch_size": 4, "precision": "fp32", "device": "cpu"}


class Line(mlhpc.Benchmark):
    """Its metric is a percentage."""

    def model(self):
        return torch.nn.Linear(3, 1)

    def loss(self, model, batch):
        return mlhpc.Loss((model(batch["x"])[:, 0] - batch["y"]).square().sum(), len(batch["y"]))

    def score(self, model, batch):
        total, count, _ = self.loss(model, batch)
        return mlhpc.Totals(total, 100 * ((model(batch["x"])[:, 0] - batch["y"]).abs() < 0.1).sum(), count)


def point(random):
    x = random.normal(size=3)
    return {"y": x.sum(), "x": x}


def line(benchmark=Line, **parts):
    parts = {"generate": point, "metric": "% near", "target": 99, "higher_is_better": True, **parts}
    return mlhpc.define("line", "a sum of three", benchmark=benchmark, **parts)


def test_describing_and_scoring_need_no_torch_and_the_import_loads_nothing():
    program = """if True:
        import sys, mlhpc
        assert [name for name in sys.modules if name.startswith("mlhpc")] == ["mlhpc"]
        mlhpc.train, mlhpc.derive("mine", "", base="oc20", benchmark="absent:Class"), mlhpc.setting, mlhpc.RunError
        assert mlhpc.score(sys.argv[1])[0]["benchmark"] == "cosmoflow" and "torch" not in sys.modules
    """
    commands.mlhpc("-c", program, commands.REPOSITORY / "tests/formats/run-1/mllog.txt", launcher=[sys.executable])
    assert all(getattr(mlhpc, name).__name__ == name for name in mlhpc.__all__)


def test_runs_in_one_process_equal_the_commands_and_leave_the_process_as_it_was(tmp_path):
    (tmp_path / "mine.yaml").write_text("max_epochs: 5\nseed: 1\nhparams: {conv_size: 2}")
    settings, file = {**SMALL, "seed": 2, "max_epochs": 3}, str(tmp_path / "mine.yaml")
    random, threads, handler = torch.get_rng_state(), torch.get_num_threads(), signal.getsignal(signal.SIGINT)
    with torch.no_grad():
        first = mlhpc.train("cosmoflow", settings, config=file, out=tmp_path / "a", max_epochs=1, threads=threads + 1)
    assert torch.equal(torch.get_rng_state(), random)
    assert (torch.get_num_threads(), signal.getsignal(signal.SIGINT)) == (threads, handler)
    assert first == json.loads((tmp_path / "a/result.json").read_text()) and (first["seed"], first["epochs"]) == (2, 1)

    saved = tmp_path / "a/config.yaml"
    with ThreadPoolExecutor() as pool:
        again = pool.submit(mlhpc.train, "cosmoflow", config=saved, out=tmp_path / "b", threads=1).result()
    command = commands.mlhpc_json("train", "cosmoflow", "--config", saved, f"out={tmp_path / 'c'}", "threads=1")
    assert again["eval_loss"] == command["eval_loss"] == pytest.approx(first["eval_loss"], rel=1e-5)
    assert mlhpc.score(str(tmp_path / "a")) == commands.mlhpc_json("score", tmp_path / "a", status=None)["results"]


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (lambda: mlhpc.train("cosmofow"), "did you mean cosmoflow?"),
        (lambda: mlhpc.train(Line), "benchmark must be a name"),
        (lambda: mlhpc.train("oc20", ["seed=1"]), "settings must be a dictionary"),
        (lambda: mlhpc.train("oc20", max_epoch=1), "did you mean max_epochs?"),
        (lambda: mlhpc.train("oc20", {"hparams": {"lr_initial": float("nan")}}), "lr_initial must be a number"),
        (lambda: mlhpc.train("oc20", config="absent.yaml"), "cannot read absent.yaml"),
        (lambda: mlhpc.train("oc20", config={"seed": 1}), "config must be a path"),
        (lambda: mlhpc.train("oc20", data={"dir": "absent"}), "absent does not exist"),
        (lambda: mlhpc.train(line(generate=None)), "line cannot generate data; set data.dir"),
        (lambda: mlhpc.train(line(generate=lambda random: [1])), "a sample must be a dictionary"),
        (lambda: mlhpc.train(line("absent:Line")), "cannot load absent:Line: ModuleNotFoundError"),
        (lambda: mlhpc.train(line(mlhpc.Benchmark)), "must define loss, model, score"),
        (lambda: mlhpc.train(line(torch.nn.Linear)), "must subclass mlhpc.Benchmark"),
        (lambda: mlhpc.train(line(), {"submission.division": "closed"}), "has no closed division"),
        (lambda: mlhpc.score("absent"), "no such file or folder"),
        (lambda: mlhpc.score(".", metric="speed"), "unknown metric"),
        (lambda: mlhpc.score(None), "path must be a path"),
    ],
)
def test_bad_input_raises_our_error(call, said, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(mlhpc.InputError) as error:
        call()
    assert said in str(error.value)


def test_a_failure_raises_and_ctrl_c_saves_ends_the_script_and_works_again(tmp_path):
    class Interrupted(Line):
        def learning_rate(self, update, epoch):
            if update == 3:
                os.kill(os.getpid(), signal.SIGINT)
            return 0.1

    with pytest.raises(mlhpc.RunError, match="loss is not finite"):
        mlhpc.train(line(), SMALL, out=tmp_path / "failed", hparams={"learning_rate": 1e30})
    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt, match="resume=True"):
        mlhpc.train(line(Interrupted), SMALL, out=tmp_path / "run", seed=1, max_epochs=200)
    assert signal.getsignal(signal.SIGINT) == handler
    result = mlhpc.train(line(Interrupted), out=tmp_path / "run", resume=True)
    assert (result["status"], result["eval_metric"], result["resumed"]) == ("success", 100, True)


def test_ones_own_files_train_alike_when_staged_and_a_bad_one_is_named(tmp_path):
    def read(path):
        *x, y = np.loadtxt(path)
        return {"x": x, "y": y}

    random, own = np.random.RandomState(0), line(read=read, suffix=".txt")
    for name in ("train", "validation"):
        (tmp_path / name).mkdir()
        for number in range(6):
            np.savetxt(tmp_path / name / f"{number}.txt", random.normal(size=4))
    settings = {**SMALL, "data.dir": tmp_path, "seed": 1, "max_epochs": 1, "hparams.learning_rate": np.float32(0.5)}
    plain = mlhpc.train(own, settings, out=tmp_path / "plain")
    staged = mlhpc.train(own, settings, out=tmp_path / "staged", data={"stage_dir": tmp_path / "local"})
    assert plain["eval_loss"] == staged["eval_loss"] and logged(tmp_path / "plain", "opt_learning_rate") == [0.5]
    assert "line is not an MLPerf HPC benchmark" in plain["unofficial_because"]
    for number, (text, said) in enumerate([("1 2 3", "where samples hold"), ("1 2 3 nan", "not finite"), ("a", "")]):
        (tmp_path / "train/1.txt").write_text(text)
        with pytest.raises(mlhpc.InputError, match=rf"train/1\.txt .*{said}"):
            mlhpc.train(own, settings, out=tmp_path / f"bad{number}")


@pytest.mark.parametrize("kind", ["torchrun", "mpiexec"])
def test_a_script_under_a_launcher_makes_several_runs_and_outlives_a_refusal(kind, tmp_path):
    (tmp_path / "script.py").write_text(
        f"""if True:
        import sys, mlhpc
        sys.path.append({str(commands.REPOSITORY)!r})
        from tests.test_api import SMALL, line
        for out in "aab":
            try:
                mlhpc.train(line(), SMALL, out=out, seed=1, max_epochs=1, warmup_batches=0)
            except mlhpc.InputError as error:
                assert "already holds a run" in str(error)
        """
    )
    commands.mlhpc(launcher=[*launcher(kind, 2)[:-1], "script"], cwd=tmp_path, timeout=120)
    first, second = (json.loads((tmp_path / out / "result.json").read_text()) for out in "ab")
    assert (first["ranks"], first["eval_loss"]) == (2, second["eval_loss"])
