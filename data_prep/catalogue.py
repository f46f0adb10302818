"""Where the data sets are published."""

from dataclasses import dataclass

_NERSC = "https://portal.nersc.gov/project/dasrepo/cosmoflow-benchmark/"
_META = "https://dl.fbaipublicfiles.com/opencatalystproject/data/"
_GB = 10**9


@dataclass(frozen=True)
class Archive:
    name: str
    size: float  # in bytes, roughly; used where the server states none
    into: str = ""  # the folder under the data root that gets its content
    md5: str | None = None
    growth: float = 1.0  # unpacked over packed


@dataclass(frozen=True)
class DataSet:
    summary: str
    base_url: str | None = None
    archives: tuple[Archive, ...] = ()
    globus: str | None = None  # a collection
    raw: bool = False


_OC20_VALIDATION = Archive("s2ef_val_id.tar", 1.7 * _GB, "val", "f57f7f5c1302637940f2cc858e789410")
SETS = {
    "cosmoflow": {
        "official": DataSet(
            "524,288 and 65,536 samples, 1.7 TB",
            _NERSC,
            (Archive("cosmoUniverse_2019_05_4parE_tf_v2.tar", 1700 * _GB),),
            "31647fba-a006-4322-ad3e-9a4f124db422",
        ),
        "mini": DataSet(
            "1,024 and 1,024 samples, 6 GB", _NERSC, (Archive("cosmoUniverse_2019_05_4parE_tf_v2_mini.tar", 6 * _GB),)
        ),
        "small": DataSet(
            "32 and 32 samples, 179 MB",
            _NERSC,
            (Archive("cosmoUniverse_2019_05_4parE_tf_small.tgz", 0.179 * _GB, growth=6.1),),
        ),
    },
    "deepcam": {
        "official": DataSet("121,266 and 15,158 samples, 8.8 TiB", globus="0b226e2c-4de0-11ea-971a-021304b0cca7"),
    },
    "oc20": {
        "official": DataSet(
            "2,000,000 and 999,866 raw frames, 5.1 GB",
            _META,
            (Archive("s2ef_train_2M.tar", 3.4 * _GB, "train", "863bc983245ffc0285305a1850e19cf7"), _OC20_VALIDATION),
            raw=True,
        ),
        "200k": DataSet(
            "200,000 and 999,866 raw frames, 2.0 GB",
            _META,
            (
                Archive("s2ef_train_200K.tar", 0.344 * _GB, "train", "f8d0909c2623a393148435dede7d3a46"),
                _OC20_VALIDATION,
            ),
            raw=True,
        ),
    },
}
