"""How many data files are opened before the clock, summed over the nodes of a run.

Stand-ins for the nodes run the real listing, probing and flush in turn, on small CosmoFlow files that are not in the
cache, as on a fresh allocation. The later run is one node's, after it has read its shares of 30 epochs.
"""

import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from mlhpc.benchmarks.cosmoflow import tfrecord
from mlhpc.core.config.settings import Batching
from mlhpc.core.data.cache import flushing
from mlhpc.core.data.cache.node import NodeFiles
from mlhpc.core.data.sampler import Sampler
from perf import contenders, harness

_EPOCHS = 30


def _write(root: Path, count: int) -> list[str]:
    """Write distinct files of one size, which is the dearest case for the search for repeats."""
    paths = []
    for number in range(count):
        path = root / ("validation" if number % 9 == 0 else "train") / f"univ_{number:08}.tfrecord"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(tfrecord.encode(np.zeros((2, 2, 2, 4)), np.full(4, number / count), compressed=False))
        paths.append(str(path))
    return paths


def _measure(root: Path, paths: list[str], nodes: int, opens: Any) -> dict[str, Any]:
    def flush(groups: Any) -> None:
        if obstacle := flushing.flush(settings, groups, lambda: None):
            sys.exit(f"the flush failed: {obstacle}")

    def node_files(node: int) -> NodeFiles:
        return NodeFiles(data, Sampler(), SimpleNamespace(node=[node], size=nodes, node_count=nodes, is_root=node == 0))

    _, settings, data = contenders.opened("cosmoflow", root)
    flush([flushing.FileGroup(paths)])
    opens.value, began = 0, time.perf_counter()
    _, _, data = contenders.opened("cosmoflow", root)
    opened = time.perf_counter()
    for node in range(nodes):
        flush(node_files(node).groups())
    found = {
        "opens_per_file": opens.value / len(paths),
        "listing_seconds": opened - began,
        "flush_seconds_per_node": (time.perf_counter() - opened) / nodes,
    }
    for epoch in range(_EPOCHS if nodes > 1 else 0):
        indices = Sampler().shard(data.train.count, Batching(nodes, 1, 1), nodes - 1, epoch, seed=1).indices
        node_files(nodes - 1).note(indices)
        for index in indices:
            data.train.path(index).read_bytes()
    opens.value = 0
    flush(node_files(nodes - 1).groups())
    return {**found, "later_run_opens_per_file": opens.value / len(paths)}


def main(argv: Sequence[str]) -> None:
    parser = harness.parser(__doc__, benchmarks=False)
    parser.add_argument("--files", type=int, default=589_824)
    parser.add_argument("--nodes", type=int, nargs="+", default=[1, 64, 512])
    args, opens = parser.parse_args(argv), multiprocessing.Value("q", 0)  # the flush forks helpers

    def count(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and isinstance(arguments[0], str | os.PathLike) and str(arguments[0]).endswith(".tfrecord"):
            with opens.get_lock():
                opens.value += 1

    with harness.scratch() as folder:
        paths = _write(folder / "data", args.files)
        sys.addaudithook(count)
        found = {}
        for nodes in args.nodes:
            tempfile.tempdir = tempfile.mkdtemp(dir=folder)  # where the nodes note what they have read
            found[f"{nodes} nodes"] = _measure(folder / "data", paths, nodes, opens)
    harness.report({"files": args.files, "flush": found}, args.json)
