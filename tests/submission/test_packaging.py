"""`mlhpc package`, held against MLCommons' untouched package checker and summariser."""

import json
import os
import shutil
import subprocess

import pytest
from mlperf_logging.package_checker import package_checker
from mlperf_logging.result_summarizer import result_summarizer

from mlhpc import __version__
from mlhpc.submission import score
from mlhpc.submission.packaging import source
from tests.support.logs import BENCHMARKS, snapshot, system, write_launch, write_log, write_runs


def officially_accepted(root, scratch):
    copy = str(shutil.copytree(root, scratch))
    systems = package_checker.check_systems(copy, "hpc", "3.0.0")
    return systems and package_checker.check_training_result_files(copy, "hpc", "3.0.0", True, *[False] * 4)


def with_run_folders(launch, **versions):
    for index, log in enumerate(sorted(launch.glob("result_*.txt"))):
        folder = launch / "runs" / str(index)
        folder.mkdir(parents=True)
        shutil.copy(log, folder / "mllog.txt")
        (folder / "config.yaml").write_text(f"seed: {index + 1}\ndata:\n  dir: /data\n")
        result = {"seed": index + 1, "ranks": 8, "hardware": {"nodes": 2, "launcher": "srun"}}
        result["versions"] = {"mlhpc": __version__, "revision": None, "torch": "2.4.1+rocm6", **versions}
        (folder / "result.json").write_text(json.dumps(result))
    return launch


@pytest.mark.parametrize("benchmark", BENCHMARKS)
def test_the_official_tools_accept_the_package_and_give_our_score(tmp_path, cli, benchmark):
    needed, usual = 10 if benchmark == "cosmoflow" else 5, BENCHMARKS[benchmark][3]
    quick = [{"start": 100 * index, "epochs": usual - index % 2} for index in range(needed + 2)]
    write_launch(tmp_path / "in/tts", "tts", quick, benchmark=benchmark)
    night = write_launch(
        tmp_path / "in/night", "throughput", [{}] * needed + [{"status": None}], system(32), benchmark=benchmark
    )
    write_log(night / "pruned_results/result_20.txt", benchmark=benchmark, seed=99, minutes=90)
    before = snapshot(tmp_path / "in")
    answer = cli("package", tmp_path / "in", "--out", tmp_path / "out", "--json").json
    root = tmp_path / "out/ACME"
    assert answer["package"] == str(root) and snapshot(tmp_path / "in") == before
    assert officially_accepted(root, tmp_path / "checked")

    throughput, tts = (result.figures for result in score(tmp_path / "in"))
    strong, weak, *_ = result_summarizer.summarize_results(str(shutil.copytree(root, tmp_path / "sum")), "hpc", "3.0.0")
    assert tts.tts_rcp_normalised_minutes > tts.tts_raw_minutes
    assert strong[benchmark].dropna().item() == pytest.approx(tts.tts_rcp_normalised_minutes, rel=1e-12)
    theirs = [
        weak[f"{benchmark}:{name}"].item() for name in ("time_to_train_all", "number_of_models", "instance_scale")
    ]
    assert theirs == pytest.approx([throughput.ttta_minutes, needed, 8], rel=1e-12)

    assert sorted(path.name for path in (root / "systems").iterdir()) == ["Anvil_n2.json", "Anvil_n32.json"]
    assert len(list(root.glob("results/Anvil_n2/strong/*/other_runs/*"))) == 2
    assert answer["results"][1]["proven_scale"] == 8 * (needed + 1)
    assert [note["file"] for note in answer["notes"] if note["code"] == "left-out"] == [f"{night}/result_{needed}.txt"]
    cli("check", root)


def test_the_package_holds_what_repeats_a_run(tmp_path, cli):
    launch = with_run_folders(write_launch(tmp_path / "tts", "tts"))
    (launch / "job.sbatch").write_text("#SBATCH --nodes=2")
    assert cli("package", launch, "--out", tmp_path, "--json").json["notes"] == []
    home = tmp_path / "ACME/benchmarks/deepcam/implementations/Anvil"
    pins = (home / "requirements.txt").read_text().split("# As installed at packaging")
    assert pins[0].endswith("\ntorch==2.4.1\n") and "\nh5py==" in pins[1] and "torch==" not in pins[1]
    assert (home / "runs/strong/job.sbatch").exists()
    assert json.loads((home / "Anvil_mlhpc.json").read_text())["versions"][0]["mlhpc"] == __version__
    assert "mlhpc.cli.main:main" in (home / "../mlhpc/pyproject.toml").read_text()
    assert (home / "../mlhpc/mlhpc/benchmarks/__init__.py").exists() and (home / "README.md").exists()

    (tmp_path / "srun").write_text('#!/bin/sh\necho "$@"\n')
    (tmp_path / "srun").chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    started = subprocess.check_output([home / "run_and_time.sh", "strong/result_3", "out=again"], env=env, text=True)
    config = home / "runs/strong/result_3/config.yaml"
    assert started == f"--nodes 2 --ntasks 8 mlhpc train deepcam --config {config} out=again\n"
    assert config.read_text().startswith("seed: 4")
    assert "data.dir=." in subprocess.check_output([home / "init_datasets.sh", "."], text=True)


def test_the_package_installs_the_extras_that_its_runs_need(tmp_path, cli):
    launch = with_run_folders(write_launch(tmp_path / "tts", "tts"))
    result = launch / "runs/2/result.json"
    result.write_text(result.read_text().replace('"nodes"', '"backend": "mpi", "nodes"'))
    cli("package", launch, "--out", tmp_path)
    setup = tmp_path / "ACME/benchmarks/deepcam/implementations/Anvil/setup.sh"
    assert setup.read_text().endswith(""" "$copy" 'mpi4py>=4'\n""")
    assert [need.partition(">")[0] for need in source.optional_needs({"openfold", "gloo"})] == ["biopython"]


def test_the_revision_that_ran_is_packaged_and_not_todays(tmp_path, cli, monkeypatch):
    checkout = tmp_path / "checkout"
    write_log(checkout / "mlhpc/model.py").write_text("then")
    (checkout / ".gitignore").touch()
    write_log(checkout / "tests/sample.txt")
    git = ["git", "-C", checkout, "-c", "user.name=a", "-c", "user.email=a@example.org"]
    for words in (["init"], ["add", "."], ["commit", "-m", "then"]):
        subprocess.run([*git, *words], check=True, capture_output=True)
    revision = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    (checkout / "mlhpc/model.py").write_text("now")
    monkeypatch.setattr(source, "_PACKAGE", checkout / "mlhpc")
    cli("package", with_run_folders(write_launch(tmp_path / "tts", "tts"), revision=revision), "--out", tmp_path)
    code = tmp_path / f"ACME/benchmarks/deepcam/implementations/mlhpc-{revision[:12]}"
    assert [path.read_text() for path in code.rglob("*") if path.is_file()] == ["then"]


def test_code_that_is_not_at_hand_must_be_given(tmp_path, cli):
    launch = with_run_folders(write_launch(tmp_path / "tts", "tts"), revision="0" * 40)
    assert "code-differs" in cli("package", launch, "--out", tmp_path / "out", status=2).err
    assert not (tmp_path / "out").exists()
    write_log(tmp_path / "theirs/.git/config")
    (tmp_path / "theirs/train.py").write_text("theirs")
    (tmp_path / "theirs/loop").symlink_to(".")
    cli("package", launch, "--out", tmp_path / "out", "--code", tmp_path / "theirs")
    assert os.listdir(tmp_path / "out/ACME/benchmarks/deepcam/implementations/theirs") == ["train.py"]


@pytest.mark.parametrize(
    ("code", "metric", "entry"),
    [
        ("throughput-without-tts", "throughput", {}),
        ("placeholder", "tts", {"submission_org": "unspecified"}),
        ("placeholder", "tts", {"submission_platform": "2xSUBMISSION_PLATFORM_PLACEHOLDER"}),
        ("placeholder", "tts", {"described": system(cooling="TBD")}),
        ("unofficial", "tts", {"reasons": ["generated data"]}),
        ("too-few-runs", "tts", {"runs": 4}),
        ("seed-duplicate", "tts", {"seed": 5}),
        ("rcp-fail", "tts", {"epochs": 5}),
        ("system-invalid", "tts", {"described": {"number_of_nodes": 2, "accelerators_per_node": 4}}),
        ("official-package", "tts", {"runs": [{}] * 4 + [{"status": None, "global_batch_size": None}]}),
    ],
)
def test_a_refusal_names_its_cause_and_writes_nothing(tmp_path, cli, code, metric, entry):
    launch = write_launch(tmp_path / "in", metric, **entry)
    assert f"error {code}" in cli("package", launch, "--out", tmp_path / "out/deep", status=2).err
    assert os.listdir(tmp_path) == ["in"]


@pytest.mark.parametrize("rule_set", ["1.0.0", "3.0.0"])
def test_an_invalid_pruned_log_is_refused_under_every_rule_set(tmp_path, cli, rule_set):
    write_launch(tmp_path / "in/tts", "tts")
    path = write_log(write_launch(tmp_path / "in/night", "throughput") / "pruned_results/result_5.txt", status=None)
    refusal = cli("package", tmp_path / "in", "--out", tmp_path / "out", "--rules", rule_set, status=2).err
    assert "error pruned-invalid" in refusal and str(path) in refusal


def test_an_unofficial_open_run_on_a_shared_cpu_node_is_packaged_with_both_warnings(tmp_path, cli):
    laptop = system(1, accelerators_per_node="0", division="open")
    runs = {"submission_division": "open", "number_of_nodes": 1, "accelerators_per_node": 0, "reasons": ["generated"]}
    launches = [write_launch(tmp_path / metric, metric, 5, laptop, **runs) for metric in ("tts", "throughput")]
    text = cli("package", *launches, "--out", tmp_path).out
    assert "the rules do not cover" in text and "unofficial: generated" in text
    assert "unofficial" in next(tmp_path.glob("ACME/benchmarks/*/*/Anvil/README.md")).read_text()
    assert officially_accepted(tmp_path / "ACME", tmp_path / "checked")


def test_an_audit_can_be_asked_for(tmp_path, cli):
    launch = write_launch(tmp_path / "tts", "tts", epochs=5)
    assert "warning rcp-fail" in cli("package", launch, "--out", tmp_path, "--rcp-bypass").out
    assert officially_accepted(tmp_path / "ACME", tmp_path / "checked")


def test_a_bare_folder_takes_a_description_of_the_whole_machine_at_its_own_size(tmp_path, cli):
    words = ["package", write_runs(tmp_path / "logs"), "--out", tmp_path / "out", "--metric", "tts", "--rules", "2.0"]
    assert "--system" in cli(*words, status=2).err
    (tmp_path / "system.json").write_text(json.dumps(system(512, submitter="../My Lab", division="", status="")))
    cli(*words, "--system", tmp_path / "system.json")
    described = json.loads((tmp_path / "out/My_Lab/systems/Anvil.json").read_text())
    assert (described["number_of_nodes"], described["division"], described["status"]) == ("2", "closed", "onprem")
    assert score(tmp_path / "out")[0].folder.rule_set == "2.0.0"
    assert "never overwritten" in cli(*words, "--system", tmp_path / "system.json", status=2).err


def test_two_sets_for_one_place_are_refused(tmp_path, cli):
    launches = [write_launch(tmp_path / name, "tts") for name in "ab"]
    assert "give one of them" in cli("package", *launches, "--out", tmp_path / "out", status=2).err
