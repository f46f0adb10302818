"""Synthetic chains of helices and strands whose letters fix their shape, so that a small network can learn them."""

import csv
import io
import itertools
import json
import math
import pickle
import string
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mlhpc.benchmarks.openfold import chemistry
from mlhpc.benchmarks.openfold.data import a3m, features, geometry, structures, tables
from mlhpc.benchmarks.openfold.data.clustering import Clustering
from mlhpc.benchmarks.openfold.data.structures import Atoms
from mlhpc.benchmarks.openfold.data.templates import Template
from mlhpc.benchmarks.openfold.settings import OpenFoldGenerate, OpenFoldSettings
from mlhpc.core.data.jobs import Job, Stages
from mlhpc.core.data.source import Sample, Source, sample_random
from mlhpc.utils.files import replacing, write_text

_HELIX, _STRAND = "AELMQKR", "VIYFTWC"
_LOOPS = {"G": (80, 10), "P": (-65, 150), "N": (55, 40), "D": (-90, 0), "S": (-80, 165), "H": (-130, 70)}
_BACKBONE_TORSIONS = {**dict.fromkeys(_HELIX, (-60, -45)), **dict.fromkeys(_STRAND, (-120, 130)), **_LOOPS}  # degrees
_CHI = np.radians([-60, 180, 180, 180])
_NOISE_DEGREES, _REDRAWN = 3, 0.3
# The bonds that lead to N, CA and C: each one's length in angstroms, and its angle with the bond before in degrees.
_BONDS = ((1.329, 116.2), (1.458, 121.7), (1.525, 111.2))
_RELEASED = {"template": "2000-01-01", "train": "2010-01-01", "validation": "2021-12-15"}
_RESOLUTION = 2.0
_MARK = b">generated\n"
_CHAINS_PER_PART = 100
# No PDB entry starts with 0, and none of CAMEO's targets has a digit in second place.
_TRAINING_ENTRIES = [f"0{one}{other}a" for one in string.digits for other in string.digits + string.ascii_lowercase]


class _Made(NamedTuple):
    sequence: str
    rows: list[str]  # of its alignment
    relatives: list[str]  # its templates


def _sequence(random: np.random.RandomState, length: int) -> str:
    letters: list[str] = []
    while len(letters) < length:
        kind, shortest, longest = (_HELIX, 7, 12) if random.random_sample() < 0.7 else (_STRAND, 4, 6)
        letters += [*random.choice(list(kind), random.randint(shortest, longest + 1)), *random.choice(list(_LOOPS), 2)]
    return "".join(letters[:length])


def _relatives(random: np.random.RandomState, sequence: str, count: int) -> list[str]:
    """Return sequences of the same shape, with some letters of the helices and strands redrawn."""
    codes = np.frombuffer(sequence.encode(), np.uint8)
    rows = np.tile(codes, (count, 1))
    redrawn, picks = random.random_sample(rows.shape) < _REDRAWN, random.randint(len(_HELIX), size=rows.shape)
    for kind in (_HELIX, _STRAND):
        letters = np.frombuffer(kind.encode(), np.uint8)
        rows = np.where(redrawn & np.isin(codes, letters), letters[picks], rows)
    return [row.tobytes().decode() for row in rows]


def _turns(angles: np.ndarray) -> np.ndarray:
    """Return the 4 x 4 matrices that turn about x."""
    turns = np.tile(np.eye(4), (*angles.shape, 1, 1))
    turns[..., 1, 1] = turns[..., 2, 2] = np.cos(angles)
    turns[..., 2, 1], turns[..., 1, 2] = np.sin(angles), -np.sin(angles)
    return turns


def _backbone(phi: np.ndarray, psi: np.ndarray) -> np.ndarray:
    """Return N, CA and C of a trans backbone. A frame walks along it, with x on the latest bond."""
    steps = np.tile(np.eye(4), (len(_BONDS), 1, 1))
    for step, (length, angle) in zip(steps, _BONDS, strict=True):
        cosine, sine = -math.cos(math.radians(angle)), math.sin(math.radians(angle))
        step[:2] = [[cosine, -sine, 0, length * cosine], [sine, cosine, 0, length * sine]]
    torsions = np.stack([np.roll(psi, 1), np.full_like(phi, math.pi), phi], axis=1)
    frames = itertools.accumulate((_turns(torsions) @ steps).reshape(-1, 4, 4), np.matmul)
    return np.array(list(frames))[:, :3, 3].reshape(-1, 3, 3)


def structure(random: np.random.RandomState, sequence: str) -> Atoms:
    aatype, residues = a3m.own_tokens(sequence), np.arange(len(sequence))[:, None]
    wanted = np.array([_BACKBONE_TORSIONS[letter] for letter in sequence])
    phi, psi = np.radians(wanted + random.normal(0, _NOISE_DEGREES, wanted.shape)).T
    nitrogen, alpha, carbon = _backbone(phi, psi).transpose(1, 0, 2)
    backbone = np.tile(np.eye(4), (len(sequence), 1, 1))
    backbone[:, :3, :3] = geometry.axes(carbon, alpha, nitrogen) * [-1, 1, -1]
    backbone[:, :3, 3] = alpha - alpha.mean(axis=0)

    angles = np.zeros((len(sequence), 8))
    angles[:, 3], angles[:, 4:] = psi, _CHI
    groups = chemistry.DEFAULT_FRAMES[aatype] @ _turns(angles)
    for group in range(5, 8):
        groups[:, group] = groups[:, group - 1] @ groups[:, group]
    frames = (backbone[:, None] @ groups)[residues, chemistry.ATOM14_GROUP[aatype]]
    compact = np.einsum("raij,raj->rai", frames[..., :3, :3], chemistry.ATOM14_POSITIONS[aatype]) + frames[..., :3, 3]
    return Atoms.from_slots(aatype, compact)


def _make(random: np.random.RandomState, length: int, rows: int, templates: int) -> _Made:
    sequence = _sequence(random, length)
    return _Made(sequence, [sequence, *_relatives(random, sequence, rows - 1)], _relatives(random, sequence, templates))


def _a3m(rows: Sequence[str]) -> bytes:
    return b"".join(b"%s%s\n" % (_MARK, row.encode()) for row in rows)


def _hhr(query: str, hits: dict[str, str]) -> bytes:
    length, lines = len(query), ["Query         query", f"Match_columns {len(query)}", ""]
    for number, (name, letters) in enumerate(hits.items(), 1):
        lines += [f"No {number}", f">{name} generated"]
        lines += [f"Probab=100.00  E-value=1e-30  Score=100.00  Aligned_cols={length}  Identities=75%  "]
        lines[-1] += f"Similarity=1.000  Sum_probs={length}.0  Template_Neff=1.000"
        for label, row in (("Q query", query), (f"T {name}", letters)):
            lines += ["", f"{label:<17.16}{1:>4} {row} {length:>4} ({length})"]
        lines.append("")
    return "\n".join(lines).encode()


class _PartContent:
    """The structure files of some chains, and their lines in the two tables."""

    def __init__(self) -> None:
        self.files: dict[str, dict[str, Any]] = {}
        self.rows: list[list[Any]] = []
        self.index: dict[str, Any] = {}

    def add(self, name: str, kind: str, cluster: int, sequence: str, random: np.random.RandomState) -> None:
        pdb_id, _, chain = name.partition("_")
        blank = {"pdb_id": pdb_id, "release_date": _RELEASED[kind], "resolution": _RESOLUTION}
        file = self.files.setdefault(structures.file_name(pdb_id), {})
        entry = file.setdefault(pdb_id, {**blank, "sequences": {}, "atoms": {}})
        entry["sequences"][chain] = sequence
        entry["atoms"][chain] = structures.stored_atoms(structure(random, sequence))
        self.rows.append([name, pdb_id, chain, chain, _RELEASED[kind], _RESOLUTION, cluster, len(sequence), sequence])


def _listing(database: Path) -> Path:
    return database.with_name(f".{database.stem}.json")


def _write_part(
    database: Path, paths: tables.DataPaths, recipe: OpenFoldGenerate, split: str, names: dict[int, str]
) -> None:
    """Write the alignments of some numbered chains, their structures, and a listing from which the tables are made."""
    part = _PartContent()
    with replacing(database) as aside, aside.open("wb") as stream:
        for number, name in names.items():
            random = sample_random(recipe.seed, split, number)
            length = random.randint(-(-2 * recipe.residues // 3), recipe.residues + 1)
            templates = math.floor((number + 1) * recipe.templates) - math.floor(number * recipe.templates)
            made = _make(random, length, recipe.rows, templates)
            part.add(name, split, number, made.sequence, random)
            hits = {f"0{structures.file_name(name)}t_{number}.{n}": row for n, row in enumerate(made.relatives)}
            for hit, letters in hits.items():
                part.add(hit, "template", -1, letters, random)
            texts = {tables.TEXTS[0]: _a3m(made.rows), tables.TEXTS[-1]: _hhr(made.sequence, hits)}
            spans = [[text, stream.tell(), stream.write(content)] for text, content in texts.items()]
            part.index[name] = {"db": database.name, "files": spans}

        paths.dicts_dir.mkdir(parents=True, exist_ok=True)
        for file, entries in part.files.items():
            with replacing(paths.dicts_dir / file) as unfinished:
                unfinished.write_bytes(pickle.dumps(entries, 4))
        write_text(_listing(database), json.dumps({"rows": part.rows, "index": part.index}))


def _write_tables(index: Path, paths: tables.DataPaths, databases: Sequence[Path]) -> None:
    table = io.StringIO()
    entries: dict[str, Any] = {}
    writer = csv.writer(table, lineterminator="\n")
    writer.writerow(tables.COLUMNS)
    for database in databases:
        listing = json.loads(_listing(database).read_text())
        writer.writerows(listing["rows"])
        entries |= listing["index"]
    write_text(paths.chains_file, table.getvalue())
    write_text(paths.obsolete_file, " LIST OF OBSOLETE COORDINATE ENTRIES AND SUCCESSORS\n")
    write_text(index, json.dumps(entries))


def _parts(recipe: OpenFoldGenerate) -> Iterator[tuple[str, dict[int, str]]]:
    """Yield the split of each part, and the names of its chains by their numbers. No two parts share a file."""
    length = max(_CHAINS_PER_PART, -(-recipe.train // len(_TRAINING_ENTRIES)))
    for entry, start in zip(_TRAINING_ENTRIES, range(0, recipe.train, length), strict=False):
        yield "train", {number: f"{entry}_{number}" for number in range(recipe.train)[start : start + length]}
    targets = itertools.chain.from_iterable(tables.cameo_targets().values())
    yield "validation", dict(enumerate(itertools.islice(targets, recipe.validation)))


def generate(root: Path, recipe: OpenFoldGenerate) -> Stages:
    paths, jobs = tables.DataPaths.under(root), []
    for number, (split, names) in enumerate(_parts(recipe)):
        database = paths.alignments_dir / f"{number}.db"
        files = [paths.dicts_dir / file for file in sorted(set(map(structures.file_name, names.values())))]
        jobs.append(Job(database, _write_part, (paths, recipe, split, names), beside=(_listing(database), *files)))
    beside = (paths.chains_file, paths.obsolete_file)
    return [jobs, [Job(paths.index_file, _write_tables, (paths, [job.output for job in jobs]), beside)]]


def is_generated(source: Source, index: int) -> bool:
    return source.stored(index)[tables.TEXTS[0]][: len(_MARK)].tobytes() == _MARK


def made_up(random: np.random.RandomState, settings: OpenFoldSettings) -> Sample:
    """Return a training sample that fills the crop, the rows and the templates, with every pass."""
    hparams = settings.hparams
    length, rows = hparams.train_sequence_crop_size, hparams.max_msa_clusters + hparams.max_extra_msa
    made = _make(random, length, rows, hparams.max_templates)
    tokens = a3m.aligned_tokens("".join(made.rows).encode()).reshape(rows, length)
    atoms, window = structure(random, made.sequence), slice(0, length)
    msa = a3m.Msa(tokens, np.zeros(tokens.shape, np.int32))
    chain = features.Chain("", made.sequence, atoms, _RESOLUTION, msa)
    templates = [Template("", letters, structure(random, letters), length) for letters in made.relatives]
    clustering = Clustering(msa, window, hparams, reference_streams=False)
    passes = [clustering.features(random.randint(2**32)) for _ in range(hparams.num_recycling_iters + 1)]
    return features.of_window(chain, templates, window, passes, clamped=True)
