"""The settings that choose OpenFold's chains and shape their features. Needs no torch."""

import datetime
from dataclasses import InitVar, dataclass, field
from typing import ClassVar

from mlhpc.core.config import settings
from mlhpc.core.config.published import Download
from mlhpc.core.config.schema import setting
from mlhpc.errors import InputError

DOWNLOADS = (
    Download(
        "official",
        "the processed structures and alignments and the starting checkpoint, 617 GiB",
        globus="6b83c9b6-c9dc-11ed-9622-4b6fcc022e5a",
        page="https://portal.nersc.gov/cfs/m4291/openfold/",
    ),
)
_DATES = ("train_max_pdb_release_date", "val_min_cameo_submission_date", "val_max_cameo_submission_date")


@dataclass
class DataHyperparameters(settings.Hyperparameters):
    """The hyperparameters that the data depends on, under the reference's names."""

    train_max_pdb_release_date: str = setting("2021-09-16", "train on chains released by this day")
    val_min_cameo_submission_date: str = setting("2021-09-17", "validate on CAMEO's targets from this day on")
    val_max_cameo_submission_date: str = setting("2021-12-11", "and up to this day")
    val_max_sequence_length: int = setting(700, "residues of the longest validation chain", at_least=1)
    train_sequence_crop_size: int = setting(256, "residues of a training sample", at_least=1)
    num_recycling_iters: int = setting(3, "passes of the network after the first", at_least=0, shapes_model=True)
    max_msa_clusters: int = setting(124, "alignment rows that are cluster centres", at_least=1, shapes_model=True)
    max_extra_msa: int = setting(1024, "further alignment rows", at_least=0, shapes_model=True)
    max_templates: int = setting(4, "structural templates of a chain", at_least=0, shapes_model=True)
    subsample_templates: bool = setting(True, "train on a random subset of a chain's templates")
    masked_msa_replace_fraction: float = setting(
        0.15, "the share of the centres' cells that are redrawn and scored", at_least=0, at_most=1
    )
    masked_msa_uniform_prob: float = setting(0.1, "such a cell gets any of the 20 letters", at_least=0, at_most=1)
    masked_msa_profile_prob: float = setting(0.1, "or one from its column's profile", at_least=0, at_most=1)
    masked_msa_same_prob: float = setting(0.1, "or keeps its letter; otherwise it is masked", at_least=0, at_most=1)
    use_clamped_fape_probability: float = setting(
        0.9, "the share of training samples whose backbone error is capped", at_least=0, at_most=1
    )

    def __post_init__(self) -> None:
        for name in _DATES:
            text = getattr(self, name)
            try:
                setattr(self, name, datetime.date.fromisoformat(text).isoformat())
            except ValueError:
                raise InputError(f"hparams.{name} must be a date such as 2021-09-16, not {text!r}") from None
        if self.masked_msa_uniform_prob + self.masked_msa_profile_prob + self.masked_msa_same_prob > 1 + 1e-9:
            raise InputError(
                "hparams.masked_msa_uniform_prob, masked_msa_profile_prob and masked_msa_same_prob add up to more "
                "than 1; lower one of them"
            )


@dataclass
class Generate(settings.Generate):
    OFFICIAL_SIZE: ClassVar[dict[str, int]] = {"residues": 384, "rows": 10_000, "templates": 4}

    validation: int = setting(16, "validation chains to generate; CAMEO has 183 names", at_least=1, at_most=183)
    residues: int = setting(24, "of the longest generated chain; the shortest has two thirds", at_least=15, at_most=700)
    rows: int = setting(12, "rows of a generated alignment", at_least=1, at_most=100_000)
    templates: float = setting(0.5, "templates of a generated chain, on average", at_least=0, at_most=20)

    @property
    def sample_bytes(self) -> int:
        return round(self.rows * (self.residues + 16) + 120 * self.residues * (1 + self.templates))


@dataclass
class DataSettings(settings.DataSettings):
    generate: Generate = field(default_factory=Generate)
    use_only_pdb_chain_ids: list[str] = setting([], "narrow both splits to these chains, such as 1abc_A")
    filter_by_alignments: bool = setting(False, "leave out the chains that the alignments' index lacks")
    # Not a setting of its own: the run's `hparams`, since a data format is given only this section.
    hparams: InitVar[DataHyperparameters | None] = None

    def __post_init__(self, hparams: DataHyperparameters | None) -> None:
        self.hparams = hparams or DataHyperparameters()
