"""DeepCAM's entry in the registry."""

from typing import TYPE_CHECKING

from mlhpc import configs, rules
from mlhpc.benchmarks.deepcam.settings import Settings
from mlhpc.core.config.registry import Description

if TYPE_CHECKING:
    from mlhpc.benchmarks.deepcam.benchmark import DeepCam
    from mlhpc.core.data.source import DataFormat
    from mlhpc.core.translate.tables import Translator


def _data_format() -> "DataFormat":
    from mlhpc.benchmarks.deepcam import data, synthetic
    from mlhpc.core.data.source import DataFormat

    return DataFormat(data.split, data.probe, synthetic.generate, (data.STATISTICS,))


def _benchmark() -> "type[DeepCam]":
    from mlhpc.benchmarks.deepcam.benchmark import DeepCam

    return DeepCam


def _translator() -> "Translator":
    from mlhpc.benchmarks.deepcam.translation import TRANSLATOR

    return TRANSLATOR


DEEPCAM = Description(
    name="deepcam",
    summary="DeepLabv3+ marks tropical cyclones and atmospheric rivers in climate simulations",
    rules=rules.OFFICIAL["deepcam"],
    settings=Settings,
    presets=configs.FOLDER / "deepcam",
    batch_size=4,
    tunable=(
        *("optimizer", "start_lr", "optimizer_betas", "weight_decay", "batchnorm_group_size"),
        *("lr_schedule", "lr_warmup_steps", "lr_warmup_factor"),
    ),
    data_format=_data_format,
    benchmark=_benchmark,
    translator=_translator,
)
