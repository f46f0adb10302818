import pytest

import mlhpc
from mlhpc.core.distributed import device
from mlhpc.core.training import eligibility

SMALL = {"data.generate": {"side": 8, "train": 4, "validation": 2}, "hparams.n_conv_layers": 1, "max_steps": 1}


def test_a_run_on_the_official_data_does_not_fall_back_from_its_gpus_to_cpus(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr(device, "visible_gpu_type", lambda wanted: None)
    assert mlhpc.train("cosmoflow", SMALL, out=tmp_path / "small")["epochs"] == 1
    monkeypatch.setattr(eligibility, "data_deviations", lambda description, data: [])
    with pytest.raises(mlhpc.InputError, match="was given GPUs"):
        mlhpc.train("cosmoflow", SMALL, out=tmp_path / "official")
    assert mlhpc.train("cosmoflow", SMALL, out=tmp_path / "official", device="cpu")["epochs"] == 1
