"""OpenFold's reference flags, and its MLLOG records, as settings.

The reference counts iterations, each one batch per rank. Our counts are updates, so under accumulation they differ.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mlhpc.benchmarks.openfold.settings import DATA_PARTS, OpenFoldHparams
from mlhpc.core.translate.argv import by_name, read_flags, refuse_words
from mlhpc.core.translate.from_log import Log, borrow
from mlhpc.core.translate.tables import (
    LAUNCHING,
    OWN,
    NoEffect,
    Only,
    Rule,
    To,
    Translation,
    Translator,
    apply_tables,
    is_among,
)
from mlhpc.errors import suggest
from mlhpc.formats.mllog import EFFECTIVE_BATCH_RECORD
from mlhpc.utils.text import counted

_USUAL = OpenFoldHparams()
_SEED, _ITERATIONS = 1234567890, 2000
_PRECISIONS = {"tf32": "fp32", "fp32": "fp32", "bf16": "bf16", "fp16": "fp16", "amp": "fp16"}
_PATHS = {
    "--pdb_mmcif_chains_filepath": "chains_file",
    "--pdb_obsolete_filepath": "obsolete_file",
    "--pdb_mmcif_dicts_dirpath": "dicts_dir",
    "--pdb_alignments_dirpath": "alignments_dir",
}
_SELECTION = (
    "train_max_pdb_release_date",
    "val_min_cameo_submission_date",
    "val_max_cameo_submission_date",
    "val_max_sequence_length",
)
_IN_ORDER = NoEffect("batches always come in the order in which they were drawn")
_INSTANCES = NoEffect("`mlhpc launch throughput` starts the instances of a throughput run")

FLAGS: dict[str, Rule] = {
    "--training_dirpath DIR": To("out"),
    **{f"{flag} PATH": OWN for flag in _PATHS},
    "--initialize_parameters_from FILE": To("weights"),
    **{f"--{name} VALUE": To(f"hparams.{name}") for name in _SELECTION},
    "--use_only_pdb_chain_ids ID...": To("data.use_only_pdb_chain_ids"),
    "--filter_by_alignments": To("data.filter_by_alignments"),
    "--target_avg_lddt_ca_value X": To("target"),
    "--local_batch_size N": To("batch_size"),
    "--gradient_accumulation_iters N": To("hparams.gradient_accumulation_frequency"),
    "--base_lr RATE": To("hparams.base_lr"),
    "--warmup_lr_init RATE": To("hparams.warmup_lr_init"),
    "--warmup_lr_iters N": To("hparams.warmup_lr_iters"),
    "--val_every_iters N": To("hparams.val_every_iters"),
    "--num_train_iters N": OWN,
    "--seed N": To("seed"),
    "--precision NAME": OWN,
    "--initial_training_dataloader_type NAME": _IN_ORDER,
    "--num_train_dataloader_workers N": To("data.workers"),
    "--num_val_dataloader_workers N": NoEffect("the training workers load the validation chains too"),
    "--distributed": LAUNCHING,
    "--log_every_iters N": OWN,
    "--save_process_logs": NoEffect("a run's figures are in its metrics.jsonl and its MLLOG"),
    "--checkpoint_every_iters N": OWN,
    "--keep_last_checkpoints N": OWN,
    "--keep_best_checkpoints N": OWN,
    "--keep_val_checkpoints": OWN,
    "--mlperf_benchmark_type NAME": _INSTANCES,
    "--mlperf_throughput_num_instances N": _INSTANCES,
}

_FIXED: dict[str, Any] = {
    "opt_name": "Adam",
    "opt_adam_beta_1": 0.9,
    "opt_adam_beta_2": 0.999,
    "opt_adam_epsilon": 1e-6,
    "opt_weight_decay": 0.0,
    "opt_amsgrad": False,
    "opt_gradient_clipping": True,
    "opt_gradient_clip_norm": 0.1,
    "swa_enabled": True,
    "swa_decay_rate": 0.9,
    "fape_loss_weight": 1.0,
    "fape_loss_backbone_weight": 0.5,
    "fape_loss_sidechain_weight": 0.5,
    "supervised_chi_loss_weight": 1.0,
    "distogram_loss_weight": 0.3,
    "masked_msa_loss_weight": 2.0,
    "plddt_loss_weight": 0.01,
}
_SIZES = ("train_sequence_crop_size", "num_recycling_iters", "max_msa_clusters", "max_extra_msa", "max_templates")
RECORDS: dict[str, Rule] = {
    "opt_base_learning_rate": To("hparams.base_lr"),
    "opt_learning_rate_warmup_init": To("hparams.warmup_lr_init"),
    "opt_learning_rate_warmup_steps": To("hparams.warmup_lr_iters"),
    "initial_training_dataloader_type": _IN_ORDER,
    **{name: To(f"hparams.{name}") for name in ("val_every_iters", *_SELECTION, *_SIZES)},
    **{key: Only((value,), "the rules fix it") for key, value in _FIXED.items()},
}


def _hparam(translation: Translation, name: str) -> Any:
    return translation.values.get(f"hparams.{name}", getattr(_USUAL, name))


def _integer(translation: Translation, flag: str, default: int) -> int:
    try:
        return int(translation.value(flag, default))
    except ValueError:
        translation.refuse(flag, f"it must be a whole number, not {translation.value(flag)!r}")
        return default


def _warmup_in_updates(translation: Translation, accumulation: int) -> None:
    """The reference's update k takes the rate of iteration k times the accumulation, so it starts further up."""
    peak, start, iterations = (_hparam(translation, name) for name in ("base_lr", "warmup_lr_init", "warmup_lr_iters"))
    if accumulation == 1 or not iterations:
        return
    whole, rest = divmod(iterations, accumulation)
    updates = whole + (whole > 1 and 2 * rest >= accumulation)
    translation.values["hparams.warmup_lr_iters"] = updates
    if not updates:
        return
    slope = (peak - start) / (iterations - 1)
    first = translation.values["hparams.warmup_lr_init"] = float(f"{start + slope * (accumulation - 1):.12g}")
    if rest and whole > 1 and slope:
        gap = abs(first + (peak - first) * (whole - 1) / (updates - 1) - (start + slope * (whole * accumulation - 1)))
        translation.warnings.append(
            f"a warm-up of {iterations} iterations is no whole number of updates of {accumulation}, so it is not "
            f"exact: it takes {updates} updates, and its rate is off by up to {gap:.2g}"
        )


def _period_in_updates(translation: Translation, accumulation: int) -> int:
    """Set the validation period, and return it in iterations."""
    iterations = _hparam(translation, "val_every_iters")
    updates = translation.values["hparams.val_every_iters"] = max(1, round(iterations / accumulation))
    if updates * accumulation != iterations:
        translation.warnings.append(
            f"validating every {iterations} iterations is no whole number of updates of {accumulation}, so it is not "
            f"exact: it happens every {counted(updates, 'update')}"
        )
    if accumulation > 1 and updates != _USUAL.val_every_iters:
        translation.warnings.append(
            f"under accumulation the reference validates every {counted(updates, 'update')}, and so does this file; "
            f"the closed division wants hparams.val_every_iters={_USUAL.val_every_iters}, which counts updates here"
        )
    return updates * accumulation


def _length(translation: Translation, accumulation: int, period: int) -> None:
    iterations = _integer(translation, "--num_train_iters", _ITERATIONS)
    steps = iterations - iterations % accumulation  # the rest make no update
    if steps < 1:
        translation.refuse("--num_train_iters", f"{iterations} iterations make no update")
        return
    translation.values["max_epochs"] = -(-steps // period)
    if steps % period:
        translation.values["max_steps"] = steps
        translation.warnings.append(
            f"{steps} iterations end within an epoch, so max_steps is set; that makes the run unofficial, and "
            "validates once more than the reference"
        )


def _checkpoints(translation: Translation, period: int) -> None:
    flags = ("--checkpoint_every_iters", "--keep_last_checkpoints", "--keep_best_checkpoints")
    every, last, best = (_integer(translation, flag, 0) for flag in flags)
    keeps_all = "--keep_val_checkpoints" in translation.given
    translation.values["checkpoint.every"] = 1 if keeps_all else "never"
    if every <= 0 or last <= 0 or keeps_all:
        for flag in flags[:2]:
            translation.ignore(flag, "it needs both, and a checkpoint at each validation would cover them")
    else:
        translation.values["checkpoint.every"] = max(1, round(every / period))
        if every % period:
            translation.warnings.append(f"{flags[0]} is rounded to whole validation periods of {period} iterations")
    if best > 0:
        translation.values["checkpoint.best"] = True
    if keeps_all or last > 1 or best > 1:
        translation.warnings.append("a run keeps only its latest checkpoint, and with checkpoint.best its best weights")


def _data_paths(translation: Translation) -> None:
    """Name the root if all four paths lie under one as published, and otherwise each path."""
    for flag, key in _PATHS.items():
        if flag in translation.given:
            translation.apply(flag, To(f"data.{key}"))
    paths = {key: translation.values.get(f"data.{key}", "") for key in DATA_PARTS}
    root = Path(paths["chains_file"]).parent.parent.parent
    if all(Path(path) == root / DATA_PARTS[key] for key, path in paths.items()):
        for key in paths:
            del translation.values[f"data.{key}"]
        translation.values["data.dir"] = str(root)
    elif any(paths.values()):
        for flag in (flag for flag in _PATHS if flag not in translation.given):
            translation.warnings.append(f"{flag} is not given; set data.{_PATHS[flag]}, or data.dir")


def _precision(translation: Translation) -> None:
    name = translation.value("--precision", "tf32")
    if name not in _PRECISIONS:
        translation.refuse("--precision", f"it cannot be {name!r}; {suggest(name, _PRECISIONS)}")
        return
    translation.values |= {"precision": _PRECISIONS[name], "gpu.tf32": name == "tf32"}


def _command(translation: Translation, words: Sequence[str]) -> None:
    refuse_words(translation, read_flags(translation, words, FLAGS), FLAGS)
    translation.values["seed"] = _SEED
    if is_among(translation.value("--warmup_lr_iters", 0), 0):
        translation.ignore("--warmup_lr_init", "there are no warm-up iterations")
    apply_tables(translation, by_name(FLAGS))
    _data_paths(translation)
    _precision(translation)
    accumulation = _hparam(translation, "gradient_accumulation_frequency") or 1
    _warmup_in_updates(translation, accumulation)
    period = _period_in_updates(translation, accumulation)
    _length(translation, accumulation, period)
    _checkpoints(translation, period)
    if "--log_every_iters" in translation.given:
        translation.values["log_every"] = max(0, _integer(translation, "--log_every_iters", 0))
    if "weights" not in translation.values:
        translation.values |= {"submission.division": "open", "weights": None}
        translation.warnings.append("without --initialize_parameters_from, the run belongs to the open division")


def _log(translation: Translation, log: Log) -> None:
    log.require("global_batch_size", "opt_base_learning_rate")
    # Our logs count updates. The reference's leave accumulation out of the batch, and count iterations.
    accumulation = 1 if EFFECTIVE_BATCH_RECORD in log.keys else round(log.number("gradient_accumulation_steps", 1)) or 1
    borrow(translation, log, RECORDS, log.number("global_batch_size") * accumulation)
    _warmup_in_updates(translation, accumulation)
    if accumulation > 1:
        iterations = _hparam(translation, "val_every_iters")
        translation.warnings.append(
            f"the logged run accumulated {accumulation} iterations, so its true batch is {accumulation} times the "
            f"logged one. It validated every {iterations / accumulation:g} updates, and this file does every "
            f"{iterations}, as the closed division wants"
        )


TRANSLATOR = Translator(_command, _log)
