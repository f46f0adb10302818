"""DeepCAM's entry in the registry."""

from typing import TYPE_CHECKING

from mlhpc import configs, rules
from mlhpc.benchmarks.deepcam.settings import DeepCamSettings
from mlhpc.core.config.published import Download, Rates
from mlhpc.core.config.registry import Description

if TYPE_CHECKING:
    from mlhpc.benchmarks.deepcam.benchmark import DeepCam
    from mlhpc.benchmarks.deepcam.prediction import DeepCamPredictor
    from mlhpc.core.data.conversion import Converter
    from mlhpc.core.data.source import DataFormat
    from mlhpc.core.translate.tables import Translator

_SIZE = "121,266 and 15,158 samples, 8.8 TiB"
_COLLECTION = "0b226e2c-4de0-11ea-971a-021304b0cca7"


def _data_format() -> "DataFormat":
    from mlhpc.benchmarks.deepcam import data, synthetic
    from mlhpc.core.data.source import DataFormat

    return DataFormat(data.split, data.probe, synthetic.generate, (data.STATISTICS,), data.spec, synthetic.is_generated)


def _converter() -> "Converter":
    from mlhpc.benchmarks.deepcam.convert import CONVERTER

    return CONVERTER


def _benchmark() -> "type[DeepCam]":
    from mlhpc.benchmarks.deepcam.benchmark import DeepCam

    return DeepCam


def _predictor() -> "type[DeepCamPredictor]":
    from mlhpc.benchmarks.deepcam.prediction import DeepCamPredictor

    return DeepCamPredictor


def _translator() -> "Translator":
    from mlhpc.benchmarks.deepcam.translation import TRANSLATOR

    return TRANSLATOR


DEEPCAM = Description(
    name="deepcam",
    summary="DeepLabv3+ marks tropical cyclones and atmospheric rivers in climate simulations",
    rules=rules.OFFICIAL["deepcam"],
    settings=DeepCamSettings,
    presets=configs.FOLDER / "deepcam",
    batch_size=4,
    tunable=(
        *("optimizer", "start_lr", "optimizer_betas", "weight_decay", "batchnorm_group_size"),
        *("lr_schedule", "lr_warmup_steps", "lr_warmup_factor"),
    ),
    data_format=_data_format,
    benchmark=_benchmark,
    translator=_translator,
    converter=_converter,
    predictor=_predictor,
    downloads=(Download("official", _SIZE, globus=_COLLECTION, inner_folder="All-Hist"),),
    rates=Rates({"h100": 82}, batch_size=2),
)
