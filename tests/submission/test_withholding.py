"""No credential reaches a package, a bundle, a report or a leaderboard."""

import json
import shlex
import shutil

import pytest
import yaml

from mlhpc.formats.redaction import Redactor
from mlhpc.submission import score
from mlhpc.submission.packaging import implementation, withhold
from tests.submission.test_packaging import with_run_folders
from tests.support import launches
from tests.support.bundles import write_bundle, write_metadata
from tests.support.launches import STAND_IN
from tests.support.logs import snapshot, write_launch

MARK = "madeup"  # every secret here holds this
SITE = {
    "kind": "slurm",
    "env": {"WANDB_API_KEY": f"{MARK}-1", "ODD": f"{MARK}odd", "NCCL_DEBUG": "WARN", "proxy": f"x://a:{MARK}-2@b"},
    "wrapper": ["numactl", "--interleave=all", "env", f"ANY={MARK}wrap"],
    "srun_args": ["--mem=0", f"--export=ALL,ANY={MARK}srun"],
    "container": {"runtime": "apptainer", "image": f"docker://a:{MARK}-3@b/c", "args": ["--nv", "-p", f"{MARK}arg"]},
}
CACHE = {"command": f"/opt/drop-caches {MARK}cache"}


def edit_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@pytest.fixture
def launch(tmp_path):
    """As the first release stored it, with a sixth instance that failed and quoted what it was given."""
    folder = with_run_folders(write_launch(tmp_path / "tts", "tts"))
    settings = yaml.safe_dump({"format": 1, "benchmark": "deepcam", "site": SITE, "cache": CACHE})
    (folder / "launch.yaml").write_text(settings)
    (folder / "notes.yaml").write_text(f"mine: {MARK}notes")
    (folder / "job-7.sbatch").write_text(
        f"#!/bin/bash\n#SBATCH --nodes=2\n#SBATCH --comment={MARK}comment\n# export OLD={MARK}old\nmodule load cuda\n"
        f"tool login \\\n  {MARK}setup\nexec /opt/python -m mlhpc launch tts deepcam --config /dev/stdin"
        f" <<'END OF SETTINGS'\n{settings}END OF SETTINGS\n"
    )
    reason = f"its last output: no access with {MARK}odd, {MARK}setup, {MARK}cache or {MARK}-2"
    instances = [{"index": 5, "status": "failed", "reason": reason}]
    edit_json(folder / "launch.json", settings={"cache.command": CACHE["command"]}, instances=instances)
    for run in (folder / "runs").iterdir():
        (run / "config.yaml").write_text(yaml.safe_dump({"data": {"dir": "/data"}, "cache": CACHE}))
        command = ["/opt/bin/mlhpc", "train", "deepcam", f"cache.command={CACHE['command']}"]
        edit_json(run / "result.json", command=command, status="aborted", reason=reason)
    with (folder / "result_0.txt").open("a") as log:
        log.write(f"+ export WANDB_API_KEY={MARK}-1\nsigned in with {MARK}-1\n")
    return folder


def leaks(root):
    return [path for path, content in snapshot(root).items() if content and MARK.encode() in content]


def test_a_package_keeps_what_a_reviewer_needs_and_lists_what_it_withheld(launch, tmp_path, cli, monkeypatch):
    monkeypatch.setenv("SHELL_TOKEN", f"{MARK}-4")
    code = {
        "train.py": f'login(key="{MARK}0123456789")\nlogin(token=mine)\nSEEN = "{MARK}-1", "{MARK}-4"\n',
        "run.sh": f"export HF_TOKEN={MARK}shell\nmy_tool --flag value\n",
        "site.yaml": yaml.safe_dump(SITE),
        "model.yaml": "# As it was.\nlayers: [1, 2]\n",
        "state.bin": f"\0{MARK}-1",
        **dict.fromkeys(("id_rsa", "server.pem", "secrets.json", "prod.env", ".netrc"), MARK),
    }
    (tmp_path / "code").mkdir()
    for name, text in code.items():
        (tmp_path / "code" / name).write_text(text)
    before = snapshot(launch)
    said = cli("package", launch, "--out", tmp_path / "out", "--code", tmp_path / "code")
    assert leaks(tmp_path / "out") == [] and MARK not in said.out + said.err and snapshot(launch) == before
    assert all(name in said.out for name in ("site.env.WANDB_API_KEY", "site.env.ODD", "cache.command", "id_rsa"))
    assert "site.wrapper (ANY)" in json.loads((tmp_path / "out/ACME/mlhpc_package.json").read_text())["withheld"]

    home = tmp_path / "out/ACME/benchmarks/deepcam/implementations"
    site = yaml.safe_load((home / "Anvil/runs/strong/launch.yaml").read_text())["site"]
    assert site["env"]["NCCL_DEBUG"] == "WARN" and site["container"]["image"] == "docker://a:WITHHELD@b/c"
    assert site["wrapper"] == ["numactl", "--interleave=all", "env", "ANY=WITHHELD"]
    script = (home / "Anvil/runs/strong/job-7.sbatch").read_text()
    assert all(kept in script for kept in ("--nodes=2", "module load cuda", "launch tts deepcam", "NCCL_DEBUG: WARN"))
    assert sorted(path.name for path in (home / "code").iterdir()) == ["model.yaml", "run.sh", "site.yaml", "train.py"]
    assert (home / "code/model.yaml").read_text() == code["model.yaml"]
    assert "token=mine" in (home / "code/train.py").read_text() and "--flag value" in (home / "code/run.sh").read_text()
    assert score(tmp_path / "out")[0].figures.tts_minutes == score(launch)[0].figures.tts_minutes


def test_a_bundle_holds_none_and_says_so(launch, tmp_path, cli):
    file = write_metadata(tmp_path, f"Run `hub --token {MARK}-5`.", metric="IoU", code=f"https://a:{MARK}-6@b/c")
    answer = cli("package", launch, "--division=research", "--metadata", file, "--out", tmp_path / "out", "--json")
    assert leaks(tmp_path / "out") == [] and MARK not in answer.out and "cache.command" in answer.json["withheld"]


def test_a_report_shows_none(launch, tmp_path, cli):
    other = shutil.copytree(launch / "runs/0", tmp_path / "other")
    (other / "config.yaml").write_text(yaml.safe_dump({"cache": {"command": f"tool {MARK}other"}}))
    edit_json(other / "result.json", reason=f"it refused {MARK}other")
    cli("report", launch, launch / "runs/1", other, "--out", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert MARK not in page and "no access with WITHHELD" in page and "/opt/drop-caches WITHHELD" in page


def test_a_leaderboard_shows_none_even_from_a_bundle_that_holds_them(launch, tmp_path, cli):
    root = write_bundle(tmp_path, "Old", {}, code="https://example.org/code")
    (root / "README.md").write_text(f"Fetch <https://a:{MARK}-7@example.org/data>.")
    (root / "bundle.json").write_text((root / "bundle.json").read_text().replace("://", f"://a:{MARK}-8@"))
    cli("leaderboard", root, launch, "--out", tmp_path / "site")
    assert leaks(tmp_path / "site") == []


def test_an_error_message_quotes_no_password(tmp_path, cli):
    assert MARK not in cli("score", tmp_path / f"--password={MARK}-9", status=2).err


def test_the_commands_that_a_real_launch_records_are_cleaned(tmp_path):
    out, wrapper = tmp_path / "launch", ["env", f"ANY={MARK}", *shlex.split(STAND_IN[0].partition("=")[2])]
    launches.launch("tts", out, f"site.wrapper={json.dumps(wrapper)}", "launch.runs=1", "device=cpu", status=1)
    seed = launches.ledger(out)["instances"][0]["seed"]
    (out / "runs/0/config.yaml").write_text(f"seed: {seed}")  # the stand-in for training records no seed
    edit_json(out / "runs/0/result.json", seed=seed)
    (result,) = score(out)
    (tmp_path / "code").mkdir()
    placed = implementation.PlacedResult(result, [(result.runs[0], "result_0.txt")])
    implementation.write(tmp_path / "package", "anvil", [placed], tmp_path / "code")
    withhold.clean(tmp_path / "package", Redactor())
    assert leaks(tmp_path / "package") == []
    assert "ranks by: env ANY=WITHHELD /" in next(tmp_path.rglob("run_and_time.sh")).read_text()
