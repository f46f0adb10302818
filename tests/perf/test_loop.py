import json

from perf.compute import loop


def test_the_measurement_still_fits_the_loop_that_it_patches(monkeypatch, capsys):
    monkeypatch.setattr(loop, "_STEPS", 4)
    loop.main(["--json"])
    assert json.loads(capsys.readouterr().out)["cpu_ms_per_step"]["min"] > 0
