"""OpenCatalyst's reference flags, YAML keys and MLLOG records as settings."""

import ast
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mlhpc.benchmarks.oc20.settings import CUTOFF, Oc20Hparams
from mlhpc.core.config import yaml_text
from mlhpc.core.translate.argv import add_keys, by_name, flattened, keys_of_file, read_flags, refuse_words
from mlhpc.core.translate.from_log import Log, borrow
from mlhpc.core.translate.tables import (
    LAUNCHING,
    OWN,
    REPORTING,
    Given,
    NoEffect,
    Only,
    Rule,
    To,
    Translation,
    Translator,
    apply_tables,
    is_among,
    set_identity,
    warn_of_assumed,
)
from mlhpc.errors import InputError

_MAX_FILES = 100
_SUBMITTING = NoEffect("`mlhpc launch` submits jobs, by a site file")
_COUNTED = NoEffect("the logged nodes and accelerators are counted")
_DESCRIBING = NoEffect("it only describes the task")
_FIXED_MODEL = "the rules fix the network, and so does mlhpc"
_USUAL_ADAMW = "AdamW has torch's defaults here"
_ONLY_ADAMW = Only(("AdamW", "FusedAdam"), "AdamW is the only optimiser here")

FLAGS: dict[str, Rule] = {
    "--mode NAME": Only(("train", "validate"), "mlhpc only trains and validates"),
    "--config-yml FILE": OWN,
    "--seed N": To("seed"),
    "--amp": OWN,
    "--cpu": OWN,
    "--checkpoint FILE": OWN,
    "--run-dir DIR": OWN,
    "--identifier NAME": OWN,
    "--distributed": LAUNCHING,
    "--distributed-backend NAME": LAUNCHING,
    "--distributed-port N": LAUNCHING,
    "--local_rank N": LAUNCHING,
    "--summit": LAUNCHING,
    "--submit": _SUBMITTING,
    "--num-gpus N": LAUNCHING,
    "--num-nodes N": LAUNCHING,
    "--num-workers N": _SUBMITTING,
    "--slurm-partition NAME": _SUBMITTING,
    "--slurm-mem N": _SUBMITTING,
    "--slurm-timeout N": _SUBMITTING,
    "--print-every N": REPORTING,
    "--debug": REPORTING,
    "--vis": REPORTING,
    "--logdir DIR": REPORTING,
    "--timestamp-id TEXT": REPORTING,
    "--sweep-yml FILE": NoEffect("only the base run is translated; `mlhpc launch sweep` makes sweeps"),
}

_MODEL = ("hidden_channels", "out_emb_channels", "num_blocks", "cutoff", "num_radial", "num_spherical")
_DEPTH = ("num_before_skip", "num_after_skip", "num_output_layers")
_SCHEDULE = ("lr_initial", "warmup_steps", "warmup_factor", "lr_milestones", "lr_gamma")
_UNITS = ("normalize_labels", "target_mean", "target_std", "grad_target_mean", "grad_target_std")
KEYS: dict[str, Rule] = {
    "dataset.train.src": To("data.train_dir"),
    "dataset.train.normalize_labels": Only((True, False), "it must be true or false"),
    "dataset.train.target_mean": To("hparams.target_mean"),
    "dataset.train.target_std": OWN,
    "dataset.train.grad_target_mean": Only((0,), "forces are scaled, and not shifted"),
    "dataset.train.grad_target_std": To("hparams.grad_target_std"),
    "dataset.val.src": To("data.val_dir"),
    **{f"dataset.val.{name}": NoEffect("the training set's entry gives the units") for name in _UNITS},
    "dataset.test": NoEffect("no test set is read"),
    "task.mlperf_benchmark": Only(("oc20",), "this benchmark is oc20"),
    "task.mlperf_org": OWN,
    "task.mlperf_platform": OWN,
    "task.mlperf_division": To("submission.division"),
    "task.mlperf_status": To("submission.status"),
    "task.mlperf_accelerators_per_node": _COUNTED,
    "task.mlperf_accelerators_per_rank": _COUNTED,
    "task.target_forces_mae": To("target"),
    "task.train_on_free_atoms": Only((True,), "the loss counts only free atoms"),
    "task.eval_on_free_atoms": Only((True,), "the metric counts only free atoms"),
    "task.dataset": Only(("trajectory_lmdb",), "only LMDBs of frames with forces are read"),
    **{f"task.{name}": _DESCRIBING for name in ("description", "type", "metric", "labels", "grad_input")},
    "task.primary_metric": NoEffect("the force MAE decides"),
    "model.name": Only(("dimenetplusplus",), "there is no other network here"),
    **{f"model.{name}": To(f"hparams.{name}") for name in (*_MODEL, *_DEPTH)},
    "model.int_emb_size": Only((64,), _FIXED_MODEL),
    "model.basis_emb_size": Only((8,), _FIXED_MODEL),
    "model.envelope_exponent": Only((5,), _FIXED_MODEL),
    "model.regress_forces": Only((True,), _FIXED_MODEL),
    "model.use_pbc": Only((True,), _FIXED_MODEL),
    "model.otf_graph": NoEffect("stored edges are used, and computed where a frame has none or the cutoff differs"),
    "optim.batch_size": To("batch_size"),
    "optim.eval_batch_size": To("eval_batch_size"),
    "optim.num_workers": To("data.workers"),
    "optim.max_epochs": To("max_epochs"),
    "optim.optimizer": _ONLY_ADAMW,
    "optim.optimizer_params.weight_decay": To("hparams.weight_decay"),
    "optim.optimizer_params.betas": Only(([0.9, 0.999], ["0.9", "0.999"]), _USUAL_ADAMW),
    "optim.optimizer_params.eps": Only((1e-8,), _USUAL_ADAMW),
    "optim.optimizer_params.amsgrad": Only((False,), _USUAL_ADAMW),
    "optim.weight_decay": Only(
        (0,),
        "above 0 the reference spares some parameters, and mlhpc decays all by optim.optimizer_params.weight_decay",
    ),
    "optim.clip_grad_norm": Only((0,), "gradients are not clipped"),
    "optim.ema_decay": Only((0,), "weights are not averaged"),
    "optim.scheduler": Only(("LambdaLR", "Null"), "the rate either warms up and decays at milestones, or is constant"),
    "optim.loss_energy": Only(("mae",), "the loss is the mean absolute error of the energy"),
    "optim.loss_force": Only(("mae",), "the loss is the mean absolute error of the forces"),
    "optim.energy_coefficient": To("hparams.energy_coefficient"),
    "optim.force_coefficient": To("hparams.force_coefficient"),
    **{f"optim.{name}": To(f"hparams.{name}") for name in _SCHEDULE},
    "optim.eval_every": NoEffect("validation follows each epoch, as the rules demand"),
    "optim.checkpoint_every": NoEffect("a checkpoint follows each epoch; see the setting checkpoint.every"),
    "optim.load_balancing": NoEffect("it only deals an update's frames to the ranks; see the setting data.balance"),
    "optim.disable_tqdm": REPORTING,
    "hide_eval_progressbar": REPORTING,
    "disable_tqdm": REPORTING,
    "logger.*": REPORTING,
    "trainer": NoEffect("there is one training loop"),
    "slurm.*": _SUBMITTING,
}
# `dataset` may also be a list of its splits.
_PLACES = {"dataset.0": "dataset.train", "dataset.1": "dataset.val", "dataset.2": "dataset.test"}
_WRITTEN_KEYS = KEYS | dict.fromkeys(("dataset.0.src", "dataset.1.src"), OWN)
# What the reference's code takes for a key that a section leaves out, where its own YAML file has another value.
_FALLBACKS = {
    "dataset.train.normalize_labels": False,
    "task.train_on_free_atoms": False,
    "task.target_forces_mae": 0,  # it never stops early
    "model.hidden_channels": 128,
    "model.out_emb_channels": 256,
    "model.num_blocks": 4,
    "model.cutoff": 10.0,
    "optim.energy_coefficient": 1,
    "optim.force_coefficient": 30,
}

RECORDS: dict[str, Rule] = {
    "opt_base_learning_rate": To("hparams.lr_initial"),
    "opt_learning_rate_warmup_steps": To("hparams.warmup_steps"),
    "opt_learning_rate_warmup_factor": To("hparams.warmup_factor"),
    "opt_learning_rate_decay_boundary_steps": To("hparams.lr_milestones"),
    "opt_learning_rate_decay_factor": To("hparams.lr_gamma"),
    "energy_coefficient": To("hparams.energy_coefficient"),
    "opt_name": _ONLY_ADAMW,
    "opt_weight_decay": To("hparams.weight_decay"),
}


def _merge(base: dict[str, Given], layer: dict[str, Given], replaces_list: bool = True) -> dict[str, Given]:
    """Merge sections key by key. A `dataset` that is written as a list replaces the earlier one whole."""
    if replaces_list and any(name.startswith(tuple(_PLACES)) for name in layer):
        base = {name: given for name, given in base.items() if not name.startswith("dataset.")}
    return base | layer


def _by_split_name(name: str) -> str:
    return re.sub(r"^dataset\.[012]\b", lambda place: _PLACES[place[0]], name)


def _included(name: Any, parent: Path) -> Path:
    """Find an included file. The reference looks in its working directory, a folder above the including file."""
    for folder in (Path(), *parent.absolute().parents):
        if isinstance(name, str) and os.path.isfile(folder / name):
            return folder / name
    raise InputError(f"{parent} includes {name}, which is neither in the working directory nor beside or above it")


def _read_file(path: Path, parents: Sequence[Path], read: list[Path]) -> dict[str, Given]:
    """Return the keys of a file, over those of the files that it includes. All files are added to `read`."""
    content = yaml_text.read_mapping(path)
    read.append(path)
    if len(read) > _MAX_FILES:
        raise InputError(f"{read[0]} includes more than {_MAX_FILES} files, counting repeats")
    if any(map(path.samefile, parents)):
        raise InputError(f"{path} includes itself, through {parents[-1]}; take it out of `includes` there")
    own = keys_of_file(path, content, _WRITTEN_KEYS)
    includes, keys = own.pop("includes", Given(None, "")).value or [], dict[str, Given]()
    for name in includes if isinstance(includes, list) else [includes]:
        keys = _merge(keys, _read_file(_included(name, path), [*parents, path], read))
    return _merge(keys, own)


def _literal(text: str) -> Any:
    """Read lists, tables and quoted text as Python literals. Other values stay text, for the setting to interpret."""
    try:
        return ast.literal_eval(text) if text.startswith(("[", "(", "{", "'", '"')) or text == "None" else text
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return text


def _fall_back(translation: Translation, file: str, sections: set[str]) -> None:
    """Fill in what a file leaves out of its sections, as the reference's code does."""
    for name, value in _FALLBACKS.items():
        if name.partition(".")[0] in sections and name not in translation.given:
            translation.given[name] = Given(value, f"{name}, which {file} leaves to the reference's code")
            if name == "task.target_forces_mae":
                translation.warnings.append(f"{file} has no {name}, so the run never stops early, and is unofficial")
            else:
                translation.warnings.append(f"{file} has no {name}, so it is {value}, as in the reference's code")
    if "optim" in sections:
        schedule = _SCHEDULE[:1] if translation.value("optim.scheduler") == "Null" else _SCHEDULE
        warn_of_assumed(translation, *(f"optim.{name}" for name in ("batch_size", "max_epochs", *schedule)))
    if absent := [section for section in ("task", "model", "optim") if section not in sections]:
        translation.warnings.append(
            f"{file} has no {', '.join(absent)}, which the reference needs; the values of its own YAML file are taken"
        )


def _read_keys(translation: Translation, rest: Sequence[str]) -> None:
    """Read the file, and then every `--a.b=value` over it."""
    file, stray = translation.value("--config-yml"), []
    keys = {} if file is None else _read_file(Path(file), [], [])
    sections_of_file = {name.partition(".")[0] for name in keys}
    sections = {key.partition(".")[0] for key in KEYS}
    for word in rest:
        name, equals, text = word.lstrip("-").partition("=")
        if "." not in name and name not in sections:
            stray.append(word)
        elif equals:
            layer = {key: Given(value, f"--{key}") for key, value in flattened(_literal(text), _WRITTEN_KEYS, name)}
            keys = _merge(keys, layer, name == "dataset")
        elif word.startswith("--"):
            raise InputError(f"{word} overrides a key of the file, and the reference takes that only as {word}=VALUE")
        else:
            stray.append(word)
    refuse_words(translation, stray, FLAGS)
    add_keys(translation, {_by_split_name(name): given for name, given in keys.items()}, KEYS)
    if file is not None:
        _fall_back(translation, file, sections_of_file)


def _review_energy(translation: Translation) -> None:
    """Drop the energy's keys if it is not trained. If it is, its unit must be that of the forces."""
    names = ("dataset.train.target_mean", "dataset.train.target_std")
    if is_among(translation.value("optim.energy_coefficient", 0), 0):
        for name in (*names, "optim.loss_energy"):
            translation.ignore(name, "the energy is not trained")
        return
    translation.warnings.append("the energy is trained, which only the open division allows")
    if is_among(translation.value("dataset.train.normalize_labels"), False):
        for name in names:
            translation.ignore(name, "the labels are not normalised")
        translation.values["hparams.target_mean"] = 0.0
        return
    warn_of_assumed(translation, *names)
    usual = Oc20Hparams().grad_target_std
    units = [
        translation.converted("hparams.grad_target_std", translation.value(name, usual), translation.source(name))
        for name in (names[1], "dataset.train.grad_target_std")
    ]
    if names[1] in translation.given and units[0] != units[1]:
        reason = f"the forces are the energy's slope, so both have one unit; make it {units[1]}, as grad_target_std is"
        translation.refuse(translation.source(names[1]), reason)


def _drop_idle_keys(translation: Translation) -> None:
    if is_among(translation.value("dataset.train.normalize_labels"), False):
        for name in ("grad_target_mean", "grad_target_std"):
            translation.ignore(f"dataset.train.{name}", "the labels are not normalised")
        translation.values["hparams.grad_target_std"] = 1.0
    elif "dataset.train.normalize_labels" in translation.given:
        warn_of_assumed(translation, "dataset.train.grad_target_std")
    if translation.value("optim.scheduler") == "Null":
        for name in ("warmup_steps", "warmup_factor", "lr_milestones", "lr_gamma"):
            translation.ignore(f"optim.{name}", "the rate is constant")
        translation.values |= {"hparams.warmup_steps": 0, "hparams.lr_milestones": []}
    if is_among(translation.value("optim.warmup_steps"), 0):
        translation.ignore("optim.warmup_factor", "there are no warm-up steps")
    if translation.value("optim.lr_milestones") == []:
        translation.ignore("optim.lr_gamma", "there are no milestones")


def _command(translation: Translation, words: Sequence[str]) -> None:
    _read_keys(translation, read_flags(translation, words, FLAGS))
    given, values, warn = translation.given, translation.values, translation.warnings.append
    values |= {"seed": 0, "checkpoint.every": 1}
    _review_energy(translation)
    _drop_idle_keys(translation)
    apply_tables(translation, by_name(FLAGS) | KEYS)
    for name in ("org", "platform"):
        set_identity(translation, f"submission.{name}", f"task.mlperf_{name}")
    if values.get("hparams.cutoff", CUTOFF) != CUTOFF and not is_among(translation.value("model.otf_graph"), True):
        translation.refuse(
            translation.source("model.cutoff"),
            f"with a cutoff of {values['hparams.cutoff']:g} mlhpc finds the edges anew, and the reference would keep "
            f"the stored ones; make it {CUTOFF}, or make model.otf_graph true",
        )
    if ("data.train_dir" in values) != ("data.val_dir" in values):
        warn("dataset names one split, and a run needs both: data.train_dir and data.val_dir")

    folder, name = translation.value("--run-dir"), translation.value("--identifier")
    if folder or name:
        translation.set("out", f"{folder or 'runs'}/{name or ''}", "--run-dir")
    if translation.value("--checkpoint"):
        translation.apply("--checkpoint", To("weights"))
    if is_among(translation.value("--mode"), "validate"):
        warn("--mode validate: give this file to `mlhpc evaluate`")
    elif "weights" in values:
        warn("--checkpoint gives the weights only: optimiser, schedule and epochs start afresh")
    if not given.keys() & {"--distributed", "--submit"}:
        warn("without --distributed the reference's loss is a third as large; here it is always that of official runs")
    if "--cpu" in given:
        values["device"] = "cpu"
        if "--amp" in given:
            translation.no_effect["--amp"] = "as in the reference, it acts only on GPUs"
    values["precision"] = "fp16" if "--amp" in given and "--cpu" not in given else "fp32"


def _log(translation: Translation, log: Log) -> None:
    log.require("global_batch_size", *(key for key in RECORDS if "learning_rate" in key))
    borrow(translation, log, RECORDS, log.number("global_batch_size"))


TRANSLATOR = Translator(_command, _log)
