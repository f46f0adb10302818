"""OpenFold's data: the CPU time of a training sample's features, and start-up and memory with the official tables.

The alignments have 10,000 rows with gaps and insertions. The large data set has the official number of chains and of
structure files, but its atoms are zeros, so that it fits a small disk.
"""

import csv
import itertools
import json
import pickle
import statistics
import string
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

from mlhpc import rules
from mlhpc.benchmarks.openfold.chemistry import LETTERS
from mlhpc.benchmarks.openfold.data import source, structures, tables
from mlhpc.benchmarks.openfold.data.clustering import Clustering
from mlhpc.benchmarks.openfold.settings import OpenFoldData, OpenFoldGenerate, OpenFoldHparams
from mlhpc.benchmarks.openfold.spec import OPENFOLD
from mlhpc.core.config.settings import Timeouts
from mlhpc.core.data import jobs
from mlhpc.core.data.datasets import open_data
from mlhpc.core.data.draws import Draw
from mlhpc.core.data.loading.worker import Worker
from mlhpc.core.data.source import refuse
from perf import harness
from perf.baselines import openfold_features

_ROWS = 10_000
_CODES = np.frombuffer(LETTERS.encode(), np.uint8)
_LENGTHS = (60, 140, 200, 260, 320, 580)  # their mean is about that of the PDB's chains
_STRUCTURE_FILES, _CHAINS_PER_ENTRY = 1060, 3


def alignment(random: np.random.RandomState, query: str, rows: int) -> bytes:
    """Return an A3M text whose rows differ in half their letters, are a fifth gaps, and have 2% insertions."""
    cells = np.zeros((rows, len(query), 2), np.uint8)
    chance, others = random.random_sample(cells.shape), random.choice(_CODES, cells.shape)
    cells[..., 0] = np.where(chance[..., 0] < 0.02, others[..., 0] + ord("a") - ord("A"), 0)
    cells[..., 1] = np.where(chance[..., 1] < 0.6, others[..., 1], np.frombuffer(query.encode(), np.uint8))
    cells[..., 1][chance[..., 1] < 0.2] = ord("-")
    records = [query.encode(), *(row.tobytes().replace(b"\0", b"") for row in cells[1:])]
    return b"".join(b">UniRef90_%d\n%s\n" % pair for pair in enumerate(records))


def deep_chain(root: Path, rows: int, neighbours: int) -> source.Chains:
    """Return generated chains of the official size, the first of which has a deep alignment."""
    recipe = OpenFoldGenerate(train=neighbours, validation=1, **{**OpenFoldGenerate.OFFICIAL_SIZE, "rows": 1})
    list(jobs.run_here(root, source.FORMAT.generate(root, recipe)))
    chains, paths = source.split(OpenFoldData(dir=root), "train", refuse), tables.DataPaths.under(root)
    text = alignment(np.random.RandomState(0), chains.chain(0, chains.stored(0)).sequence, rows)
    index = json.loads(paths.index_file.read_text())
    with chains.path(0).open("ab") as database:
        index[chains.name(0)]["files"][0][1:] = database.tell(), database.write(text)
    paths.index_file.write_text(json.dumps(index))
    return source.split(OpenFoldData(dir=root), "train", refuse)


def largest_difference(chains: source.Chains) -> float:
    """Return how far our alignment features are from the baseline's, given the same random draws."""
    hparams = OpenFoldHparams()
    theirs, msa = openfold_features.sample(chains, 0, hparams, seed=5), chains.chain(0, chains.stored(0)).msa
    ours = Clustering(msa, slice(0, hparams.train_sequence_crop_size), hparams, reference_streams=True).features(5)
    return max(float(np.abs(array - theirs[name][0]).max()) for name, array in ours.items())


def _cpu_milliseconds(work: Callable[[int], object], rounds: int) -> float:
    spent = []
    for number in range(rounds):
        began = time.process_time()
        work(number)
        spent.append(1000 * (time.process_time() - began))
    return statistics.median(spent)


def _features(root: Path, rounds: int) -> dict[str, Any]:
    chains, hparams = deep_chain(root, _ROWS, neighbours=100), OpenFoldHparams()
    folder, entry = chains.data.structures.folder, chains.name(0).partition("_")[0]

    def as_in_a_run(seed: int) -> None:
        for choice in range(4):
            chains.finish(chains.stored(0), Draw(0, seed, choice))

    def in_a_worker(_: None) -> dict[str, Any]:
        difference = largest_difference(chains)
        baseline = _cpu_milliseconds(lambda seed: openfold_features.sample(chains, 0, hparams, seed), rounds)
        ours = _cpu_milliseconds(lambda seed: chains.finish(chains.stored(0), Draw(0, seed)), 3 * rounds)
        first = _cpu_milliseconds(lambda _: structures.StructureFiles(folder).entry(entry), rounds)
        return {
            "residues": len(chains.chain(0, chains.stored(0)).sequence),
            "largest_difference": difference,
            "baseline_ms": baseline,
            "ours_ms": ours,
            "speed_up": baseline / ours,
            "ours_with_the_passes_of_a_run_ms": _cpu_milliseconds(as_in_a_run, rounds) / 4,
            "structure_file_mb": (folder / structures.file_name(entry)).stat().st_size / 1e6,
            "first_use_of_a_structure_file_ms": first,
            "speed_up_if_all_five_files_are_new": baseline / (ours + 5 * first),
        }

    return _in_worker(in_a_worker)


def _in_worker(work: Callable[[None], dict[str, Any]]) -> dict[str, Any]:
    """Run in one of the loader's own processes, with its thread and its allocator setting."""
    worker = Worker("the measuring worker", work, Timeouts())
    try:
        worker.send(None)
        return worker.result()
    finally:
        worker.close()


def _write_large_set(root: Path, count: int) -> None:
    paths, random = tables.DataPaths.under(root), np.random.RandomState(0)
    paths.dicts_dir.mkdir(parents=True)
    paths.alignments_dir.mkdir(parents=True)
    paths.obsolete_file.touch()
    spans, atoms = (
        {},
        {length: pickle.dumps(structures.stored_atoms(structures.Atoms.absent(length))) for length in _LENGTHS},
    )
    with (paths.alignments_dir / "0.db").open("wb") as database:
        for length in _LENGTHS:
            texts = [*(alignment(random, "A" * length, _ROWS // 3) for _ in range(3)), b"\n"]
            spans[length] = [[n, database.tell(), database.write(t)] for n, t in zip(tables.TEXTS, texts, strict=True)]

    symbols = string.digits + string.ascii_lowercase
    pairs = ["".join(pair) for pair in itertools.product(symbols, repeat=2)]
    names: dict[str, list[tuple[str, str, str]]] = {}
    for number in range(count):
        entry, chain = divmod(number, _CHAINS_PER_ENTRY)
        place, file = divmod(entry, _STRUCTURE_FILES)
        pdb_id = f"{place % 6}{pairs[file]}{symbols[place // 6]}"
        names.setdefault(pairs[file], []).append((pdb_id, "ABC"[chain], "2010-01-01"))
    for target in itertools.chain(*tables.cameo_targets().values()):
        names.setdefault(structures.file_name(target), []).append((*target.split("_"), "2021-12-15"))

    index = {}
    with paths.chains_file.open("w", newline="") as table:
        writer = csv.writer(table)
        writer.writerow(tables.COLUMNS)
        for file, chains in names.items():
            entries: dict[str, Any] = {}
            for pdb_id, chain, date in chains:
                length = _LENGTHS[random.randint(len(_LENGTHS))]
                sequence = _CODES[random.randint(len(_CODES), size=length)].tobytes().decode()
                entry = entries.setdefault(pdb_id, {"resolution": 2.0, "sequences": {}, "atoms": {}})
                entry["sequences"][chain], entry["atoms"][chain] = sequence, pickle.loads(atoms[length])
                name = f"{pdb_id}_{chain}"
                writer.writerow([name, pdb_id, chain, chain, date, 2.0, len(index) % 30_000, length, sequence])
                index[name] = {"db": "0.db", "files": spans[length]}
            (paths.dicts_dir / file).write_bytes(pickle.dumps(entries))
    paths.index_file.write_text(json.dumps(index))


def _start_up(root: Path) -> dict[str, Any]:
    """Start a run of the full network, and end it at `run_start`, since a CPU takes many minutes over one step."""
    words = ["train", "openfold", "preset=reference", f"data.dir={root / 'data'}", f"out={root / 'run'}"]
    began, log = time.monotonic(), root / "run/mllog.txt"
    with subprocess.Popen([*harness.MLHPC, *words], stdout=subprocess.DEVNULL) as run:
        try:
            while not (log.exists() and '"run_start"' in log.read_text()):
                if run.poll() is not None:
                    sys.exit("the run ended before its clock started")
                time.sleep(0.1)
            return {"seconds_from_the_command_to_run_start": time.monotonic() - began}
        finally:
            run.kill()


def _worker_memory(root: Path) -> dict[str, Any]:
    """A worker indexes every structure file, and makes samples of every length. Shared pages are not its own."""
    torch.set_num_threads(1)
    began = time.monotonic()
    data = open_data(OPENFOLD, OpenFoldData(dir=root))
    seconds = time.monotonic() - began
    train, peak = data.train, harness.peak_bytes()

    def load(_: None) -> dict[str, Any]:
        for index in range(0, train.count, 100):
            train.data.structures.entry(train.name(index).partition("_")[0])
        for split, index in itertools.product(data.sources, range(12)):
            split.read(index)
        return {"worker_own_mb": psutil.Process().memory_full_info().uss / 1e6}

    sizes = {
        "training_chains": train.count,
        "seconds_to_open_the_data": seconds,
        "rank_0_peak_mb": peak / 1e6,
        "sent_to_each_rank_mb": len(pickle.dumps(data)) / 1e6,
    }
    return sizes | _in_worker(load)


def main(argv: Sequence[str]) -> int:
    parser = harness.parser(__doc__, benchmarks=False)
    parser.add_argument("--part", choices=("features", "tables"), help="by default both")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--chains", type=int, default=rules.OFFICIAL["openfold"].train_samples)
    args = parser.parse_args(argv)
    results = {}
    with harness.scratch() as folder:
        if args.part != "tables":
            results["features"] = _features(folder / "deep", args.rounds)
        if args.part != "features":
            harness.in_fresh_process(_write_large_set, folder / "data", args.chains)
            results["tables"] = _start_up(folder) | _worker_memory(folder / "data")
    harness.report(results, args.json)
    return 0
