"""What tests of every part need: the shared folder and the real command line."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import forking

REPOSITORY = Path(__file__).resolve().parents[2]
SHARED = Path(os.environ.get("MLHPC_SHARED", REPOSITORY.parent / "shared"))
NEEDS_SHARED = "from the shared data folder (set MLHPC_SHARED)"
MLHPC = [sys.executable, "-m", "mlhpc"]  # in a new interpreter


def shared(relative):
    """A path in the folder of parity and real data beside the checkout. Skips the test where it is absent."""
    path = SHARED / relative
    if not path.exists():
        pytest.skip(f"needs {relative} {NEEDS_SHARED}")
    return path


def install(package, site):
    """Into the folder `site`, with no network."""
    options = ["--no-index", "--no-deps", "--no-build-isolation", "--no-compile", "--disable-pip-version-check"]
    mlhpc("-m", "pip", "install", *options, "--target", site, package, launcher=[sys.executable])


def forked():
    """The words of MLHPC, without the wait for torch's import."""
    return [*forking.python(), "-m", "mlhpc"]


def mlhpc(*words, status=0, launcher=None, env=None, cwd=None, timeout=600):
    """Run a command as a user would, and demand its exit status (None: any)."""
    launcher = launcher or (forked() if words and words[0] in forking.COMPUTING else MLHPC)
    done = subprocess.run(
        [*map(str, launcher), *map(str, words)],
        capture_output=True,
        text=True,
        stdin=subprocess.DEVNULL,
        env={**os.environ, **(env or {})},
        cwd=cwd,
        timeout=timeout,
    )
    assert status is None or done.returncode == status, f"exit status {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done


def mlhpc_json(*words, **options):
    return json.loads(mlhpc(*words, "--json", **options).stdout)
