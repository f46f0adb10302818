"""OpenFold's predictions: a PDB file for each chain, with the confidence in the place of the B-factors."""

import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mlhpc.benchmarks.openfold import batching, chemistry, reference_checkpoint
from mlhpc.benchmarks.openfold.benchmark import OpenFold
from mlhpc.benchmarks.openfold.data import features, geometry, queries
from mlhpc.benchmarks.openfold.data.source import Chains
from mlhpc.benchmarks.openfold.data.structures import Atoms
from mlhpc.core.benchmark import pictures
from mlhpc.core.benchmark.predictor import Predicted, Predictor, as_array
from mlhpc.core.data.source import Sample, Source
from mlhpc.errors import InputError, RunError
from mlhpc.utils.files import write_text

_QUERY_KEYS = ("sequence", "alignment", "name")


def pdb_text(prediction: Sample, title: str = "") -> str:
    """Return a chain in the PDB format. An unknown residue has no atoms, and leaves a gap in the numbers."""
    aatype, positions = prediction["aatype"], prediction["positions"]
    if positions.min() < -999.999 or positions.max() > 9999.999:
        raise RunError("the predicted atoms lie too far apart for the PDB format; the weights may be damaged")
    names = [chemistry.RESIDUE_NAMES[token] for token in aatype]
    lines = [f"TITLE     {title.encode('unicode_escape').decode():.70}"] if title else []
    lines.append(f"REMARK   1 PREDICTED BY MLHPC. THE B-FACTOR IS PLDDT, WITH MEAN {prediction['plddt'].mean():.2f}")
    for row, start in enumerate(range(0, len(names), 13), 1):
        lines.append(f"SEQRES {row:3} A {len(names):4}  {' '.join(names[start : start + 13])}")
    serial, residue = 0, ""
    for place, token in enumerate(aatype):
        for atom in chemistry.ATOM14_NAMES[token]:
            serial, residue = serial + 1, f"{names[place]} A{place + 1:4}"
            point = "".join(f"{value:8.3f}" for value in positions[place, chemistry.ATOM37.index(atom)])
            lines.append(
                f"ATOM  {serial:5}  {atom:<3} {residue}    {point}  1.00{prediction['plddt'][place]:6.2f}{atom[0]:>12}"
            )
    lines += [f"TER   {serial + 1:5}      {residue}", "END"]
    return "".join(f"{line:<80}\n" for line in lines)


def _distances(positions: np.ndarray, mask: np.ndarray) -> np.ndarray:
    points = np.where(mask[:, chemistry.CA, None] > 0, positions[:, chemistry.CA], np.nan)
    return np.linalg.norm(points[:, None] - points, axis=-1)


def _draw(path: Path, result: Predicted) -> None:
    prediction, sample = result.prediction, result.sample
    maps = {"predicted": _distances(prediction["positions"], prediction["atom_mask"])}
    if "all_atom_mask" in sample:
        maps["true"] = _distances(sample["all_atom_positions"], sample["all_atom_mask"])
    length = len(prediction["plddt"])
    title = f"{result.name}: mean pLDDT {prediction['plddt'].mean():.1f}"
    with pictures.drawing(path, 1 + len(maps), (4.2, 3.9), title) as (confidence, *panels):
        confidence.plot(np.arange(1, length + 1), prediction["plddt"])
        confidence.set(xlabel="residue", ylabel="pLDDT", ylim=(0, 100))
        for axes, (name, distances) in zip(panels, maps.items(), strict=True):
            image = axes.imshow(distances, vmin=0, vmax=30, extent=(0.5, length + 0.5, length + 0.5, 0.5))
            axes.set(title=name, xlabel="residue")
        for axes in (confidence, *panels):
            axes.locator_params(integer=True)
        confidence.figure.colorbar(image, ax=panels, shrink=0.8, label="distance of the alpha carbons (Å)")


class OpenFoldPredictor(Predictor[OpenFold]):
    """A sample is a sequence, a dictionary with a `sequence` and the A3M text of its `alignment`, or a data set's.

    It gives the tokens as `aatype`, the `positions` [residue, 37, 3] in angstroms, their `atom_mask`, and `plddt`.
    """

    suffixes = queries.SUFFIXES

    @classmethod
    def recognises(cls, path: Path) -> bool:
        return any(name.startswith("evoformer_stack.") for name in reference_checkpoint.weights(path))

    @classmethod
    def assumed_facts(cls, path: Path, settings: Any) -> dict[str, Any]:
        return {}

    def prepared(self, sample: Any) -> Sample:
        if isinstance(sample, Mapping) and "msa_feat" in sample:
            arrays = {name: as_array(array, name) for name, array in sample.items() if name != "resolution"}
            return batching.conformed({**arrays, "resolution": np.array(math.nan)}, like=self.prepared("A"))
        given = sample if isinstance(sample, Mapping) else {"sequence": sample}
        sequence, text = given.get("sequence"), given.get("alignment") or ""
        if not isinstance(sequence, str) or not isinstance(text, str | bytes):
            raise InputError(
                "a sample of openfold is a sequence, or a dictionary with the texts sequence and alignment"
            )
        if unknown := [key for key in given if key not in _QUERY_KEYS]:
            raise InputError(f"the sample has the unknown key {unknown[0]!r}; its A3M text belongs under 'alignment'")
        sequence = queries.checked_sequence(sequence)
        msa = queries.alignment(sequence, text.encode() if isinstance(text, str) else text)
        chain = features.Chain(sequence, sequence, Atoms.absent(len(sequence)), math.nan, msa)
        return features.for_validation(chain, self.benchmark.settings.hparams)

    def predict(self, sample: Any) -> Sample:
        prepared = self.prepared(sample)
        outputs = self.outputs(prepared)
        aatype = prepared["aatype"]
        unpadded = {name: values[0, : len(aatype)] for name, values in outputs.items()}
        return {**unpadded, "aatype": aatype, "atom_mask": geometry.ATOM37_EXISTS[aatype] > 0}

    def read(self, path: Path) -> Iterator[dict[str, Any]]:
        if not path.name.lower().endswith(self.suffixes):
            raise self.foreign_input(path)
        yield from queries.read(path)

    def read_split(self, source: Source) -> Iterator[tuple[Path, Iterator[Sample]]]:
        assert isinstance(source, Chains)
        for index in range(source.count):
            yield Path(f"{source.name(index)}.pdb"), iter([source.read(index)])

    def write(self, results: Iterable[Predicted], folder: Path) -> Iterator[Path]:
        for number, result in enumerate(results):
            structure, picture = folder / f"{result.name}.pdb", folder / f"{result.name}.png"
            write_text(structure, pdb_text(result.prediction, result.sample.get("name", "")))
            yield structure
            if number < pictures.MOST_PICTURES:
                _draw(picture, result)
                yield picture
