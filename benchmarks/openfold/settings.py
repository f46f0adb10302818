"""OpenFold's settings, and which of them deviate from the reference."""

import datetime
from dataclasses import InitVar, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from mlhpc.core.config import schema, settings
from mlhpc.core.config.schema import setting
from mlhpc.errors import InputError

TUNABLE = ("base_lr", "warmup_lr_init", "warmup_lr_iters")
# The parts of the data set: the setting that names each one alone, and its place under the root.
DATA_PARTS = {
    "chains_file": "pdb_mmcif/processed/chains.csv",
    "obsolete_file": "pdb_mmcif/processed/obsolete.dat",
    "dicts_dir": "pdb_mmcif/processed/dicts",
    "alignments_dir": "open_protein_set/processed/pdb_alignments",
}
_CAMEO_TARGETS = 183
_DATES = ("train_max_pdb_release_date", "val_min_cameo_submission_date", "val_max_cameo_submission_date")


def _size(default: int, text: str, at_least: int = 1) -> Any:
    return setting(default, text, at_least=at_least, shapes_model=True)


def _probability(default: float, text: str) -> Any:
    return setting(default, text, at_least=0, at_most=1)


@dataclass
class OpenFoldGenerate(settings.Generate):
    OFFICIAL_SIZE: ClassVar[dict[str, int]] = {"residues": 384, "rows": 10_000, "templates": 4}

    residues: int = setting(24, "residues of the longest generated chain", at_least=15, at_most=700)
    rows: int = setting(12, "rows of a generated alignment", at_least=1, at_most=100_000)
    templates: float = setting(0.5, "templates of a generated chain, on average", at_least=0, at_most=20)

    def __post_init__(self) -> None:
        if self.validation > _CAMEO_TARGETS:
            raise InputError(
                f"data.generate.validation must be at most {_CAMEO_TARGETS}, the number of CAMEO's targets, "
                f"not {self.validation}"
            )

    @property
    def sample_bytes(self) -> int:
        return round(self.rows * (self.residues + 16) + 120 * self.residues * (1 + self.templates))


@dataclass
class OpenFoldHparams(settings.Hyperparameters):
    base_lr: float = setting(0.001, "the learning rate after warm-up", at_least=0)
    warmup_lr_init: float = setting(1e-5, "the rate of the first update of the warm-up", at_least=0)
    warmup_lr_iters: int = setting(0, "updates of linear warm-up", at_least=0)
    val_every_iters: int = setting(40, "updates between validations, which make one epoch", at_least=1)

    train_max_pdb_release_date: str = setting("2021-09-16", "the last release date of a training chain")
    val_min_cameo_submission_date: str = setting("2021-09-17", "the first date of a validation target")
    val_max_cameo_submission_date: str = setting("2021-12-11", "the last date of a validation target")
    val_max_sequence_length: int = setting(700, "residues in the longest validation chain", at_least=1)

    train_sequence_crop_size: int = setting(256, "residues that training cuts from a chain", at_least=1)
    max_msa_clusters: int = setting(124, "alignment rows that become cluster centres", at_least=1)
    max_extra_msa: int = setting(1024, "further alignment rows, for the extra stack", at_least=0)
    max_templates: int = setting(4, "templates per chain", at_least=0)
    subsample_templates: bool = setting(True, "train on a random number of the templates found")
    masked_msa_replace_fraction: float = _probability(0.15, "share of the centres' cells that are redrawn and scored")
    masked_msa_uniform_prob: float = _probability(0.1, "chance that such a cell gets any amino acid")
    masked_msa_profile_prob: float = _probability(0.1, "chance that it gets one from its column's profile")
    masked_msa_same_prob: float = _probability(0.1, "chance that it stays; otherwise it gets the mask token")
    use_clamped_fape_probability: float = _probability(0.9, "chance that a sample's backbone error is capped")
    num_recycling_iters: int = setting(3, "passes of the network after the first", at_least=0, at_most=100)
    random_recycling: bool = setting(True, "train with 0 to num_recycling_iters of them, and not always with all")
    dropout: bool = setting(True, "train with dropout")

    c_m: int = _size(256, "width of the alignment representation")
    c_z: int = _size(128, "width of the pair representation")
    c_s: int = _size(384, "width of the single representation")
    c_t: int = _size(64, "width of a template's pair representation")
    c_e: int = _size(64, "width of the extra rows")
    evoformer_blocks: int = _size(48, "blocks of the Evoformer", at_least=0)
    extra_msa_blocks: int = _size(4, "blocks of the extra stack", at_least=0)
    template_blocks: int = _size(2, "blocks of the template stack", at_least=0)
    structure_blocks: int = _size(8, "rounds of the structure module, which share their weights")
    msa_heads: int = _size(8, "heads of the attention over rows and columns")
    msa_head_dim: int = _size(32, "width of such a head in the Evoformer")
    extra_msa_head_dim: int = _size(8, "width of such a head in the extra stack")
    pair_heads: int = _size(4, "heads of the triangle attention, and of the attention over templates")
    pair_head_dim: int = _size(32, "width of such a head on the pair representation")
    template_head_dim: int = _size(16, "width of such a head on templates")
    outer_dim: int = _size(32, "width of each factor of the outer product")
    ipa_heads: int = _size(12, "heads of the invariant point attention")
    ipa_head_dim: int = _size(16, "width of such a head")
    ipa_qk_points: int = _size(4, "its query and key points")
    ipa_v_points: int = _size(8, "its value points")
    angle_dim: int = _size(128, "width of the layers that predict torsion angles")
    plddt_dim: int = _size(128, "width of the layers that predict confidence")

    def __post_init__(self) -> None:
        for name in _DATES:
            text = getattr(self, name)
            try:
                setattr(self, name, datetime.date.fromisoformat(text).isoformat())
            except ValueError:
                raise InputError(f"hparams.{name} must be a date such as 2021-09-16, not {text!r}") from None
        chances = self.masked_msa_uniform_prob + self.masked_msa_profile_prob + self.masked_msa_same_prob
        if chances > 1 + 1e-9:
            raise InputError(
                "hparams.masked_msa_uniform_prob, masked_msa_profile_prob and masked_msa_same_prob "
                f"must add up to at most 1, not {chances:g}"
            )


@dataclass
class OpenFoldData(settings.DataSettings):
    generate: OpenFoldGenerate = field(default_factory=OpenFoldGenerate)
    chains_file: Path | None = setting(None, "chains.csv, where it is not under data.dir")
    obsolete_file: Path | None = setting(None, "obsolete.dat, where it is not under data.dir")
    dicts_dir: Path | None = setting(None, "folder of the structure files, where it is not under data.dir")
    alignments_dir: Path | None = setting(None, "folder of super.index and its databases, if not under data.dir")
    use_only_pdb_chain_ids: list[str] = setting([], "narrow both splits to these chains, such as 1abc_A")
    filter_by_alignments: bool = setting(False, "leave out the chains that the alignments' index lacks")
    # Not a setting: the run's hyperparameters, since a data format is given only this section.
    if TYPE_CHECKING:  # which does not let an InitVar be kept as an attribute
        hparams: OpenFoldHparams = field(default_factory=OpenFoldHparams)
    else:
        hparams: InitVar[OpenFoldHparams] = None

        def __post_init__(self, hparams: OpenFoldHparams | None) -> None:
            self.hparams = hparams or OpenFoldHparams()

    @property
    def given(self) -> bool:
        return self.dir is not None or any(getattr(self, key) for key in DATA_PARTS)


@dataclass
class OpenFoldSettings(settings.Settings):
    GPU_DEFAULTS: ClassVar[settings.GpuDefaults] = settings.GpuDefaults("bf16", batch_size=1, eval_batch_size=1)
    WITH_WEIGHTS: ClassVar[tuple[str, ...]] = (
        *("train_sequence_crop_size", "max_msa_clusters", "max_extra_msa", "max_templates", "num_recycling_iters"),
        *(f"masked_msa_{name}" for name in ("replace_fraction", "uniform_prob", "profile_prob", "same_prob")),
    )

    recompute: float | None = setting(
        None,
        "share of the blocks that the backward pass computes anew; by default as few as memory allows",
        at_least=0,
        at_most=1,
    )
    data: OpenFoldData = field(default_factory=OpenFoldData)
    hparams: OpenFoldHparams = field(default_factory=OpenFoldHparams)

    def __post_init__(self) -> None:
        self.data.hparams = self.hparams

    def review(self, batching: settings.Batching) -> list[str]:
        if self.weights is None and self.data.given and not self.model_deviations():
            return [
                "the network starts from fresh weights, but the official target presumes the published checkpoint; "
                "name that file with weights="
            ]
        return []

    def model_deviations(self) -> list[str]:
        changed = [name for name, _ in schema.changed_model(self.hparams)]
        if len(changed) > 3:
            return [f"hparams.{changed[0]} and {len(changed) - 1} more sizes are not the reference's"]
        return [f"hparams.{name} is not the reference's {usual}" for name, usual in schema.changed_model(self.hparams)]

    def closed_deviations(self) -> list[str]:
        free = {"gradient_accumulation_frequency", *TUNABLE, *dict(schema.changed_model(self.hparams))}
        fixed = [name for name in vars(self.hparams) if name not in free]
        return [f"fixes hparams.{name} at {usual}" for name, usual in schema.changed(self.hparams, *fixed)]
