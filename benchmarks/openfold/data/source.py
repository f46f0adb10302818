"""The two splits of the processed data set, read as it was published."""

import contextlib
import functools
import os
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from mlhpc.benchmarks.openfold.data import a3m, features, hhr, realignment, structures, synthetic, tables, templates
from mlhpc.benchmarks.openfold.settings import DATA_PARTS, OpenFoldData, OpenFoldHparams
from mlhpc.core.data import packed
from mlhpc.core.data.draws import NO_CHOICE, Draw
from mlhpc.core.data.extents import Extent
from mlhpc.core.data.source import (
    GENERATED_MARK,
    Complain,
    DataFormat,
    Sample,
    Source,
    Traits,
    damaged,
    split_folder,
)
from mlhpc.errors import InputError
from mlhpc.formats.reasons import Deviation, Reason
from mlhpc.utils.files import check_exists
from mlhpc.utils.text import byte_size, counted

_OFFICIAL_ALIGNMENT_BYTES = 601 * 2**30
_MAX_TEXT_BYTES = 2**30


class ProcessedData:
    """What both splits share."""

    def __init__(self, paths: tables.DataPaths) -> None:
        self.paths = paths
        self.chains = tables.ChainTable(paths)
        self.index = tables.AlignmentIndex(paths.index_file, self.chains)
        self.structures = structures.StructureFiles(paths.dicts_dir)


_in_use: "weakref.WeakValueDictionary[tuple[object, ...], ProcessedData]" = weakref.WeakValueDictionary()


def _locate(settings: OpenFoldData, key: str) -> Path:
    if named := getattr(settings, key):
        check_exists(named, f"correct data.{key}")
        return named
    if settings.dir is None:
        raise InputError(f"one part of the data is named alone, so set data.{key} too, or data.dir")
    folder, _, name = DATA_PARTS[key].rpartition("/")
    return split_folder(settings.dir, folder) / name


def _opened(settings: OpenFoldData) -> ProcessedData:
    """Read the tables, unless the other split has them and they have not changed since."""
    paths = tables.DataPaths(**{key: _locate(settings, key) for key in DATA_PARTS})
    state: tuple[object, ...] = paths
    for path in paths.table_files:
        if not path.is_file():
            raise damaged(path, "is missing")
        state += (path.stat().st_size, path.stat().st_ctime_ns)
    return _in_use.get(state) or _in_use.setdefault(state, ProcessedData(paths))


class Chains(Source):
    """A stored sample is the texts of a chain's alignments, which are 98% of the data. Structures are read in place."""

    is_self_contained = False

    def __init__(self, data: ProcessedData, rows: np.ndarray, hparams: OpenFoldHparams, is_training: bool) -> None:
        self.data, self.rows, self.count = data, rows, len(rows)
        self._hparams, self._is_training = hparams, is_training
        self.selection = packed.digest(data.chains.names[rows].tobytes().decode() + str(data.index.spans[rows].sum()))
        self._files = [str(path) for path in (*data.index.databases, *data.paths.table_files)]
        with contextlib.suppress(OSError):  # `split` names the files that are missing
            self._files += sorted(entry.path for entry in os.scandir(data.structures.folder) if entry.is_file())

    def name(self, index: int) -> str:
        return self.data.chains.name(self.rows[index])

    def path(self, index: int) -> Path:
        return self.data.index.databases[self.data.index.database_numbers[self.rows[index]]]

    def files(self) -> list[str]:
        return self._files

    def file_numbers(self, indices: np.ndarray) -> np.ndarray:
        return np.arange(len(self._files))  # a template may be in any structure file

    def extents(self, random: np.random.RandomState, most: int) -> list[Extent]:
        return []  # the official splits share their files, and identical chains their alignments

    def reread_tables(self) -> None:
        ProcessedData(self.data.paths)

    def weights(self) -> np.ndarray:
        return self.data.chains.sampling_weights(self.rows[: self.count])

    def sizes(self, indices: range) -> list[int]:
        return self.data.chains.lengths[self.rows[indices]].clip(max=self._hparams.train_sequence_crop_size).tolist()

    def stored(self, index: int) -> Sample:
        path, texts = self.path(index), {}
        try:
            with path.open("rb", buffering=0) as file:
                spans = self.data.index.spans[self.rows[index]].tolist()
                for name, (offset, length) in zip(tables.TEXTS, spans, strict=True):
                    if length > _MAX_TEXT_BYTES:
                        problem = f"gives {self.name(index)} a {name} above the limit of {byte_size(_MAX_TEXT_BYTES)}"
                        raise damaged(self.data.index.path, problem)
                    texts[name] = np.frombuffer(os.pread(file.fileno(), length, offset), np.uint8)
                    if len(texts[name]) < length:
                        raise damaged(path, f"is cut short within the alignments of {self.name(index)}")
        except OSError as error:
            raise damaged(path, f"cannot be read ({error.strerror})") from None
        return texts

    def chain(self, index: int, stored: Sample) -> features.Chain:
        name, files = self.name(index), self.data.structures
        entry, _, author_chain = name.partition("_")
        sequence = files.sequence(entry, author_chain)
        *alignments, report = (stored[text].tobytes() for text in tables.TEXTS)
        try:
            msa, hits = a3m.read_msa(alignments, sequence), hhr.read_hits(report)
        except ValueError as error:
            raise damaged(self.path(index), f"has damaged alignments for {name} ({error})") from None
        found = templates.candidates(hits, self.data.chains, self.rows[index], sequence)
        build = functools.partial(templates.build, query=sequence, structures=files)
        atoms, resolution = files.atoms(entry, author_chain), files.entry(entry).resolution
        return features.Chain(name, sequence, atoms, resolution, msa, found, build)

    def finish(self, stored: Sample, draw: Draw) -> Sample:
        chain, hparams = self.chain(draw.sample, stored), self._hparams
        if not self._is_training:
            return features.for_validation(chain, hparams)
        recycles = hparams.num_recycling_iters if draw.choice == NO_CHOICE else draw.choice
        return features.for_training(chain, hparams, draw.seed, recycles + 1)

    def read(self, index: int) -> Sample:
        return self.finish(self.stored(index), Draw(index, index))


def _selected_rows(data: ProcessedData, settings: OpenFoldData, name: str) -> np.ndarray:
    chains, hparams = data.chains, settings.hparams
    if name == "train":
        rows = chains.training_rows(hparams.train_max_pdb_release_date)
    else:
        dates = (hparams.val_min_cameo_submission_date, hparams.val_max_cameo_submission_date)
        rows = chains.validation_rows(*dates, hparams.val_max_sequence_length)
    if settings.use_only_pdb_chain_ids:
        wanted = {chain: chains.find(chain) for chain in settings.use_only_pdb_chain_ids}
        if unknown := [chain for chain, row in wanted.items() if row is None]:
            raise InputError(f"data.use_only_pdb_chain_ids has {unknown[0]}, which {chains.path} does not list")
        rows = rows[np.isin(rows, np.array(list(wanted.values())))]
    return rows


def _faults(data: ProcessedData, rows: np.ndarray) -> Iterator[tuple[InputError, np.ndarray]]:
    """Yield what shows without reading a sample, each with a flag for the rows that it spoils."""
    chains, index = data.chains, data.index
    numbers, spans = index.database_numbers[rows], index.spans[rows]
    ends = np.where(spans[..., 1] > 0, spans.astype(np.uint64).sum(axis=2), 0).max(axis=1)
    for number in np.unique(numbers):
        path = index.databases[number]
        if not path.is_file():
            yield damaged(path, "is missing"), numbers == number
        elif (beyond := (numbers == number) & (ends > (size := path.stat().st_size))).any():
            first = beyond.argmax()
            problem = (
                f"is cut short, or {index.path.name} is not its index: it has {size:,} bytes, and the alignments of "
                f"{chains.name(rows[first])} are said to end at {ends[first]:,}"
            )
            yield damaged(path, problem), beyond

    files = np.array([structures.file_name(name.decode()) for name in chains.names[rows].tolist()], str)
    for name in np.unique(files):
        if not (data.structures.folder / name).is_file():
            yield damaged(data.structures.folder / name, "is missing"), files == name


def _unaligned(data: ProcessedData, rows: np.ndarray) -> InputError:
    others = f" and {counted(len(rows) - 1, 'other chain')}" if len(rows) > 1 else ""
    error = InputError(
        f"{data.index.path} has no alignments for {data.chains.name(rows[0])}{others}; fetch that file again, "
        "or leave such chains out with data.filter_by_alignments=true"
    )
    error.path = data.index.path
    return error


def split(settings: OpenFoldData, name: str, complain: Complain) -> Chains:
    data = _opened(settings)
    rows = _selected_rows(data, settings, name)
    is_aligned = data.index.database_numbers[rows] >= 0
    if not is_aligned.all() and not settings.filter_by_alignments:
        complain(_unaligned(data, rows[~is_aligned]))
    rows = rows[is_aligned]
    if not len(rows):
        keys = "train_max_pdb_release_date" if name == "train" else "val_max_sequence_length, the two CAMEO dates"
        raise InputError(f"no chain of {data.chains.path} is left for the {name} split; see hparams.{keys}")
    is_sound = np.ones(len(rows), bool)
    for error, spoilt in _faults(data, rows):
        complain(error)
        is_sound &= ~spoilt
    if not is_sound.any():
        raise InputError(f"every chain of the {name} split needs a file that is damaged or missing")
    return Chains(data, rows[is_sound], settings.hparams, is_training=name == "train")


def probe(settings: OpenFoldData, sources: Sequence[Source]) -> Traits:
    assert isinstance(sources[0], Chains)
    if settings.dir and (settings.dir / GENERATED_MARK).exists():
        return Traits()
    if settings.hparams.max_templates:
        realignment.require_aligner()  # now, and not when the first hit needs it
    size = sum(path.stat().st_size for path in sources[0].data.index.databases if path.is_file())
    if size >= 0.99 * _OFFICIAL_ALIGNMENT_BYTES:
        return Traits()
    text = f"the alignments take {byte_size(size)}, not {byte_size(_OFFICIAL_ALIGNMENT_BYTES)}"
    return Traits({}, [Reason(Deviation.SAMPLE_SHAPE, text)])


FORMAT = DataFormat(split, probe, synthetic.generate, is_generated=synthetic.is_generated)
