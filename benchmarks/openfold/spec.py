"""OpenFold's entry in the registry."""

from typing import TYPE_CHECKING

from mlhpc import configs, rules
from mlhpc.benchmarks.openfold.settings import TUNABLE, OpenFoldSettings
from mlhpc.core.config.published import Download, Rates
from mlhpc.core.config.registry import Description

if TYPE_CHECKING:
    from mlhpc.benchmarks.openfold.benchmark import OpenFold
    from mlhpc.benchmarks.openfold.prediction import OpenFoldPredictor
    from mlhpc.core.data.source import DataFormat
    from mlhpc.core.translate.tables import Translator


def _data_format() -> "DataFormat":
    from mlhpc.benchmarks.openfold.data.source import FORMAT

    return FORMAT


def _benchmark() -> "type[OpenFold]":
    from mlhpc.benchmarks.openfold.benchmark import OpenFold

    return OpenFold


def _translator() -> "Translator":
    from mlhpc.benchmarks.openfold.translation import TRANSLATOR

    return TRANSLATOR


def _predictor() -> "type[OpenFoldPredictor]":
    from mlhpc.benchmarks.openfold.prediction import OpenFoldPredictor

    return OpenFoldPredictor


OPENFOLD = Description(
    name="openfold",
    summary="AlphaFold 2 predicts the atoms of a protein chain from its sequence, alignments and templates",
    rules=rules.OFFICIAL["openfold"],
    settings=OpenFoldSettings,
    presets=configs.FOLDER / "openfold",
    batch_size=1,
    tunable=TUNABLE,
    data_format=_data_format,
    benchmark=_benchmark,
    translator=_translator,
    predictor=_predictor,
    downloads=(
        Download(
            "official",
            "617 GiB of processed structures and alignments, with the initial checkpoint",
            globus="6b83c9b6-c9dc-11ed-9622-4b6fcc022e5a",
            page="https://portal.nersc.gov/cfs/m4291/openfold/",
        ),
    ),
    rates=Rates({"h100": 0.55, "a100": 0.18}, batch_size=1),
)
