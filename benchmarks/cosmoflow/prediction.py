"""CosmoFlow's predictions: a table of the four parameters, and a picture of them against the true ones."""

import csv
import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from mlhpc.benchmarks.cosmoflow import data, keras_weights
from mlhpc.benchmarks.cosmoflow.benchmark import PARAMETERS, CosmoFlow
from mlhpc.benchmarks.cosmoflow.settings import OFFICIAL_SHAPE, CosmoFlowSettings
from mlhpc.core.benchmark import pictures
from mlhpc.core.benchmark.predictor import Predicted, Predictor, input_array, read_array
from mlhpc.core.data.source import Sample
from mlhpc.errors import InputError
from mlhpc.utils.files import replacing

_SYMBOLS = (r"$\Omega_m$", r"$\sigma_8$", "$n_s$", "$H_0$")


def _draw(path: Path, predicted: np.ndarray, true: np.ndarray) -> None:
    is_labelled = ~np.isnan(true[:, 0])
    with pictures.drawing(path, len(_SYMBOLS), (3.2, 3.9), "Parameters, each scaled to run from -1 to 1") as panels:
        for column, (axes, symbol) in enumerate(zip(panels, _SYMBOLS, strict=True)):
            if is_labelled.any():
                pictures.parity_plot(axes, true[is_labelled, column], predicted[is_labelled, column], symbol)
            else:
                axes.hist(predicted[:, column], bins=24, range=(-1.2, 1.2))
                axes.set(title=symbol, xlabel="predicted", ylabel="cubes")


class CosmoFlowPredictor(Predictor[CosmoFlow]):
    """A sample is a cube of counts, [side, side, side, 4], or a dictionary with it as `x`. It gives `parameters`."""

    suffixes = (data.SUFFIX, ".npy")

    @classmethod
    def recognises(cls, path: Path) -> bool:
        return h5py.is_hdf5(path) and bool(keras_weights.read(path))

    @classmethod
    def assumed_facts(cls, path: Path, settings: CosmoFlowSettings) -> dict[str, Any]:
        """Work the cube's side out from the width of the first dense layer."""
        if settings.data.sample_shape:
            return {"shape": list(settings.data.sample_shape)}
        weights = keras_weights.read(path) if h5py.is_hdf5(path) else []
        kernels, matrices = ([weight for weight in weights if weight.dim() == axes] for axes in (5, 2))
        if not (kernels and matrices):
            return {"shape": list(OFFICIAL_SHAPE)}
        side = round((matrices[0].shape[1] / kernels[-1].shape[0]) ** (1 / 3)) << len(kernels)
        return {"shape": [side, side, side, kernels[0].shape[1]]}

    def prepared(self, sample: Any) -> Sample:
        counts, shape = input_array(sample, "x"), tuple(self.benchmark.facts["shape"])
        if counts.shape != shape:
            raise InputError(f"the cube has the shape {counts.shape}, and this model takes {shape}, channel last")
        if counts.min() < 0:
            raise InputError("the cube has negative counts; give it as stored, without normalising it")
        return {"x": counts.astype(np.float32, order="C")}

    def read(self, path: Path) -> Iterator[Sample]:
        if path.suffix.lower() == ".npy":
            yield {"x": read_array(path)}
            return
        if path.suffix.lower() != data.SUFFIX:
            raise self.foreign_input(path)
        (counts, targets), shape = data.read_file(path), tuple(self.benchmark.facts["shape"])
        if counts.size != math.prod(shape):
            raise InputError(f"{path} holds {counts.size:,} counts, and this model takes cubes of the shape {shape}")
        yield {"x": counts.reshape(shape), "y": targets}

    def write(self, results: Iterable[Predicted], folder: Path) -> Iterator[Path]:
        table, picture, predicted, true = folder / "parameters.csv", folder / "parameters.png", [], []
        with replacing(table) as aside, aside.open("w", newline="", encoding="utf-8", errors="replace") as stream:
            rows = csv.writer(stream)
            rows.writerow(["sample", *PARAMETERS, *(f"true_{name}" for name in PARAMETERS)])
            for result in results:
                labels = result.sample.get("y") if isinstance(result.sample, Mapping) else None
                predicted.append(result.prediction["parameters"])
                true.append(np.full(len(PARAMETERS), np.nan) if labels is None else labels.copy())
                rows.writerow([result.name, *predicted[-1], *([""] * len(PARAMETERS) if labels is None else labels)])
        yield table
        _draw(picture, np.array(predicted), np.array(true))
        yield picture
