import contextlib
import os
import shutil
import subprocess

import pytest

from mlhpc.core.config import registry
from mlhpc.core.data import jobs
from mlhpc.core.data.datasets import open_data
from mlhpc.core.data.generated import generation
from tests.support.training import TINY, settings_of

BENCHMARKS = ["cosmoflow", "deepcam", "oc20"]


def opened(name, root):
    return open_data(registry.find(name), settings_of(name, f"data.dir={root}").data)


def samples(name, root):
    return [[source.read(index) for index in range(source.count)] for source in opened(name, root).sources]


def contents(root):
    return {str(path.relative_to(root)): path.read_bytes() for path in root.rglob("*") if path.is_file()}


def flip(path, at):
    content = bytearray(path.read_bytes())
    content[at] ^= 0x10
    path.write_bytes(content)


@contextlib.contextmanager
def mounted(folder, *arguments):
    folder.mkdir()
    if os.geteuid() or subprocess.run(["mount", *map(str, arguments), folder], capture_output=True).returncode:
        pytest.skip("needs the right to mount a file system")
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.fixture(scope="session")
def generated_roots(tmp_path_factory):
    roots = {}
    for name, words in TINY.items():
        roots[name] = tmp_path_factory.mktemp(name)
        stages = generation(registry.find(name).data_format(), roots[name], settings_of(name, *words).data.generate)
        list(jobs.run_here(roots[name], stages))
    return roots


@pytest.fixture
def official(generated_roots, tmp_path):
    """Gives a benchmark's generated data, 8 and 5 samples, as a copy that the test may damage."""
    return lambda name: shutil.copytree(generated_roots[name], tmp_path / f"official {name}")
