"""OpenCatalyst's reference flags, YAML keys and MLLOG records as settings."""

import ast
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mlhpc.benchmarks.oc20.settings import CUTOFF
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

_SUBMITTING = NoEffect("`mlhpc launch` submits jobs, by a site file")
_ENERGY = NoEffect("the energy is not trained")
_COUNTED = NoEffect("the logged nodes and accelerators are counted")
_DESCRIBING = NoEffect("it only describes the task")
_FIXED_MODEL = "the rules fix the network, and so does mlhpc"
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
    "dataset.0.src": To("data.train_dir"),
    "dataset.0.normalize_labels": Only((True, False), "it must be true or false"),
    "dataset.0.target_mean": _ENERGY,
    "dataset.0.target_std": _ENERGY,
    "dataset.0.grad_target_mean": Only((0,), "forces are scaled, and not shifted"),
    "dataset.0.grad_target_std": To("hparams.grad_target_std"),
    "dataset.1.src": To("data.val_dir"),
    **{f"dataset.1.{name}": NoEffect("the training set's entry gives the units") for name in _UNITS},
    "dataset.2": NoEffect("no test set is read"),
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
    "optim.energy_coefficient": Only((0,), "the energy is not trained"),
    "optim.force_coefficient": To("hparams.force_coefficient"),
    **{f"optim.{name}": To(f"hparams.{name}") for name in _SCHEDULE},
    "optim.eval_every": NoEffect("validation follows each epoch, as the rules demand"),
    "optim.disable_tqdm": REPORTING,
    "disable_tqdm": REPORTING,
    "logger.*": REPORTING,
    "trainer": NoEffect("there is one training loop"),
    "slurm.*": _SUBMITTING,
}

RECORDS: dict[str, Rule] = {
    "opt_base_learning_rate": To("hparams.lr_initial"),
    "opt_learning_rate_warmup_steps": To("hparams.warmup_steps"),
    "opt_learning_rate_warmup_factor": To("hparams.warmup_factor"),
    "opt_learning_rate_decay_boundary_steps": To("hparams.lr_milestones"),
    "opt_learning_rate_decay_factor": To("hparams.lr_gamma"),
    "opt_name": _ONLY_ADAMW,
    "opt_weight_decay": To("hparams.weight_decay"),
}


def _merge(base: dict[str, Given], layer: dict[str, Given], whole_list: bool) -> dict[str, Given]:
    """Sections merge key by key, but `dataset` is a list, which is replaced whole."""
    return {name: given for name, given in base.items() if not (whole_list and name.startswith("dataset."))} | layer


def _included(name: Any, parent: Path) -> Path:
    """The reference looks in the working directory, which was its checkout: a folder above the including file."""
    for folder in (Path(), *parent.absolute().parents):
        if isinstance(name, str) and os.path.isfile(folder / name):
            return folder / name
    raise InputError(f"{parent} includes {name}, which is neither in the working directory nor beside or above it")


def _read_file(path: Path, parents: Sequence[Path] = ()) -> dict[str, Given]:
    content = yaml_text.read_mapping(path)
    if any(map(path.samefile, parents)):
        raise InputError(f"{path} includes itself, through {parents[-1]}; take it out of `includes` there")
    own = keys_of_file(path, content, KEYS)
    includes, keys = own.pop("includes", Given(None, "")).value or [], dict[str, Given]()
    for name in includes if isinstance(includes, list) else [includes]:
        layer = _read_file(_included(name, path), [*parents, path])
        keys = _merge(keys, layer, any(key.startswith("dataset.") for key in layer))
    return _merge(keys, own, "dataset" in content)


def _literal(text: str) -> Any:
    """Lists, tables and quoted text are Python literals. Other values stay text, for the setting to interpret."""
    try:
        return ast.literal_eval(text) if text.startswith(("[", "(", "{", "'", '"')) or text == "None" else text
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return text


def _read_keys(translation: Translation, rest: Sequence[str]) -> None:
    """The file, then every `--a.b=value` over it."""
    file, stray = translation.value("--config-yml"), []
    keys = {} if file is None else _read_file(Path(file))
    sections = {key.partition(".")[0] for key in KEYS}
    for word in rest:
        name, equals, text = word.lstrip("-").partition("=")
        if "." not in name and name not in sections:
            stray.append(word)
        elif equals:
            layer = {key: Given(value, f"--{key}") for key, value in flattened(_literal(text), KEYS, name)}
            keys = _merge(keys, layer, name == "dataset")
        elif word.startswith("--"):
            raise InputError(f"{word} overrides a key of the file, and the reference takes that only as {word}=VALUE")
        else:
            stray.append(word)
    refuse_words(translation, stray, FLAGS)
    add_keys(translation, keys, KEYS)
    if file is not None:
        coefficients = ("optim.energy_coefficient", "optim.force_coefficient")
        model = [f"model.{name}" for name in (*_MODEL, *_DEPTH)]
        warn_of_assumed(translation, "dataset.0.normalize_labels", *coefficients, *model)


def _command(translation: Translation, words: Sequence[str]) -> None:
    _read_keys(translation, read_flags(translation, words, FLAGS))
    given, values, warn = translation.given, translation.values, translation.warnings.append
    values |= {"seed": 0, "checkpoint.every": 1}
    apply_tables(translation, by_name(FLAGS) | KEYS)
    for name in ("org", "platform"):
        set_identity(translation, f"submission.{name}", f"task.mlperf_{name}")
    if is_among(translation.value("dataset.0.normalize_labels"), False):
        values["hparams.grad_target_std"] = 1.0
    if values.get("hparams.cutoff", CUTOFF) != CUTOFF and not is_among(translation.value("model.otf_graph"), True):
        warn("edges are found anew for this model.cutoff; without model.otf_graph the reference keeps the stored ones")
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
    log.demand("global_batch_size", *(key for key in RECORDS if "learning_rate" in key))
    borrow(translation, log, RECORDS, log.number("global_batch_size"))


TRANSLATOR = Translator(_command, _log)
