"""`bench.json`: reading one that anybody may have edited."""

import json
from pathlib import Path
from typing import Any

from mlhpc.errors import InputError
from mlhpc.formats import versions
from mlhpc.formats.versions import Document
from mlhpc.utils import files

BENCH_FILE = "bench.json"
_REMEDY = "give a bench.json as `mlhpc bench` wrote it"
_POSITIVE = ("ranks", "global_batch_size", "steps", "samples_per_second", "step_seconds")


def _is_number(value: Any, least: float) -> bool:
    return type(value) in (int, float) and least <= value < 1e18


def _fault_of_size(size: Any) -> str | None:
    if not isinstance(size, dict):
        return "an entry of sizes"
    for key in _POSITIVE:
        if not _is_number(size.get(key), 1e-18):
            return f"a size's {key}"
    if type(size["steps"]) is not int or not (size.setdefault("noise", None) is None or _is_number(size["noise"], 0)):
        return "a size's steps or noise"
    for key in ("settings", "variables", "versions", "hardware"):
        if not isinstance(size.get(key), dict):
            return f"a size's {key}"
    hosts = size.get("hosts")
    return None if isinstance(hosts, list) and all(isinstance(host, str) for host in hosts) else "a size's hosts"


def _fault(document: Document) -> str | None:
    """Name the first part that a comparison needs, and that is absent or not of its kind."""
    if not isinstance(document.get("benchmark"), str):
        return "benchmark"
    if not (isinstance(document.get("sizes"), list) and document["sizes"]):
        return "sizes"
    work = document.get("work")
    if not (isinstance(work, dict) and isinstance(work.get("model"), dict)):
        return "work"
    if not all(isinstance(work.get(key, 0), dict | None) for key in ("generated", "shapes")):
        return "work"
    try:
        json.dumps(document, allow_nan=False)
    except ValueError:  # 1e999 is read as infinity, which no result could quote
        return "a number"
    return next(filter(None, map(_fault_of_size, document["sizes"])), None)


def read(path: Path) -> Document:
    files.check_exists(path, _REMEDY)
    document = versions.BENCH.upgraded(files.read_json(path, _REMEDY), path)
    if fault := _fault(document):
        raise InputError(f"{path}: it is damaged, or no bench.json: {fault} is absent or not usable; {_REMEDY}")
    return document
