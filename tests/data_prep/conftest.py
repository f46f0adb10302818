import shutil

import pytest

from mlhpc.core.config import registry
from mlhpc.core.data import jobs
from mlhpc.core.data.generated import generation
from tests.support.training import TINY, settings_of


@pytest.fixture(scope="session")
def _generated(tmp_path_factory):
    roots = {}
    for name, words in TINY.items():
        roots[name] = tmp_path_factory.mktemp(name)
        stages = generation(registry.find(name).data_format(), roots[name], settings_of(name, *words).data.generate)
        list(jobs.run_here(roots[name], stages))
    return roots


@pytest.fixture
def official(_generated, tmp_path):
    """Gives a benchmark's generated data, 8 and 5 samples, as a copy that the test may damage."""
    return lambda name: shutil.copytree(_generated[name], tmp_path / f"official {name}")
