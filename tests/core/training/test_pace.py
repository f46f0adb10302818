import pytest

import mlhpc
from mlhpc.core.training import eligibility
from mlhpc.rules.pace import band_of
from tests.support.training import metrics

SMALL = {"data.generate.side": 8, "hparams.n_conv_layers": 2, "hparams.conv_size": 4, "data.generate.validation": 4}


@pytest.mark.parametrize("is_official", [True, False])
def test_each_whole_epochs_line_ends_with_its_pace_on_the_official_data(is_official, tmp_path, capfd, monkeypatch):
    if is_official:
        monkeypatch.setattr(eligibility, "data_deviations", lambda description, data: [])
    settings = {"batch_size": 128, "data.generate.train": 256, "max_steps": 3, "warmup_batches": 0, "data.workers": 0}
    mlhpc.train("cosmoflow", SMALL | settings, out=tmp_path, seed=1)
    whole, cut_short = (line for line in capfd.readouterr().err.splitlines() if "train loss" in line)
    expected = band_of("cosmoflow", 128).judge([(1, metrics(tmp_path)[0]["eval_metric"])])
    assert whole.endswith(f"  {expected}" if is_official else "waiting for data") and cut_short.endswith("for data")
