"""The tables of the processed data set: its chains, their successors, and where their alignments lie.

They are held as arrays, since forked loaders would copy half a million Python objects by counting references to them.
"""

import contextlib
import csv
import datetime
import functools
import itertools
import json
import math
import operator
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import numpy as np
import yaml

from mlhpc.benchmarks.openfold.settings import DATA_PARTS
from mlhpc.core.data.source import damaged
from mlhpc.utils.text import byte_size

TEXTS = ("uniref90_hits.a3m", "bfd_uniclust_hits.a3m", "mgnify_hits.a3m", "pdb70_hits.hhr")
COLUMNS = (
    "pdb_chain_id",
    "pdb_id",
    "author_chain_id",
    "mmcif_chain_ids",
    "release_date",
    "resolution",
    "pdb_cluster_id",
    "sequence_length",
    "sequence",
)
_MAX_TABLE_BYTES = 2**30
_LONGEST_NAME = 32  # every name in an array takes the room of the longest


class DataPaths(NamedTuple):
    chains_file: Path
    obsolete_file: Path
    dicts_dir: Path
    alignments_dir: Path

    @property
    def table_files(self) -> tuple[Path, ...]:
        return self.chains_file, self.obsolete_file, self.index_file

    @classmethod
    def under(cls, root: Path) -> "DataPaths":
        return cls(**{key: root / place for key, place in DATA_PARTS.items()})

    @property
    def index_file(self) -> Path:
        return self.alignments_dir / "super.index"


@functools.cache
def cameo_targets() -> dict[str, list[str]]:
    """Return the names of the validation targets by their submission date."""
    return yaml.load(Path(__file__).with_name("cameo.yaml").read_text(), yaml.BaseLoader)


@functools.lru_cache(maxsize=2**14)
def day_number(date: str) -> int:
    return datetime.date.fromisoformat(date).toordinal()


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[TextIO]:
    try:
        if path.stat().st_size > _MAX_TABLE_BYTES:
            raise damaged(path, f"is larger than the limit of {byte_size(_MAX_TABLE_BYTES)}")
        with path.open(encoding="utf-8-sig", newline="") as stream:
            yield stream
    except OSError as error:
        raise damaged(path, f"cannot be read ({error.strerror})") from None
    except UnicodeError:
        raise damaged(path, "is not text in UTF-8") from None


def _is_repetitive(sequence: str) -> bool:
    """Tell whether one letter makes up more than 80%."""
    # Nearly always each half of the alphabet has 20% or more, which settles it ten times as fast as counting letters.
    others = len(sequence.encode().translate(None, b"ACDEFGHIK"))
    if len(sequence) <= 5 * others <= 4 * len(sequence):
        return False
    return 5 * max(map(sequence.count, set(sequence))) > 4 * len(sequence)


def _fields(line: str, rest: Iterator[str]) -> list[str]:
    """Split a line of CSV. `csv` steps through every letter of a sequence, so it gets only lines with quotes."""
    return next(csv.reader(itertools.chain([line], rest))) if '"' in line else line.rstrip("\r\n").split(",")


def _chain_rows(path: Path) -> Iterator[tuple[Any, ...]]:
    """Yield each chain's name, mmCIF names, release day, resolution, cluster, length, and whether it is repetitive."""
    with _opened(path) as stream:
        number = 1
        try:
            header = _fields(stream.readline(), stream)
            if lacking := [name for name in COLUMNS if name not in header]:
                raise damaged(path, f"has no column {lacking[0]}")
            in_order = operator.itemgetter(*map(header.index, COLUMNS))
            for line in stream:
                number += 1
                if len(row := _fields(line, stream)) != len(header):
                    if line.isspace():
                        continue
                    raise ValueError(f"it has {len(row)} fields, not {len(header)}")
                name, entry, chain, aliases, date, resolution, cluster, length, sequence = in_order(row)
                if name != f"{entry}_{chain}" or len(name) > _LONGEST_NAME or not entry.isalnum():
                    raise ValueError(f"{name[:_LONGEST_NAME]!r} is not a pdb_id joined to its author_chain_id")
                if not sequence or len(sequence) != int(length):
                    raise ValueError(f"its sequence has {len(sequence)} letters, not {length}")
                numbers = (day_number(date), float(resolution or math.nan), int(cluster), len(sequence))
                yield name, aliases, *numbers, _is_repetitive(sequence)
        except UnicodeError:
            raise
        except (ValueError, csv.Error) as error:
            raise damaged(path, f"is damaged in line {number} ({error})") from None


def _read_successors(path: Path) -> dict[str, str]:
    with _opened(path) as stream:
        lines = [line for line in map(str.strip, stream) if line.startswith("OBSLTE") and len(line) > 30]
    return {line[20:24].lower(): line[29:33].lower() for line in lines}


class ChainTable:
    """`chains.csv` and `obsolete.dat`. A chain is known by its row."""

    def __init__(self, paths: DataPaths) -> None:
        self.path = paths.chains_file
        rows = list(_chain_rows(self.path))
        if not rows:
            raise damaged(self.path, "lists no chains")
        names, aliases, days, resolutions, clusters, lengths, repetitive = zip(*rows, strict=True)
        self.names = np.array([name.encode() for name in names])
        self.release_days, self.lengths = np.array(days, np.int32), np.array(lengths, np.int32)
        self.resolutions, self.clusters = np.array(resolutions), np.array(clusters)
        self.is_repetitive = np.array(repetitive)
        self._by_name = np.argsort(self.names, kind="stable").astype(np.int32)
        self._sorted_names = self.names[self._by_name]
        self._successors = _read_successors(paths.obsolete_file)
        self._cameo_rows = self._find_targets(aliases)

    def _find_targets(self, aliases: tuple[str, ...]) -> dict[str, int]:
        """CAMEO names a chain as the mmCIF file does, or else as its authors do."""
        found = {}
        for targets in cameo_targets().values():
            for target in targets:
                entry, _, chain = target.partition("_")
                rows = [row for row in sorted(self._rows_of(entry)) if chain in aliases[row].split(";")]
                row = rows[0] if rows else self.find(target)
                if row is not None:
                    found[target] = row
        return found

    def _rows_of(self, entry: str) -> list[int]:
        start, stop = (self._place(f"{entry}{ending}") for ending in "_`")  # the second follows the first in ASCII
        return self._by_name[start:stop].tolist()

    def _place(self, name: str) -> int:
        # A key that is wider than the array would have NumPy copy the array.
        key, width = name.encode(), self.names.itemsize
        return int(self._sorted_names.searchsorted(key[:width], "right" if len(key) > width else "left"))

    def name(self, row: int) -> str:
        return self.names[row].decode()

    def find(self, name: str) -> int | None:
        place = self._place(name)
        if place < len(self.names) and self._sorted_names[place] == name.encode():
            return int(self._by_name[place])
        return None

    def current_entry(self, entry: str) -> str:
        """Return an entry's id, or its successor's if the table lacks it."""
        if entry in self._successors and not self._rows_of(entry):
            return self._successors[entry]
        return entry

    def training_rows(self, last_release: str) -> np.ndarray:
        is_sharp = ~(self.resolutions >= 9)  # or it has no resolution
        is_released = self.release_days <= day_number(last_release)
        return np.flatnonzero(is_released & is_sharp & (self.clusters != -1) & ~self.is_repetitive)

    def validation_rows(self, first_date: str, last_date: str, longest: int) -> np.ndarray:
        weeks = [targets for date, targets in cameo_targets().items() if first_date <= date <= last_date]
        found = {self._cameo_rows[target] for week in weeks for target in week if target in self._cameo_rows}
        rows = np.array(sorted(found), np.int64)
        return rows[self.lengths[rows] <= longest]

    def sampling_weights(self, rows: np.ndarray) -> np.ndarray:
        """Favour long chains, and those of small clusters. Only these rows count towards a cluster."""
        _, cluster, sizes = np.unique(self.clusters[rows], return_inverse=True, return_counts=True)
        return self.lengths[rows].clip(256, 512) / 512 / np.sqrt(sizes[cluster])


class AlignmentIndex:
    """`super.index`, by the rows of the chain table."""

    def __init__(self, path: Path, chains: ChainTable) -> None:
        self.path = path
        numbers: dict[str, int] = {}
        places, blank = {name: 2 * place for place, name in enumerate(TEXTS)}, [0] * (2 * len(TEXTS))
        pack = struct.Struct(f"{1 + len(blank)}q").pack

        def compact(entry: dict[str, Any]) -> Any:
            """Shrink each entry as it is parsed. The official index would take a gigabyte as it stands."""
            if "db" not in entry:
                return entry
            spans = blank.copy()
            for name, offset, length in entry["files"]:
                if (place := places.get(name)) is not None:
                    spans[place], spans[place + 1] = offset, length
            return pack(numbers.setdefault(entry["db"], len(numbers)), *spans)

        with _opened(self.path) as stream:
            try:
                entries, absent = json.load(stream, object_hook=compact), pack(-1, *blank)
                rows = [entries.get(name.decode(), absent) for name in chains.names.tolist()]
                table = np.frombuffer(b"".join(rows), np.int64).reshape(len(rows), -1)
                self.spans = table[:, 1:].reshape(len(table), len(TEXTS), 2)  # of each text, its offset and its length
                self.databases = [self.path.parent / name for name in numbers]
            except (ValueError, TypeError, LookupError, AttributeError, struct.error, RecursionError) as error:
                raise damaged(self.path, f"is cut short, or not an index of alignments ({error})") from None
        self.database_numbers = table[:, 0].astype(np.int32)  # -1 for a chain that the index lacks
        if (is_negative := (self.spans < 0).any(axis=(1, 2))).any():
            raise damaged(self.path, f"has a negative offset or length for {chains.name(int(is_negative.argmax()))}")
