"""OpenCatalyst's entry in the registry."""

from typing import TYPE_CHECKING

from mlhpc import configs, rules
from mlhpc.benchmarks.oc20.settings import Settings
from mlhpc.core.config.registry import Description

if TYPE_CHECKING:
    from mlhpc.benchmarks.oc20.benchmark import OpenCatalyst
    from mlhpc.core.data.source import DataFormat
    from mlhpc.core.translate.tables import Translator


def _data_format() -> "DataFormat":
    from mlhpc.benchmarks.oc20 import data, synthetic
    from mlhpc.core.data.source import DataFormat

    return DataFormat(data.split, data.probe, synthetic.generate)


def _benchmark() -> "type[OpenCatalyst]":
    from mlhpc.benchmarks.oc20.benchmark import OpenCatalyst

    return OpenCatalyst


def _translator() -> "Translator":
    from mlhpc.benchmarks.oc20.translation import TRANSLATOR

    return TRANSLATOR


OC20 = Description(
    name="oc20",
    summary="DimeNet++ predicts the forces on the atoms of a catalyst's surface",
    rules=rules.OFFICIAL["oc20"],
    settings=Settings,
    presets=configs.FOLDER / "oc20",
    batch_size=8,
    tunable=("lr_initial", "warmup_steps", "warmup_factor", "lr_milestones", "lr_gamma"),
    data_format=_data_format,
    benchmark=_benchmark,
    translator=_translator,
)
