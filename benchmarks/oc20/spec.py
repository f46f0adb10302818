"""OpenCatalyst's entry in the registry."""

from typing import TYPE_CHECKING, Any

from mlhpc import configs, rules
from mlhpc.benchmarks.oc20.settings import Oc20Settings
from mlhpc.core.config.published import Archive, Download, Rates
from mlhpc.core.config.registry import Description

if TYPE_CHECKING:
    from mlhpc.benchmarks.oc20.benchmark import OpenCatalyst
    from mlhpc.benchmarks.oc20.prediction import Oc20Predictor
    from mlhpc.core.data.conversion import Converter
    from mlhpc.core.data.source import DataFormat, Sample
    from mlhpc.core.translate.tables import Translator

_META = "https://dl.fbaipublicfiles.com/opencatalystproject/data/"
_TRAIN = Archive("s2ef_train_2M.tar", 3.4e9, "train", "863bc983245ffc0285305a1850e19cf7")
_TRIAL = Archive("s2ef_train_200K.tar", 344e6, "train", "f8d0909c2623a393148435dede7d3a46")
_VALIDATION = Archive("s2ef_val_id.tar", 1.7e9, "val", "f57f7f5c1302637940f2cc858e789410")


def _to_item(sample: "Sample") -> Any:
    from mlhpc.benchmarks.oc20.pyg import to_data  # which needs torch, as the data commands do not

    return to_data(sample)


def _data_format() -> "DataFormat":
    from mlhpc.benchmarks.oc20 import data, synthetic
    from mlhpc.core.data.source import DataFormat

    return DataFormat(data.split, data.probe, synthetic.generate, is_generated=synthetic.is_generated, to_item=_to_item)


def _converter() -> "Converter":
    from mlhpc.benchmarks.oc20.convert import CONVERTER

    return CONVERTER


def _benchmark() -> "type[OpenCatalyst]":
    from mlhpc.benchmarks.oc20.benchmark import OpenCatalyst

    return OpenCatalyst


def _predictor() -> "type[Oc20Predictor]":
    from mlhpc.benchmarks.oc20.prediction import Oc20Predictor

    return Oc20Predictor


def _translator() -> "Translator":
    from mlhpc.benchmarks.oc20.translation import TRANSLATOR

    return TRANSLATOR


OC20 = Description(
    name="oc20",
    summary="DimeNet++ predicts the forces on the atoms of a catalyst's surface",
    rules=rules.OFFICIAL["oc20"],
    settings=Oc20Settings,
    presets=configs.FOLDER / "oc20",
    batch_size=8,
    tunable=("lr_initial", "warmup_steps", "warmup_factor", "lr_milestones", "lr_gamma"),
    data_format=_data_format,
    benchmark=_benchmark,
    translator=_translator,
    converter=_converter,
    predictor=_predictor,
    downloads=(
        Download(
            "lmdb",
            "2,000,000 and 999,866 frames as ready LMDBs, which submitters use",
            globus="7008326a-def1-11eb-9b4d-47c0f9282fb8",
            page="https://portal.nersc.gov/project/dasrepo/mlperf-oc20/",
        ),
        Download("official", "2,000,000 and 999,866 raw frames, 5.1 GB", _META, (_TRAIN, _VALIDATION), raw=True),
        Download("200k", "200,000 and 999,866 raw frames, 2.0 GB", _META, (_TRIAL, _VALIDATION), raw=True),
    ),
    rates=Rates({"h100": 375}, batch_size=8),
)
