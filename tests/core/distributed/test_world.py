"""A rank's devices, cores and collectives, and how it closes them. GPUs are stand-ins."""

import os
import sys
import threading
import types
from pathlib import Path
from unittest import mock

import pytest
import torch

from mlhpc.cluster import gpus
from mlhpc.cluster.rank_env import Placement
from mlhpc.core.config.settings import GpuSettings, Settings, Timeouts
from mlhpc.core.distributed import affinity, collectives, world
from mlhpc.core.distributed import device as devices
from mlhpc.core.distributed.roster import Member
from mlhpc.core.metrics.meters import Meters
from mlhpc.errors import InputError
from tests.support import forking
from tests.support.commands import REPOSITORY, mlhpc


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    """Gives torch one GPU of a type, next to the given CPUs, and returns the stand-in for its module."""
    threads = torch.get_num_threads()

    def plug_in(kind, near=0):
        module = mock.Mock()
        module.device_count.return_value = 1
        module.get_device_properties.return_value = types.SimpleNamespace(
            pci_domain_id=0, pci_bus_id=0xC1, pci_device_id=0
        )
        (tmp_path / "0000:c1:00.0").mkdir()
        (tmp_path / "0000:c1:00.0/local_cpus").write_text(f"{near >> 32:08x},{near & 0xFFFFFFFF:08x}\n")
        monkeypatch.setattr(gpus, "PCI_DEVICES", tmp_path)
        monkeypatch.setattr(torch, kind, module)
        monkeypatch.setattr(collectives.Group, "barrier", lambda self: None)
        return module

    with mock.patch.dict(os.environ), torch.backends.cudnn.flags(enabled=True):
        yield plug_in
    torch.set_num_threads(threads)


@pytest.mark.skipif(torch.cuda.is_available() or torch.xpu.is_available(), reason="stands in for a GPU")
@pytest.mark.parametrize(("kind", "backend", "other"), [("cuda", "nccl", "xccl"), ("xpu", "xccl", "nccl")])
def test_every_kind_of_gpu_is_set_up_and_closed_through_its_own_module(gpu, kind, backend, other):
    module, device = gpu(kind), torch.device(kind, 0)
    with world.join(Settings()) as alone:
        assert (alone.hardware.device, alone.hardware.backend, alone.hardware.on_gpu) == (device, backend, True)
        module.set_device.assert_called_once_with(device)
        Meters(device, reads_node=False)
        module.reset_peak_memory_stats.assert_called_once()
        alone.before_close.callback(module.release_graphs)
        alone.group.close = module.close_group
    assert [call[0] for call in module.method_calls[-3:]] == ["release_graphs", "synchronize", "close_group"]
    with pytest.raises(InputError, match=f"backend={other} needs GPUs"), world.join(Settings(backend=other)):
        pass


def test_graphs_are_refused_where_torch_has_none_for_the_gpu(gpu):
    del gpu("xpu").graph
    with pytest.raises(InputError, match=r"no graphs for device=xpu; set gpu\.graphs=false"):
        devices.device_type(Settings(device="xpu", gpu=GpuSettings(graphs=True)))


def test_miopen_is_offered_channels_last(gpu, monkeypatch):
    gpu("cuda")
    monkeypatch.setattr(torch.version, "hip", "6.4")
    with world.join(Settings()):
        assert os.environ["PYTORCH_MIOPEN_SUGGEST_NHWC"] == "1"


def test_a_group_that_never_closes_does_not_hold_the_run(monkeypatch, capsys):
    released, at_exit = threading.Event(), mock.Mock()
    monkeypatch.setattr(world.atexit, "register", at_exit)
    with world.join(
        Settings(
            device="cpu",
            threads=torch.get_num_threads(),
        )
    ) as alone:
        alone.watchdog.silence = 0.2
        alone.group.close = released.wait
    released.set()
    assert "did not end within 0.2 s" in capsys.readouterr().err
    at_exit.assert_called_once_with(world.signal.alarm, 1)


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        ({}, "0"),
        ({"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1", "TORCHELASTIC_RUN_ID": "a"}, "0"),
        ({"TORCH_NCCL_ASYNC_ERROR_HANDLING": "3"}, "3"),
    ],
)
def test_nccl_leaves_its_errors_to_the_watchdog_unless_the_user_says_otherwise(given, wanted, monkeypatch):
    def fail(*_, **__):
        raise RuntimeError(f"NCCL error\nLast error:\nhandling {os.environ['TORCH_NCCL_ASYNC_ERROR_HANDLING']}")

    monkeypatch.setattr(torch.distributed, "init_process_group", fail)
    with mock.patch.dict(os.environ, given), pytest.raises(collectives.LostContact, match=f"error: handling {wanted}"):
        collectives.open_torch("nccl", Placement(), None, mock.Mock(), torch.device("cpu"), Timeouts())


def test_torch_aborts_no_rank_for_its_gpus_error_or_a_blocked_driver(monkeypatch):
    monkeypatch.setattr(torch.distributed, "init_process_group", mock.Mock(side_effect=RuntimeError))
    with pytest.raises(collectives.LostContact):
        collectives.open_torch("nccl", Placement(), None, mock.Mock(), torch.device("cpu"), Timeouts())
    assert os.environ["TORCH_NCCL_RETHROW_CUDA_ERRORS"] == os.environ["TORCH_NCCL_ENABLE_MONITORING"] == "0"


def test_mpi_passes_a_gpus_tensors_through_one_pinned_buffer(monkeypatch):
    empty, pinned = torch.empty, []

    def allocate(*size, pin_memory=False, **options):
        tensor = empty(*size, **options)
        if pin_memory:
            pinned.append(tensor)
        return tensor

    def from_root(array):
        assert array.ctypes.data == pinned[-1].data_ptr()
        array[:] = 1

    monkeypatch.setattr(torch, "empty", allocate)
    group = collectives.MpiGroup(mock.Mock(Bcast=from_root), None, torch.device("cuda"))
    for count in (100, 3, 100, 50):
        assert group.broadcast(torch.zeros(count, dtype=torch.int16)).tolist() == [0x0101] * count
    assert len(pinned) == 1


ALL, LOW, HIGH = 2**32 - 1, 2**16 - 1, 2**32 - 2**16


@pytest.mark.parametrize(
    ("given", "near", "wanted"),
    [
        ([ALL] * 4, [HIGH, HIGH, LOW, LOW], [HIGH, HIGH, LOW, LOW]),
        ([ALL], [HIGH, LOW], [HIGH]),
        ([ALL >> 1] * 2, [HIGH, LOW], [HIGH & ALL >> 1, LOW]),  # the site keeps a core for itself
        ([LOW, HIGH], [HIGH, LOW], [LOW, HIGH]),  # the site binds them, however badly
        ([0xFFFFFF], [HIGH], [0xFFFFFF]),
        ([ALL >> 15] * 2, [HIGH, LOW], [ALL >> 15] * 2),  # the job has one core near the first GPU
        ([ALL] * 2, [0, 0], [ALL] * 2),
        ([ALL] * 2, [], [ALL] * 2),
    ],
)
def test_ranks_take_the_cores_near_their_gpus_unless_the_site_binds_them(given, near, wanted):
    assert affinity.choose_cores([Member("n1", cores, "cuda", near) for cores in given], 32) == wanted


def test_a_gpu_without_a_pci_address_is_found_by_its_uuid(gpu, tmp_path, monkeypatch):
    gpu("cuda", near=HIGH << 8).get_device_properties.return_value = types.SimpleNamespace(uuid="12ab")
    assert affinity.cpus_near_gpus("cuda") == [0]
    (tmp_path / "0000:c1:00.0/information").write_text("Model: \t H100\nGPU UUID: \t GPU-12ab\n")
    monkeypatch.setattr(gpus, "NVIDIA_GPUS", tmp_path)
    assert affinity.cpus_near_gpus("cuda") == [HIGH << 8]


def test_a_rank_and_its_workers_run_near_the_gpu_until_the_run_ends(gpu, monkeypatch):
    before = os.sched_getaffinity(0)
    if len(before) < 2:
        pytest.skip("needs two CPUs")
    near = sorted(before)[len(before) // 2 :]
    gpu("cuda", near=affinity.cpus.mask(near))
    monkeypatch.setattr(affinity.cpus, "physical_core", lambda cpu: cpu)
    monkeypatch.setattr(world.psutil, "cpu_count", lambda logical: len(before))
    with world.join(Settings()) as alone:
        worker = mlhpc("-Sc", "import os; print(sorted(os.sched_getaffinity(0)))", launcher=[sys.executable])
        assert worker.stdout.strip() == str(near) and alone.cores <= len(near)
    assert os.sched_getaffinity(0) == before


def check_collectives(backend):
    """What each of four real ranks runs."""
    with world.join(Settings(device="cpu", backend=backend, out=Path(sys.argv[2]))) as four:
        group, rank = four.group, four.rank
        assert group.all_reduce(torch.tensor([rank, -rank]), "max").tolist() == [3, 0]
        assert group.all_gather(torch.full((2,), rank, dtype=torch.bfloat16)).tolist() == [[r, r] for r in range(4)]
        assert group.all_gather_object({"text": "é" * rank}) == [{"text": "é" * r} for r in range(4)]
        assert group.first_object("é" * (4 - rank) if rank % 2 else None) == "ééé" and group.first_object(None) is None
        for _ in range(2):
            pair = group.split(2)
            assert pair.all_reduce(torch.tensor(float(rank))).item() == (1 if rank < 2 else 5)
            assert pair.broadcast_object(rank) == rank - rank % 2
        group.stopwatch.spans = spans = []
        assert pair.count(rank % 2) == 1 and [ended > began for began, ended in spans] == [True]


@pytest.mark.parametrize("backend", ["gloo", "mpi"])
def test_collectives_on_four_ranks_and_on_their_pairs(backend, tmp_path):
    mpiexec = Path(sys.executable).with_name("mpiexec")
    if not mpiexec.exists():
        pytest.skip("needs the mpiexec of the mpich wheel")
    start = [mpiexec, "-n", 4, *forking.python()]
    mlhpc("-m", "tests.core.distributed.test_world", backend, tmp_path, launcher=start, cwd=REPOSITORY)


if __name__ == "__main__":
    check_collectives(sys.argv[1])
