import json
from types import SimpleNamespace

import pytest

from mlhpc.cli.main import main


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
