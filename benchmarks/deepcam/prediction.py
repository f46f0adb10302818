"""DeepCAM's predictions: storm masks in the data set's HDF5 layout, and pictures of them beside the labels."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mlhpc.benchmarks.deepcam import data
from mlhpc.benchmarks.deepcam.benchmark import DeepCam, iou
from mlhpc.benchmarks.deepcam.settings import OUTPUT_STRIDE
from mlhpc.core.benchmark import pictures
from mlhpc.core.benchmark.predictor import Predicted, Predictor, input_array, read_array
from mlhpc.core.benchmark.weights import unwrapped_state
from mlhpc.core.data.source import Sample
from mlhpc.errors import InputError

_STORMS = {1: ("tropical cyclone", "#d55e00"), 2: ("atmospheric river", "#0072b2")}


def _draw(path: Path, result: Predicted) -> None:
    from matplotlib.colors import to_rgba
    from matplotlib.patches import Patch

    field, masks = result.sample["data"][..., 0], {"predicted": result.prediction["mask"]}
    title = result.name
    if "labels" in result.sample:
        masks["labels"] = result.sample["labels"]
        title += f": IoU {iou(*(torch.tensor(mask)[None] for mask in masks.values())).item():.3f}"
    colours = np.array([(0, 0, 0, 0), *(to_rgba(colour, 0.55) for _, colour in _STORMS.values())])
    height = float(np.clip(5.4 * field.shape[0] / field.shape[1], 2, 7)) + 1.1
    with pictures.drawing(path, len(masks), (6.4, height), title) as panels:
        for axes, (name, mask) in zip(panels, masks.items(), strict=True):
            image = axes.imshow(field, cmap="Greys", origin="lower")  # row 0 is the south pole
            axes.imshow(colours[mask], origin="lower", interpolation="nearest")
            axes.set(title=name, xticks=[], yticks=[])
        figure = panels[0].figure
        figure.colorbar(image, ax=list(panels), shrink=0.8, label="channel 0: total precipitable water (TMQ)")
        patches = [Patch(color=colour, alpha=0.7, label=name) for name, colour in _STORMS.values()]
        figure.legend(handles=patches, loc="outside lower center", ncols=2, frameon=False)


class DeepCamPredictor(Predictor[DeepCam]):
    """A sample is the fields in physical units, [row, column, channel], or a dictionary with them as `data`.

    It gives the `mask` of classes, [row, column], and their `probabilities`, [class, row, column].
    """

    suffixes = (data.SUFFIX, ".npy")

    @classmethod
    def recognises(cls, path: Path) -> bool:
        return any(name.startswith("xception_features.") for name in unwrapped_state(path, "model")[0])

    @classmethod
    def assumed_facts(cls, path: Path, settings: Any) -> dict[str, Any]:
        raise InputError(
            f"{path} does not say how its input was scaled; give data.dir, the root with its data's {data.STATISTICS}"
        )

    def prepared(self, sample: Any) -> Sample:
        fields, channels = input_array(sample, "data"), self.benchmark.facts["shape"][2]
        if fields.shape[2:] != (channels,) or any(not side or side % OUTPUT_STRIDE for side in fields.shape[:2]):
            raise InputError(
                f"the fields have the shape {fields.shape}, and this model takes (rows, columns, {channels}) "
                f"with rows and columns in multiples of {OUTPUT_STRIDE}"
            )
        return {"data": fields.astype(np.float32, order="C")}  # a copy, which is then normalised in place

    def read(self, path: Path) -> Iterator[Sample]:
        if path.suffix.lower() == ".npy":
            yield {"data": read_array(path)}
            return
        if path.suffix.lower() not in (data.SUFFIX, ".hdf5"):
            raise self.foreign_input(path)
        shape = data.stored_shape(path)
        with data.reading(path) as climate:
            unlabelled = None if "labels_0" in climate else {"data": climate["data"][()]}
        yield unlabelled or data.read_file(path, shape)

    def write(self, results: Iterable[Predicted], folder: Path) -> Iterator[Path]:
        for number, result in enumerate(results):
            mask, picture = folder / f"{result.name}.mask.h5", folder / f"{result.name}.png"
            data.write_group(mask, {"labels_0": result.prediction["mask"]})
            yield mask
            if number < pictures.MOST_PICTURES:
                _draw(picture, result)
                yield picture
