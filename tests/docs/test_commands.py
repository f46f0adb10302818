"""Each page's commands, in its order, in one shell in a copy of the checkout. `shortened.py` stands for `mlhpc`."""

import functools
import http.server
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import threading
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from mlhpc.core.config import registry
from mlhpc.data_prep.download import find_set
from tests.interface import surface
from tests.support import forking
from tests.support.commands import REPOSITORY, mlhpc, shared
from tests.support.launches import CONVERGING
from tests.support.training import train

pytestmark = pytest.mark.manual

# The install lines are run by .ci/run, tests/test_install.py and installing.md. The tests have no container engine.
LEFT_OUT = re.compile(r"^(python3 -m venv .*torch==|export PATH=|docker |apptainer ).*$", re.MULTILINE)
# What a page says of a cluster and the official data, scaled to one machine.
EVERYWHERE = {
    r"(?<![\w.])/(data|scratch|local)/": r"\1/",
    r"(data download cosmoflow \S+)": r'\1 --set small --base-url "$MIRROR"',
    r"srun( --ntasks-per-node=1)? mlhpc": "mlhpc",
    r"mpiexec -n \d+": "mpiexec -n 2",
    r"torchrun (.*) -m mlhpc": r"torchrun --standalone --local-addr=localhost \1 --no-python mlhpc",
    r"preset=rcp-\d+ ": "batch_size=2 hparams.n_conv_layers=3 ",
    r" site.time=\S+$": "",
    r"^python -m perf": 'PYTHONPATH="$CHECKOUT" python -m perf',
}
ENTRY = (
    "printf 'preset: mini\\ndata: {dir: data/cosmoflow}\\nsubmission: {org: ACME, platform: Anvil}\\n' > entry.yaml\n"
)
BY_HAND = 's/"division": ""/"division": "open"/; s/"status": ""/"status": "onprem"/; s/: ""/: "none"/'
FILL_IN = {r"^(mlhpc system --out system.json).*": rf"\1 && sed -i '{BY_HAND}' system.json"}
TTS = "mlhpc launch tts cosmoflow submission.org=ACME submission.platform=Anvil out=runs/tts\n"
# Pages that score need runs that meet the official target. Theirs start from a small model that has met it already.
SMALL = {"data.generate.side": 16, "data.generate.validation": 32, "hparams.n_conv_layers": 3, "hparams.conv_size": 8}
QUICK = {**SMALL, "weights": "trained.pt", "hparams.lr_schedule.base_lr": 1e-6}


class Page:
    def __init__(self, before="", changes=(), settings=()):
        """`before` makes what the page takes as given."""
        self.before, self.changes, self.settings = before, dict(changes), dict(settings)


PAGES = {
    "README.md": Page(
        'tar -xf "$SHARED/real/results/hpc_results_v3.0.tar.xz" --wildcards "*/eos_n256*/strong/*"\n',
        {
            "tts oc20": "tts oc20 target=0.99 hparams.hidden_channels=16",
            "bench cosmoflow": "bench cosmoflow bench.steps=2 data.generate.side=32",
            r"(mlhpc check \S+)": r"\1 || [ $? = 1 ]",
        },
    ),
    # ReFrame's run is tested in tests/diagnose/test_bench.py, and so is Slurm's. A busy machine may fail the baseline.
    "bench.md": Page(
        changes={
            r"^reframe .*": "",
            r"bench deepcam(.*) data.dir=\S+": r"bench cosmoflow\1",
            r"site=slurm(.*) launch.ranks=\S+": r"\1 launch.ranks=1,2 --dry-run",
            r"(--tolerance \S+)": r"\1 || [ $? = 1 ]",
            r"bench.minutes=5": "bench.keep=compile,precision,threads,data.workers,batch_size,data.on_device",
        }
    ),
    "benchmarks.md": Page(
        'mkdir -p RAW/train && cp -r "$SHARED/parity/oc20/data/raw/val" RAW\n'
        "for n in 0 1 2; do for kind in extxyz txt; do cp RAW/val/0.$kind.xz RAW/train/$n.$kind.xz; done; done\n",
        {"max_epochs=3": "max_steps=1", "eval_samples=200": "eval_samples=2"},
    ),
    "data.md": Page(
        "mlhpc data generate deepcam data/All-Hist train=4 validation=2\n",
        {
            "train=1000 validation=100": "train=1 validation=1",
            r"(verify .*) --official": r"\1 --official || [ $? = 1 ]",
        },
    ),
    "energy.md": Page(settings=QUICK),
    "first-run.md": Page(settings=QUICK),
    "models.md": Page(changes={"train oc20": "train oc20 hparams.hidden_channels=16"}),
    "openfold.md": Page(changes={"train openfold": "train openfold hparams.val_every_iters=2"}),
    "submissions.md": Page(
        'tar -xf "$SHARED/real/results/hpc_results_v3.0.tar.xz" --wildcards "*/NVIDIA/*"\n'
        + TTS
        + TTS.replace("tts", "throughput", 1).replace("runs/tts", "runs/night"),
        {**FILL_IN, r"perf scoring \S+": "perf scoring hpc_results_v3.0/NVIDIA/results/eos_n256*/weak/deepcam"},
        QUICK,
    ),
    "sweeps.md": Page(settings={"data.generate.train": 128, "data.generate.validation": 32}),
    "switching.md": Page(changes={"generate cosmoflow cubes": "generate cosmoflow cubes train=8 validation=4"}),
    "throughput.md": Page(
        ENTRY + TTS, {**FILL_IN, r"instances=64 launch.ranks=16 launch.spare_nodes=4": "instances=10"}, QUICK
    ),
    "time-to-solution.md": Page(ENTRY, FILL_IN, QUICK),
    "training.md": Page(
        "mlhpc data generate cosmoflow data/cosmoflow train=8 validation=4\n",
        {"evaluate cosmoflow": "evaluate cosmoflow hparams.n_conv_layers=3"},
    ),
}


def script(page):
    """A Python block runs too if it begins with an import; the others are parts of files."""
    parts = []
    for block in MarkdownIt().parse(page.read_text(encoding="utf-8")):
        if block.info in ("bash", "console"):
            parts.append(re.sub(r"(?m)^\$ ", "", block.content))
        elif block.info == "python" and block.content.startswith(("import ", "from ")):
            parts.append(f"python - <<'PYTHON'\n{block.content}PYTHON\n")
    return LEFT_OUT.sub("", "".join(parts)).strip()


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    out = tmp_path_factory.mktemp("trained")
    assert train("cosmoflow", out, *CONVERGING, "target=0.11")["status"] == "success"
    return out


@pytest.fixture(scope="module")
def mirror(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mirror")
    mlhpc("data", "generate", "cosmoflow", folder / "set", "train=8", "validation=32", "side=16")
    with tarfile.open(folder / find_set(registry.find("cosmoflow"), "small").archives[0].name, "w:gz") as archive:
        for split in ("train", "validation"):
            archive.add(folder / "set" / split, f"small/{split}")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def programs(folder, home):
    """pip stays offline and out of the tests' own environment, which a new one inherits as it would a site's."""
    python, inherited = shlex.quote(sys.executable), shlex.quote(sysconfig.get_path("purelib"))
    packages = ".venv/lib/*/site-packages"
    bodies = {
        "mlhpc": f'exec {shlex.join(forking.python())} -m shortened "$@"',
        "pip": f'exec {python} -m pip "$@" --target {shlex.quote(str(home))}',
        "python3": f'{python} "$@" || exit\n[ "$2" != venv ] || echo {inherited} > "$(echo {packages})/site.pth"',
    }
    folder.mkdir()
    for name, body in bodies.items():
        (folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / name).chmod(0o755)
    return f"{folder}:{Path(sys.executable).parent}:{os.environ['PATH']}"


@pytest.mark.parametrize(
    "file",
    [file for file in [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*/*.md"))] if script(file)],
    ids=lambda file: file.name,
)
def test_a_pages_commands_run_and_answer_with_the_recorded_fields(file, mirror, tmp_path, request):
    page, text, home = PAGES.get(file.name, Page()), script(file), tmp_path / "home"
    for pattern, replacement in {**EVERYWHERE, **page.changes}.items():
        text = re.sub(pattern, replacement, text, flags=re.MULTILINE)
    skipped = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "runs", "tests")
    shutil.copytree(REPOSITORY, home, symlinks=True, ignore=skipped) if "pip " in text else home.mkdir()
    shutil.copy(Path(__file__).with_name("shortened.py"), home)
    if page.settings == QUICK:
        shutil.copy(request.getfixturevalue("trained") / "checkpoint.pt", home / "trained.pt")

    answers = Path(os.environ.get("MLHPC_TEST_ANSWERS", tmp_path))
    environment = {
        **os.environ,
        "PATH": programs(tmp_path / "bin", home),
        "CHECKOUT": str(REPOSITORY),
        "ANSWERS": str(answers),
        "MIRROR": mirror,
        "no_proxy": "*",
        "PIP_NO_INDEX": "1",
        "PIP_NO_DEPS": "1",
        "PIP_NO_BUILD_ISOLATION": "0",
        "PIP_IGNORE_INSTALLED": "1",
        "SHARED": str(shared(".")) if "$SHARED" in page.before else "",
        "PAGE_SETTINGS": json.dumps(page.settings),
        "FORKED_RANKS": json.dumps({"site.wrapper": json.dumps(forking.python()[:-1])}),
    }
    shell = ["bash", "-euxo", "pipefail", "-c", page.before + text]
    done = subprocess.run(
        shell, cwd=home, env=environment, capture_output=True, text=True, stdin=subprocess.DEVNULL, timeout=900
    )
    assert done.returncode == 0, f"{done.stdout[-1000:]}\n{done.stderr[-1500:]}"

    record = json.loads(surface.FIELDS.read_text())
    for kind, document in surface.answers(answers):
        assert [path for path in record.get(kind, []) if surface.lacks(document, path)] == [], kind
