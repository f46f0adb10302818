import pytest

from mlhpc.cluster import slurm
from tests.support import cluster as clusters


@pytest.fixture(scope="session")
def cluster():
    if obstacle := clusters.obstacle():
        pytest.skip(obstacle)
    with clusters.running(8) as running:
        yield running


@pytest.fixture
def out(tmp_path):
    return tmp_path / "launch"


@pytest.fixture
def nowhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(slurm, "nodes", list)


@pytest.fixture(autouse=True)
def _outside_any_job(monkeypatch):
    allocations = ("SLURM_JOB_ID", "PBS_NODEFILE", "LSB_DJOB_HOSTFILE", "FLUX_URI")
    for name in (*allocations, "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
