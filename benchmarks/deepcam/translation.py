"""DeepCAM's reference flags, and its MLLOG records, as settings."""

import re
from collections.abc import Sequence

from mlhpc.core.translate.argv import by_name, read_flags, refuse_words
from mlhpc.core.translate.from_log import Log, borrow, warn_of_unlogged
from mlhpc.core.translate.tables import (
    LAUNCHING,
    OWN,
    Given,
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

_SEED = 333
_EPS = 1e-6
_SCHEDULE_KEYS = {"multistep": ("milestones", "decay_rate"), "cosine_annealing": ("t_max", "eta_min")}
_NO_WARMUP = NoEffect("there are no warm-up steps")
_UNUSED = NoEffect("the reference ignores it too")

FLAGS: dict[str, Rule] = {
    "--local_batch_size N": To("batch_size"),
    "--gradient_accumulation_frequency N": To("hparams.gradient_accumulation_frequency"),
    "--batchnorm_group_size N": To("hparams.batchnorm_group_size"),
    "--seed N": To("seed"),
    "--optimizer NAME": To("hparams.optimizer"),
    "--start_lr RATE": To("hparams.start_lr"),
    "--optimizer_betas A B": To("hparams.optimizer_betas"),
    "--weight_decay X": To("hparams.weight_decay"),
    "--lr_schedule PAIRS": OWN,
    "--lr_warmup_steps N": OWN,
    "--lr_warmup_factor X": OWN,
    "--max_epochs N": To("max_epochs"),
    "--target_iou X": To("target"),
    "--channels N...": To("hparams.channels"),
    "--data_dir_prefix DIR": To("data.dir"),
    "--output_dir DIR": OWN,
    "--run_tag NAME": OWN,
    "--logging_frequency N": To("log_every"),
    "--save_frequency N": OWN,
    "--model_prefix NAME": NoEffect("a run's checkpoint is checkpoint.pt in its folder"),
    "--checkpoint FILE": OWN,
    "--wireup_method NAME": LAUNCHING,
    "--max_inter_threads N": OWN,
    "--wandb_certdir DIR": _UNUSED,
    "--resume_logging": _UNUSED,
    "--adam_eps X": NoEffect(f"only the reference's example scripts have it; eps is {_EPS}, as in the reference"),
}

_FIXED = "the rules fix it, and so does mlhpc"
RECORDS: dict[str, Rule] = {
    "batchnorm_group_size": To("hparams.batchnorm_group_size"),
    "opt_name": OWN,
    "opt_lr": To("hparams.start_lr"),
    "opt_betas": To("hparams.optimizer_betas"),
    "opt_weight_decay": To("hparams.weight_decay"),
    "opt_eps": Only((_EPS,), _FIXED),
    "opt_bias_correction": Only((True,), _FIXED),
    "opt_grad_averaging": Only((True,), _FIXED),
    "opt_max_grad_norm": Only((1.0,), _FIXED),
    "opt_amsgrad": Only((False,), "AMSGrad is not offered"),
    "opt_step": NoEffect("it is the optimiser's counter"),
    "scheduler_type": To("hparams.lr_schedule.type"),
    **{f"scheduler_{key}": To(f"hparams.lr_schedule.{key}") for keys in _SCHEDULE_KEYS.values() for key in keys},
    "scheduler_lr_warmup_steps": To("hparams.lr_warmup_steps"),
    "scheduler_lr_warmup_factor": To("hparams.lr_warmup_factor"),
}


def _schedule(translation: Translation) -> None:
    if is_among(translation.value("--lr_warmup_steps", 0), 0):
        translation.ignore("--lr_warmup_factor", _NO_WARMUP.reason)
    warmup = [name for name in ("--lr_warmup_steps", "--lr_warmup_factor") if name in translation.given]
    if "--lr_schedule" not in translation.given:
        translation.no_effect |= dict.fromkeys(warmup, "as in the reference, there is no warm-up without --lr_schedule")
        return
    for name in warmup:
        translation.apply(name, To(f"hparams.{name.removeprefix('--')}"))
    translation.values["submission.division"] = "closed"  # as the reference logs; it demands a schedule

    pairs, known = {}, ["type", *(key for keys in _SCHEDULE_KEYS.values() for key in keys)]
    for pair in translation.value("--lr_schedule").split(","):
        key, equals, value = (part.strip(" \"'") for part in pair.partition("="))
        if not equals:
            example = 'type=multistep,milestones="4096 8192",decay_rate=0.1'
            translation.refuse("--lr_schedule", f"{pair!r} is not KEY=VALUE; write it as {example}")
        elif key not in known:
            translation.refuse("--lr_schedule", f"it has no key {key!r}; {suggest(key, known)}")
        else:
            pairs[key] = value
    for key, value in pairs.items():
        if key == "type" or key in _SCHEDULE_KEYS.get(pairs.get("type", "").lower(), known):
            translation.set(f"hparams.lr_schedule.{key}", value, "--lr_schedule")
        else:
            translation.no_effect[f"--lr_schedule {key}"] = f"a {pairs['type']} schedule does not read it"


def _outputs(translation: Translation) -> None:
    # The reference's runs share an output_dir and differ in their tag; here each has a folder.
    folder, tag = translation.value("--output_dir"), translation.value("--run_tag")
    if folder or tag:
        translation.set("out", f"{folder or 'runs'}/{tag or ''}", "--output_dir")
    every = translation.value("--save_frequency", "0")
    if re.fullmatch(r"[+-]?[0-9]{1,9}", every):
        translation.values["checkpoint.every"] = int(every) if int(every) > 0 else "never"
    else:
        translation.refuse("--save_frequency", f"it must be a whole number of epochs, not {every!r}")
    if translation.value("--checkpoint"):
        translation.apply("--checkpoint", To("weights"))
        translation.warnings.append("--checkpoint gives the weights only: optimiser, schedule and epochs start afresh")


def _command(translation: Translation, words: Sequence[str]) -> None:
    refuse_words(translation, read_flags(translation, words, FLAGS), FLAGS)
    translation.values["seed"] = _SEED
    apply_tables(translation, by_name(FLAGS))
    _schedule(translation)
    _outputs(translation)
    if "--max_inter_threads" in translation.given:
        translation.apply("--max_inter_threads", To("data.workers"))
        if "data.workers" in (values := translation.values):
            values["data.workers"] = min(values["data.workers"], values.get("batch_size", 1))
    translation.values["precision"] = "fp32"


def _log(translation: Translation, log: Log) -> None:
    log.require("global_batch_size", "opt_name", "opt_lr")
    # The logged batch leaves accumulation out.
    per_step, accumulation = log.number("global_batch_size"), log.number("gradient_accumulation_frequency", 1)
    idle = {"scheduler_lr_warmup_factor": _NO_WARMUP} if is_among(log.get("scheduler_lr_warmup_steps"), 0) else {}
    borrow(translation, log, RECORDS | idle, per_step * accumulation)
    warn_of_unlogged(translation, log, RECORDS, ("opt_betas", "opt_weight_decay", "batchnorm_group_size"))
    name, source = translation.given["opt_name"]
    translation.given["opt_name"] = Given(re.sub(r"(?i)^\w+?(?=(lamb|adamw?)$)", "", str(name)), source)  # FusedLAMB
    translation.apply("opt_name", To("hparams.optimizer"))
    # Batch norm sees one step of one rank, so that is kept too. A throughput log may count the whole job's ranks.
    size = per_step / log.number("number_of_ranks", 2 * per_step)
    if size.is_integer():
        translation.values["batch_size"] = int(size)
    else:
        translation.warnings.append("the log does not show its batch per rank, which batch norm spans; set batch_size")
        if accumulation != 1:
            translation.set("hparams.gradient_accumulation_frequency", accumulation, str(log.path))


TRANSLATOR = Translator(_command, _log)
