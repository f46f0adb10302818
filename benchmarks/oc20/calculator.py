"""A trained model as a calculator for ASE's optimisers and molecular dynamics."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from ase.calculators.calculator import Calculator, all_changes

from mlhpc.core.data.source import Sample


class ModelCalculator(Calculator):
    """Gives energies in eV and forces in eV/Angstrom. The edges are found anew for each geometry."""

    implemented_properties = ("energy", "free_energy", "forces")

    def __init__(self, predict: Callable[[Any], Sample]) -> None:
        super().__init__()
        self._predict = predict

    def calculate(
        self, atoms: Any = None, properties: Sequence[str] = ("energy",), system_changes: Sequence[str] = all_changes
    ) -> None:
        super().calculate(atoms, properties, system_changes)
        prediction = self._predict(self.atoms)
        energy = float(prediction["energy"])
        self.results = {"energy": energy, "free_energy": energy, "forces": prediction["forces"].astype(np.float64)}
