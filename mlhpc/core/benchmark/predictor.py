"""The interface by which a benchmark's trained network predicts, and writes its predictions."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from mlhpc.core.benchmark.base import Benchmark
from mlhpc.core.config.registry import Description
from mlhpc.core.data.source import Sample, Source
from mlhpc.core.distributed.device import without_tf32
from mlhpc.errors import InputError
from mlhpc.utils.files import replacing

BenchmarkT = TypeVar("BenchmarkT", bound=Benchmark[Any])


class Predicted(NamedTuple):
    """One sample and its prediction. The samples of one input follow each other."""

    input_name: str  # the input file's name without its suffix, unique among the inputs
    name: str  # the same, and the sample's number if the input holds several
    sample: Any  # as `Predictor.read` gave it, or as the data set stores it
    prediction: Sample


@contextlib.contextmanager
def torch_defaults() -> Iterator[None]:
    """Suspend the caller's inference mode and default type. A model may need gradients, and it is in float32."""
    kind = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with torch.inference_mode(False):
            yield
    finally:
        torch.set_default_dtype(kind)


def as_array(value: Any, name: str) -> np.ndarray:
    """Return a user's tensor, array or list as an array of finite numbers."""
    if hasattr(value, "to_dict") and not hasattr(value, "__array__"):  # NumPy would take PyG's Data for a list
        raise InputError(f"the sample's {name} must be an array of numbers, not a {type(value).__name__}")
    if isinstance(value, Tensor):
        value = value.detach().cpu()
        value = value.float() if value.dtype == torch.bfloat16 else value
    try:
        array = np.asarray(value)
    except ValueError:
        raise InputError(f"the sample's {name} has rows of unequal length") from None
    if array.dtype.kind not in "biufc":
        raise InputError(f"the sample's {name} must be an array of numbers, not a {type(value).__name__}")
    if not np.isfinite(array).all():
        raise InputError(f"the sample's {name} holds values that are not finite")
    return array


def input_array(sample: Any, name: str) -> np.ndarray:
    """Return a network's only input, from a sample that is either that array or a dictionary with it."""
    if isinstance(sample, Mapping) and name not in sample:
        raise InputError(f"the sample has no array {name!r}, only {', '.join(map(str, sample)):.80}")
    return as_array(sample[name] if isinstance(sample, Mapping) else sample, name)


def read_array(path: Path) -> np.ndarray:
    """Map a file from `numpy.save` into memory, so that a header cannot ask for more than the file holds."""
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except Exception as error:  # a damaged header can raise nearly anything
        raise InputError(f"{path} is not an array of numbers from numpy.save ({error})") from None


def by_input(results: Iterable[Predicted]) -> Iterator[tuple[str, Iterator[Predicted]]]:
    return itertools.groupby(results, lambda result: result.input_name)


class Predictor(Generic[BenchmarkT]):
    """A trained network with its preprocessing, as `mlhpc.load` returns it.

    This class serves the benchmarks of `mlhpc.define`. Others name a subclass in their `Description`.
    """

    suffixes: ClassVar[tuple[str, ...]] = ()  # of the files to take from a folder; by default the data format's

    def __init__(self, description: Description, benchmark: BenchmarkT, network: nn.Module) -> None:
        self.description, self.benchmark, self.network = description, benchmark, network

    def __repr__(self) -> str:
        return f"<{self.description.name} model from {self.benchmark.settings.weights}>"

    @classmethod
    def recognises(cls, path: Path) -> bool:
        """Tell whether a file that mlhpc did not write is a checkpoint of this benchmark's reference."""
        return False

    @classmethod
    def assumed_facts(cls, path: Path, settings: Any) -> dict[str, Any]:
        """Return the data's facts for a checkpoint that does not store them, when no data is at hand."""
        raise InputError(f"{path} does not describe the data that it was trained on; give data.dir, that data's root")

    def predict(self, sample: Any) -> Sample:
        """Return the prediction for one sample, as a dictionary of NumPy arrays. The sample needs no labels."""
        return {name: values[0] for name, values in self.outputs(self.prepared(sample)).items()}

    def prepared(self, sample: Any) -> Sample:
        """Check a user's sample, and return a copy in the form that `Benchmark.collate` takes."""
        shapes, dtypes = self.benchmark.facts["shapes"], self.benchmark.facts["dtypes"]
        if not isinstance(sample, Mapping) or shapes.keys().isdisjoint(sample):
            raise InputError(f"a sample of {self.description.name} is a dictionary of the arrays {', '.join(shapes)}")
        arrays = {name: as_array(sample[name], name).astype(dtypes[name]) for name in shapes if name in sample}
        for name, array in arrays.items():
            if array.shape != tuple(shapes[name]):
                raise InputError(f"the sample's {name} has the shape {array.shape}, not {tuple(shapes[name])}")
        return arrays

    def outputs(self, sample: Sample) -> Sample:
        """Return what `Benchmark.predict` gives for a batch of one prepared sample."""
        hardware = self.benchmark.hardware
        is_exact = hardware.on_gpu and hardware.precision == "fp32" and not self.benchmark.settings.gpu.tf32
        convolutions = without_tf32() if is_exact else contextlib.nullcontext()
        with torch_defaults(), torch.no_grad(), hardware.autocast(), convolutions:
            batch = {name: tensor.to(hardware.device) for name, tensor in self.benchmark.collate([sample]).items()}
            (piece,) = self.benchmark.pieces(batch)
            try:
                outputs = self.benchmark.predict(self.network, piece)
            except KeyError as error:
                if error.args[0] not in self.benchmark.facts.get("shapes", ()):
                    raise
                raise InputError(f"the sample has no array {error}") from None
        if not isinstance(outputs, Mapping):
            raise InputError(f"{type(self.benchmark).__name__}.predict must return a dictionary of tensors")
        arrays = {}
        for name, tensor in outputs.items():
            is_half = tensor.dtype in (torch.bfloat16, torch.float16)
            arrays[name] = (tensor.float() if is_half else tensor).detach().cpu().numpy()
        return arrays

    def read(self, path: Path) -> Iterator[Any]:
        """Yield the samples in one of the user's files, each as `predict` takes it, with any labels that it has."""
        read_file = self.description.data_format().read_file
        if read_file is None:
            raise InputError(f"{self.description.name} cannot predict from a single file; give its data set's root")
        yield read_file(path)

    def foreign_input(self, path: Path) -> InputError:
        endings = ", ".join(f"*{suffix}" for suffix in self.suffixes)
        return InputError(f"{path} is not an input for {self.description.name}, which takes {endings}")

    def read_split(self, source: Source) -> Iterator[tuple[Path, Iterator[Any]]]:
        """Yield a data set's samples in groups. The name of each group's path becomes that of its output."""
        for path, indices in itertools.groupby(range(source.count), source.path):
            yield path, map(source.read, indices)

    def write(self, results: Iterable[Predicted], folder: Path) -> Iterator[Path]:
        """Write the predictions and their pictures, and yield each file's path. `results` can be read only once."""
        for result in results:
            path = folder / f"{result.name}.npz"
            arrays: dict[str, Any] = result.prediction
            with replacing(path) as aside, aside.open("wb") as stream:
                np.savez(stream, **arrays)
            yield path
