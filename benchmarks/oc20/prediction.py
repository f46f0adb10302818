"""OpenCatalyst's predictions: frames with energies and forces in extended XYZ, and a picture against the true ones."""

import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import ase
import ase.io
import numpy as np
from ase.calculators.singlepoint import SinglePointCalculator
from ase.constraints import FixAtoms
from torch import nn

from mlhpc.benchmarks.oc20 import data, graph, raw
from mlhpc.benchmarks.oc20.benchmark import OpenCatalyst, stored_normalizer
from mlhpc.benchmarks.oc20.calculator import ModelCalculator
from mlhpc.core.benchmark import pictures
from mlhpc.core.benchmark.predictor import Predicted, Predictor, as_array, by_input
from mlhpc.core.benchmark.weights import read_torch_file, unwrapped_state
from mlhpc.core.config.registry import Description
from mlhpc.core.data.source import Sample
from mlhpc.errors import InputError
from mlhpc.utils.files import replacing

_INPUTS = ("pos", "atomic_numbers", "cell", "tags", "fixed", "edge_index", "cell_offsets")
_FAR_CELLS = 8  # an atom that has drifted further, as in long dynamics, is brought back into the cell
_PREDICTED = "mlhpc_predicted"  # a key of `Atoms.info`


def _fields(sample: Any) -> Mapping[str, Any]:
    """Return the network's inputs under the official records' names."""
    if isinstance(sample, ase.Atoms):
        pos = as_array(sample.positions, "positions")
        cell = raw.periodic_cell(sample) if len(sample) else np.eye(3)
        cells_away = np.trunc(pos @ np.linalg.pinv(cell))
        pos = pos - np.where(np.abs(cells_away) > _FAR_CELLS, cells_away, 0) @ cell
        marks = {"tags": sample.get_tags(), "fixed": raw.fixed_atoms(sample)}
        return {"pos": pos, "atomic_numbers": sample.numbers, "cell": cell, **marks}
    if getattr(sample, "num_graphs", 1) > 1:
        raise InputError(f"this Batch holds {sample.num_graphs} frames; predict each one of its to_data_list()")
    fields = sample.to_dict() if hasattr(sample, "to_dict") else sample
    if not isinstance(fields, Mapping) or any(fields.get(name) is None for name in _INPUTS[:3]):
        raise InputError("a frame is ASE's Atoms, or PyG's Data or a dictionary with pos, atomic_numbers and cell")
    return fields


def _check_elements(numbers: np.ndarray) -> None:
    symbols = ase.data.chemical_symbols
    for number in np.unique(numbers).tolist():
        if number not in range(1, data.ELEMENTS):
            named = f"{symbols[int(number)]} ({int(number)})" if number in range(len(symbols)) else f"{number:g}"
            raise InputError(f"unknown element {named}; the model knows atomic numbers from 1 to {data.ELEMENTS - 1}")


def _labelled(sample: Any) -> tuple[ase.Atoms, np.ndarray | None, float]:
    """Return a frame as new `Atoms`, with its true forces and energy as far as it has them."""
    if isinstance(sample, ase.Atoms):
        atoms, energy = sample.copy(), raw.energy_of(sample)
        for name in ("forces", "force"):
            atoms.arrays.pop(name, None)
        if atoms.info.get(_PREDICTED):  # an earlier model's output, whose `forces` and `energy` are no labels
            return atoms, atoms.arrays.get("true_forces"), atoms.info.get("true_energy", math.nan)
        return atoms, raw.forces_of(sample), math.nan if energy is None else energy
    atoms = ase.Atoms(sample["atomic_numbers"], sample["pos"], tags=sample.get("tags"), cell=sample["cell"], pbc=True)
    atoms.set_constraint(FixAtoms(mask=sample["fixed"]))
    return atoms, sample["force"], graph.energy_of(sample)


def _file_name(input_name: str) -> str:
    """ASE takes any file whose name holds POSCAR, or the like, to be in that format."""
    name = f"{input_name}.predicted.extxyz"
    return name if ase.io.formats.filetype(name, read=False) == "extxyz" else name.lower()


class _Comparison:
    """Gathers the true and the predicted values for the picture."""

    def __init__(self) -> None:
        self._forces: list[np.ndarray] = []  # [true or predicted, component], of the free atoms
        self._energies: list[tuple[float, float]] = []
        self._unlabelled: list[np.ndarray] = []

    def add(self, atoms: ase.Atoms, forces: np.ndarray | None, energy: float, prediction: Sample) -> None:
        free = ~raw.fixed_atoms(atoms)
        if forces is None or not free.any():
            self._unlabelled.append(np.linalg.norm(prediction["forces"], axis=1))
        else:
            self._forces.append(np.array([forces[free].ravel(), prediction["forces"][free].ravel()], np.float32))
        if not math.isnan(energy):
            self._energies.append((energy, float(prediction["energy"])))

    def draw(self, path: Path, with_energies: bool) -> None:
        with_energies = with_energies and bool(self._energies)
        with pictures.drawing(path, 1 + with_energies, (4.8, 5)) as panels:
            if self._forces:
                true, predicted = np.concatenate(self._forces, axis=1)
                pictures.parity_plot(panels[0], true, predicted, "force components on free atoms", "eV/Å")
            else:
                panels[0].hist(np.concatenate(self._unlabelled), bins=40)
                panels[0].set(xlabel="size of the predicted force (eV/Å)", ylabel="atoms")
            if with_energies:
                true, predicted = np.array(self._energies).T
                pictures.parity_plot(panels[1], true, predicted, "energy", "eV")


class Oc20Predictor(Predictor[OpenCatalyst]):
    """A sample is ASE's `Atoms`, or PyG's `Data` or a dictionary with `pos`, `atomic_numbers` and `cell`.

    It gives the `energy` in eV and the `forces` in eV/Angstrom. Edges are found unless the sample has them.
    """

    suffixes = (".lmdb", *data.RAW_SUFFIXES)

    def __init__(self, description: Description, benchmark: OpenCatalyst, network: nn.Module) -> None:
        super().__init__(description, benchmark, network)
        settings = benchmark.settings
        assert settings.weights is not None
        mean = stored_normalizer(read_torch_file(settings.weights), "target", "mean")
        if mean is not None:  # the reference's checkpoint brings its own
            settings.hparams.target_mean = float(mean)

    @classmethod
    def recognises(cls, path: Path) -> bool:
        return any(name.startswith("interaction_blocks.") for name in unwrapped_state(path, "state_dict")[0])

    @classmethod
    def assumed_facts(cls, path: Path, settings: Any) -> dict[str, Any]:
        return dict(settings.data.generate.OFFICIAL_SIZE)

    def calculator(self) -> ModelCalculator:
        """Return a calculator for ASE, to assign to `atoms.calc`."""
        return ModelCalculator(self.predict)

    def predict(self, sample: Any) -> Sample:
        outputs = self.outputs(self.prepared(sample))
        return {"energy": outputs["energy"][0], "forces": outputs["forces"]}

    def prepared(self, sample: Any) -> Sample:
        given = _fields(sample)
        fields = {name: as_array(given[name], name) for name in _INPUTS if given.get(name) is not None}
        _check_elements(fields["atomic_numbers"])
        if fields["cell"].shape == (3, 3):
            fields["cell"] = fields["cell"][None]
        atoms = fields["pos"].shape[:1]
        # Placeholders for what `collate` wants.
        labels = {"force": np.zeros((*atoms, 3)), "fixed": np.zeros(atoms), "y": 0.0}
        try:
            return data.to_sample({**labels, **fields})
        except ValueError as error:
            raise InputError(f"the frame {error}") from None

    def read(self, path: Path) -> Iterator[Any]:
        if path.suffix == ".lmdb":
            frames = data.FrameSource(path)
            yield from map(frames.read, range(frames.count))
            return
        if not path.name.endswith(data.RAW_SUFFIXES) and raw.first_frame(path) is None:
            raise InputError(f"{path} is not an input for {self.description.name}: ASE finds no atoms in it")
        yield from raw.structures(path)

    def write(self, results: Iterable[Predicted], folder: Path) -> Iterator[Path]:
        comparison = _Comparison()
        for name, frames in by_input(results):
            path = folder / _file_name(name)
            with replacing(path) as aside, aside.open("w", encoding="utf-8") as stream:
                for _, _, sample, prediction in frames:
                    atoms, forces, energy = _labelled(sample)
                    comparison.add(atoms, forces, energy, prediction)
                    if forces is not None:
                        atoms.arrays["true_forces"] = forces.astype(np.float64)
                    if not math.isnan(energy):
                        atoms.info["true_energy"] = energy
                    atoms.info[_PREDICTED] = True
                    atoms.calc = SinglePointCalculator(atoms, **prediction)
                    ase.io.write(stream, atoms, format="extxyz", parallel=False)
            yield path
        comparison.draw(folder / "forces.png", self.benchmark.settings.hparams.energy_coefficient > 0)
        yield folder / "forces.png"
