"""What has been published for a benchmark: its data sets, and the rates that accelerators reach on it."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Archive:
    name: str
    size: float  # in bytes, roughly; used where the server states none
    into: str = ""  # the folder under the data root that gets its content
    md5: str | None = None
    growth: float = 1.0  # unpacked over packed


@dataclass(frozen=True)
class Download:
    name: str  # for `mlhpc data download --set`
    summary: str
    base_url: str | None = None
    archives: tuple[Archive, ...] = ()
    globus: str | None = None  # a collection
    raw: bool = False
    inner_folder: str = ""  # where a Globus transfer puts the data's root, under its destination
    page: str | None = None  # a web page that offers the same files, to be fetched by hand


@dataclass(frozen=True, eq=False)
class Rates:
    """Samples per second of one accelerator, by its name. The first name is the default."""

    training: dict[str, float]  # the best among MLPerf HPC's results
    batch_size: int  # at which `mlhpc feed` emulates an accelerator
    storage: dict[str, float] = field(default_factory=dict)  # what MLPerf Storage emulates, if it has the workload
    utilisation: float | None = None  # that MLPerf Storage demands
