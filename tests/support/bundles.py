"""Runs' folders, metadata and bundles for the tests of the research division and the leaderboard."""

import io
import json

import yaml

from mlhpc.formats import versions
from mlhpc.formats.mllog import RunLog
from mlhpc.formats.reasons import read_all
from mlhpc.formats.usage import Usage
from mlhpc.submission.packaging import research
from tests.support.logs import log_text

SAID = {
    "title": "A higher rate",
    "kind": "science",
    "authors": ["Ada Lovelace", "Charles Babbage"],
    "organisation": "Example University",
    "licence": "CC-BY-4.0",
    "write_up": "write-up.md",
    "dataset": "small cubes",
    "metric": "mean absolute error",
    "hardware": "a laptop",
}
CPU = {"number_of_nodes": 1, "number_of_ranks": 1, "accelerators_per_node": 0, "submission_division": "open"}


def usage_text(joules=None, host=None, device=None):
    stream = io.StringIO()
    RunLog(stream).usage(Usage(joules, ["RAPL"] if joules else [], host, device))
    return stream.getvalue()


def write_run(
    folder, seed=1, data=None, target=0.124, reasons=("the data is generated",), used=(), plug_in=None, **logged
):
    """As `mlhpc train cosmoflow` leaves it. `data` is that section of its settings, and `used` is for `usage_text`."""
    logged = {"benchmark": "cosmoflow", **CPU, "train_samples": 128, "eval_samples": 32, **logged}
    if target != 0.124:
        reasons = [*reasons, f"the target is {target:g}, not 0.124"]
    first = io.StringIO()  # of two such records, the first counts
    coded = versions.RUN_RECORD.upgraded({"reasons": list(reasons)}, folder)["deviations"]
    RunLog(first).eligibility(read_all(coded), plug_in)
    folder.mkdir(parents=True)
    log = log_text(seed=seed, reasons=reasons, **logged)
    (folder / "mllog.txt").write_text(first.getvalue() + log + usage_text(*used))
    data = {"dir": None, "generate": {"train": 128, "validation": 32, "seed": 0, "side": 32}, **(data or {})}
    (folder / "config.yaml").write_text(yaml.safe_dump({"format": 1, "data": data}))
    result = {"format": 1, "seed": seed, "target": target, "hardware": {"processor": "Some CPU"}}
    (folder / "result.json").write_text(json.dumps(result))
    (folder / "checkpoint.pt").write_bytes(b"large")
    return folder


def write_metadata(folder, text="# Findings\n\nIt works.\n", **fields):
    """A field of None is left out."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "write-up.md").write_text(text, encoding="utf-8")
    given = {name: value for name, value in {**SAID, **fields}.items() if value is not None}
    (folder / "entry.yaml").write_text(yaml.safe_dump(given))
    return folder / "entry.yaml"


def write_bundle(root, title, run=None, text="It works.", **fields):
    """In root/bundles, from one run with the options `run`, or from none."""
    home = root / "work" / research.slug(title)
    runs = [] if run is None else [write_run(home / "run", **run)]
    return research.package(runs, write_metadata(home, text, title=title, **fields), root / "bundles")[0].root
