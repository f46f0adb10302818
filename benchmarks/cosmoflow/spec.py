"""CosmoFlow's entry in the registry."""

from typing import TYPE_CHECKING

from mlhpc import configs, rules
from mlhpc.benchmarks.cosmoflow.settings import Settings
from mlhpc.core.config.registry import Description

if TYPE_CHECKING:
    from mlhpc.benchmarks.cosmoflow.benchmark import CosmoFlow
    from mlhpc.core.data.source import DataFormat
    from mlhpc.core.translate.tables import Translator


def _data_format() -> "DataFormat":
    from mlhpc.benchmarks.cosmoflow import data, synthetic
    from mlhpc.core.data.source import DataFormat

    return DataFormat(data.split, data.probe, synthetic.generate)


def _benchmark() -> "type[CosmoFlow]":
    from mlhpc.benchmarks.cosmoflow.benchmark import CosmoFlow

    return CosmoFlow


def _translator() -> "Translator":
    from mlhpc.benchmarks.cosmoflow.translation import TRANSLATOR

    return TRANSLATOR


COSMOFLOW = Description(
    name="cosmoflow",
    summary="a 3-D convolutional network finds four cosmological parameters in a map of dark matter",
    rules=rules.OFFICIAL["cosmoflow"],
    settings=Settings,
    presets=configs.FOLDER / "cosmoflow",
    batch_size=4,
    tunable=("lr_schedule", "dropout", "l2"),
    data_format=_data_format,
    benchmark=_benchmark,
    translator=_translator,
)
