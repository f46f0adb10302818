"""Pages whose content has another source agree with it."""

import importlib.resources
import json
import re
import runpy
import statistics

from pytest import approx

from mlhpc.core.config import registry
from tests.support.commands import REPOSITORY

DOCS = REPOSITORY / "docs"


def test_the_settings_page_is_current():
    page = runpy.run_path(DOCS / "make_settings.py")["page"]()
    assert (DOCS / "reference/settings.md").read_text(encoding="utf-8") == page, "run `python docs/make_settings.py`"


def test_the_convergence_page_gives_mlcommons_epochs_for_every_preset():
    rows = re.findall(
        r"\| `(\w+)` \| `(rcp-\d+)` \| (\d+) to (\d+) \| (\S+) \|", (DOCS / "guides/convergence.md").read_text()
    )
    shown = {(name, preset): list(map(float, figures)) for name, preset, *figures in rows}
    for name in ("cosmoflow", "deepcam", "oc20", "openfold"):
        file = importlib.resources.files("mlperf_logging") / f"rcp_checker/hpc_3.0.0/rcps_{name}.json"
        points = {f"rcp-{point['BS']}": point["Epochs to converge"] for point in json.loads(file.read_text()).values()}
        assert points.keys() == {preset for preset in registry.find(name).preset_names if preset.startswith("rcp")}
        for preset, epochs in points.items():
            if name == "openfold":  # its points count samples
                epochs = [samples / (40 * int(preset.removeprefix("rcp-"))) for samples in epochs]
            assert shown[name, preset] == approx([min(epochs), max(epochs), statistics.mean(epochs)], abs=0.051)
