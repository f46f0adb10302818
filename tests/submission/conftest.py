import json
import tarfile
from types import SimpleNamespace

import pytest

from mlhpc.cli.main import main
from tests.support.commands import shared


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    root = tmp_path_factory.mktemp("published")
    for archive in sorted(shared("real/results").glob("*.tar.xz")):
        with tarfile.open(archive) as tar:
            tar.extraction_filter = getattr(tarfile, "data_filter", None)
            tar.extractall(root)
    return root


@pytest.fixture
def cli(capfd):
    """The command line within this process, which spares each call the imports."""

    def run(*words, status=0):
        capfd.readouterr()
        code = main([str(word) for word in words])
        out, err = capfd.readouterr()
        assert (code, "Traceback" in err) == (status, False), out + err
        return SimpleNamespace(out=out, err=err, json=json.loads(out) if "--json" in words and out else None)

    return run
