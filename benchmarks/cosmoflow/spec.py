"""CosmoFlow's entry in the registry."""

from typing import TYPE_CHECKING

from mlhpc import configs, rules
from mlhpc.benchmarks.cosmoflow.settings import CosmoFlowSettings
from mlhpc.core.config.published import Archive, Download, Rates
from mlhpc.core.config.registry import Description

if TYPE_CHECKING:
    from mlhpc.benchmarks.cosmoflow.benchmark import CosmoFlow
    from mlhpc.benchmarks.cosmoflow.prediction import CosmoFlowPredictor
    from mlhpc.core.data.conversion import Converter
    from mlhpc.core.data.source import DataFormat
    from mlhpc.core.translate.tables import Translator

_NERSC = "https://portal.nersc.gov/project/dasrepo/cosmoflow-benchmark/"
_SET = "cosmoUniverse_2019_05_4parE_tf"


def _data_format() -> "DataFormat":
    from mlhpc.benchmarks.cosmoflow import data, synthetic
    from mlhpc.core.data.source import DataFormat

    return DataFormat(data.split, data.probe, synthetic.generate, spec=data.spec, is_generated=synthetic.is_generated)


def _converter() -> "Converter":
    from mlhpc.benchmarks.cosmoflow.convert import CONVERTER

    return CONVERTER


def _benchmark() -> "type[CosmoFlow]":
    from mlhpc.benchmarks.cosmoflow.benchmark import CosmoFlow

    return CosmoFlow


def _predictor() -> "type[CosmoFlowPredictor]":
    from mlhpc.benchmarks.cosmoflow.prediction import CosmoFlowPredictor

    return CosmoFlowPredictor


def _translator() -> "Translator":
    from mlhpc.benchmarks.cosmoflow.translation import TRANSLATOR

    return TRANSLATOR


COSMOFLOW = Description(
    name="cosmoflow",
    summary="a 3-D convolutional network finds four cosmological parameters in a map of dark matter",
    rules=rules.OFFICIAL["cosmoflow"],
    settings=CosmoFlowSettings,
    presets=configs.FOLDER / "cosmoflow",
    batch_size=4,
    tunable=("lr_schedule", "dropout", "l2"),
    data_format=_data_format,
    benchmark=_benchmark,
    translator=_translator,
    converter=_converter,
    predictor=_predictor,
    downloads=(
        Download(
            "official",
            "524,288 and 65,536 samples, 1.7 TB",
            _NERSC,
            (Archive(f"{_SET}_v2.tar", 1700e9),),
            globus="31647fba-a006-4322-ad3e-9a4f124db422",
        ),
        Download("mini", "1,024 and 1,024 samples, 6 GB", _NERSC, (Archive(f"{_SET}_v2_mini.tar", 6e9),)),
        Download("small", "32 and 32 samples, 179 MB", _NERSC, (Archive(f"{_SET}_small.tgz", 179e6, growth=6.1),)),
    ),
    rates=Rates({"h100": 224}, batch_size=1, storage={"h100": 1 / 0.0035, "a100": 1 / 0.00551}, utilisation=0.7),
)
