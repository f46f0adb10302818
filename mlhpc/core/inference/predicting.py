"""Predicting for the user's files and data sets, one sample at a time, into a folder."""

import contextlib
import dataclasses
import itertools
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mlhpc.core.benchmark.predictor import Predicted, Predictor
from mlhpc.core.config.registry import Description
from mlhpc.core.config.settings import Settings
from mlhpc.core.data import packed
from mlhpc.core.data.datasets import format_of, open_data
from mlhpc.core.data.source import describe_contents
from mlhpc.core.inference import loading
from mlhpc.errors import InputError, RunError
from mlhpc.utils.files import check_exists, check_writable
from mlhpc.utils.progress import Progress
from mlhpc.utils.text import counted

Input = tuple[Path, Iterator[Any]]  # a file, and its samples
_COMPRESSIONS = (".xz", ".gz", ".bz2")


def _packed_samples(description: Description, path: Path) -> Iterator[Any]:
    format_of(description, path.absolute().parent.parent)  # which refuses another benchmark's data set
    with contextlib.closing(packed.PackedFile(path, None)) as file:
        yield from map(file.read, range(file.count))


def _files_in(predictor: Predictor[Any], folder: Path) -> list[Path]:
    data_format = predictor.description.data_format()
    suffixes = (*(predictor.suffixes or data_format.suffixes), packed.SUFFIX)
    names = sorted(name for name in os.listdir(folder) if name not in data_format.companions)
    endings = tuple(suffix.lower() for suffix in suffixes)
    return [folder / name for name in names if name.lower().endswith(endings) and not name.startswith(".")]


def _inputs(predictor: Predictor[Any], path: Path) -> Iterator[Input]:
    """Yield a file, the files in a folder, or those of the validation split under a data set's root."""
    description = predictor.description
    files = _files_in(predictor, path) if path.is_dir() else [path]
    for file in files:
        if not file.is_file():  # a pipe would block for ever
            raise InputError(f"{file} is not a file")
        yield file, _packed_samples(description, file) if file.suffix == packed.SUFFIX else predictor.read(file)
    if files:
        return
    if not any(entry.is_dir() for entry in path.iterdir()):
        raise InputError(f"{path} holds no input for {description.name}; {describe_contents(path)}")
    trained = predictor.benchmark.settings
    settings = dataclasses.replace(trained, data=type(trained.data)(dir=path))  # reading may depend on its hparams
    source = open_data(description, settings.data, with_train=False).validation
    yield from predictor.read_split(source)
    source.release()


def _unique_name(path: Path, taken: set[str]) -> str:
    stem = Path(path.stem).stem if path.suffix in _COMPRESSIONS else path.stem
    candidates = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    name = next(name for name in candidates if name not in taken)
    taken.add(name)
    return name


class _Predictions:
    """The predictions for all inputs, which are made as they are asked for."""

    def __init__(self, predictor: Predictor[Any], paths: Sequence[Path]) -> None:
        self._predictor, self._paths = predictor, paths
        self.count = 0

    def _predict(self, path: Path, sample: Any) -> dict[str, np.ndarray]:
        try:
            prediction = self._predictor.predict(sample)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
        if not all(np.isfinite(values).all() for values in prediction.values()):
            raise RunError(f"the prediction for {path} is not finite; the weights may hold such values")
        return prediction

    def __iter__(self) -> Iterator[Predicted]:
        taken: set[str] = set()
        with contextlib.closing(Progress(True)) as progress:
            for done, given in enumerate(self._paths):
                for path, samples in _inputs(self._predictor, given):
                    input_name, first_two = _unique_name(path, taken), list(itertools.islice(samples, 2))
                    for number, sample in enumerate(itertools.chain(first_two, samples)):
                        name = input_name if len(first_two) == 1 else f"{input_name}.{number:05}"
                        yield Predicted(input_name, name, sample, self._predict(path, sample))
                        self.count += 1
                        progress.bar("inputs", done, len(self._paths), counted(self.count, "sample"))
                        progress.remind(f"predicted {counted(self.count, 'sample')} so far; now in {path}")


def predict(description: Description, settings: Settings, inputs: Sequence[Path], out: Path) -> dict[str, Any]:
    """Write the predictions for the inputs into `out`, and return what was written. No file is overwritten."""
    for path in inputs:
        check_exists(path, "")
    check_writable(out, "the predictions")
    first = inputs[0].absolute()
    predictor = loading.load(description, settings, nearby=[first, *first.parents[:2]])
    predictions = _Predictions(predictor, inputs)
    out.mkdir(parents=True, exist_ok=True)
    files = []
    with tempfile.TemporaryDirectory(prefix=".mlhpc-", dir=out) as aside:
        for path in predictor.write(predictions, Path(aside)):
            if os.path.lexists(out / path.name):
                raise InputError(f"{out / path.name} exists, and is never overwritten; choose another --out")
            files.append(str(path.rename(out / path.name)))
    return {"benchmark": description.name, "samples": predictions.count, "out": str(out), "files": files}
