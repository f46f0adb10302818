import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.commands import REPOSITORY, install
from tests.support.training import TINY, train


@pytest.mark.parametrize("route", ["wheel", "git"])
@pytest.mark.slow
def test_an_install_outside_the_checkout_trains(route, tmp_path):
    def run(*words):
        subprocess.run(list(map(str, words)), check=True, capture_output=True, cwd=tmp_path)

    source, site = tmp_path / "source", tmp_path / "site"
    skipped = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist", "runs")
    shutil.copytree(REPOSITORY, source, symlinks=True, ignore=skipped)
    if route == "wheel":
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir=dist", source)  # by way of the sdist
        (wanted,) = tmp_path.glob("dist/*.whl")
    else:
        git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.org"]
        for words in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Copy"]):
            run(*git, *words)
        wanted = f"git+{source.as_uri()}"
    install(wanted, site)
    shutil.rmtree(source)
    assert {path.name.partition("-")[0] for path in site.iterdir()} == {"bin", "mlhpc"}
    ours = {Path(home, name) for home, _, names in os.walk(REPOSITORY / "mlhpc", followlinks=True) for name in names}
    wanted = {path.relative_to(REPOSITORY) for path in ours if path.suffix != ".pyc"}
    assert {path for path in wanted if not (site / path).exists()} == set()

    # An editable install would quietly supply whatever the package lacks.
    program = f"""
import sys
sys.meta_path[:] = [finder for finder in sys.meta_path if "editable" not in repr(finder).lower()]
sys.path.insert(0, {str(site)!r})
from mlhpc.cli.main import main
status = main()
files = [module.__file__ for name, module in sys.modules.items() if name.startswith("mlhpc")]
sys.exit(status or any(not file.startswith(sys.path[0]) for file in files))
"""
    start = [sys.executable, "-c", program]
    result = train("cosmoflow", tmp_path / "run", *TINY["cosmoflow"], "max_epochs=1", launcher=start, cwd=tmp_path)
    assert result["epochs"] == 1
    assert (result["versions"]["revision"] is not None) == (route == "git")
