"""CosmoFlow's reference flags, YAML keys and MLLOG records as settings."""

import math
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mlhpc.core.config import loader, schema, yaml_text
from mlhpc.core.translate.argv import add_keys, by_name, keys_of_file, read_flags, refuse_words
from mlhpc.core.translate.from_log import Log, borrow, warn_of_unlogged
from mlhpc.core.translate.tables import (
    LAUNCHING,
    OWN,
    REPORTING,
    NoEffect,
    Only,
    Overrides,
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
from mlhpc.formats.run_folder import CONFIG_FILE

_USUAL_FILE = Path("configs/cosmo.yaml")  # which the reference reads if none is named
_KERAS_RATE = 0.01  # of its SGD
_SCHEDULE = "hparams.lr_schedule"
_TENSORFLOW = NoEffect("it tunes TensorFlow's threads; see the setting threads")
_PIPELINE = NoEffect("it tunes TensorFlow's input pipeline; see the setting data.workers")
_ONLY_SGD = Only(("SGD",), "SGD is the only optimiser here")

FLAGS: dict[str, Rule] = {
    "--data-dir DIR": Overrides("data.data_dir"),
    "--stage-dir DIR": Overrides("data.stage_dir"),
    "--output-dir DIR": Overrides("output_dir"),
    "--n-train N": Overrides("data.n_train"),
    "--n-valid N": Overrides("data.n_valid"),
    "--batch-size N": Overrides("data.batch_size"),
    "--n-epochs N": Overrides("data.n_epochs"),
    "--apply-log 0/1": Overrides("data.apply_log"),
    "--n-parallel-reads N": _PIPELINE,
    "--prefetch N": _PIPELINE,
    "--conv-size N": Overrides("model.conv_size"),
    "--fc1-size N": Overrides("model.fc1_size"),
    "--fc2-size N": Overrides("model.fc2_size"),
    "--hidden-activation NAME": Overrides("model.hidden_activation"),
    "--dropout X": Overrides("model.dropout"),
    "--optimizer NAME": Overrides("optimizer.name"),
    "--lr RATE": Overrides("optimizer.lr"),
    "--distributed|-d": LAUNCHING,
    "--gpu N": LAUNCHING,
    "--rank-gpu": LAUNCHING,
    "--amp": OWN,
    "--intra-threads N": OWN,
    "--omp-num-threads N": OWN,
    "--inter-threads N": _TENSORFLOW,
    "--kmp-blocktime N": _TENSORFLOW,
    "--kmp-affinity TEXT": _TENSORFLOW,
    "--seed N": To("seed"),
    "--deterministic-ops": NoEffect("a seed repeats a run on CPUs, and GPU kernels are not made deterministic"),
    "--resume": OWN,
    "--mlperf": NoEffect("every run writes its MLLOG"),
    "--wandb": REPORTING,
    "--run-tag NAME": REPORTING,
    "--tensorboard": REPORTING,
    "--print-fom": REPORTING,
    "--verbose|-v": REPORTING,
}

KEYS: dict[str, Rule] = {
    "output_dir": OWN,
    "mlperf.org": OWN,
    "mlperf.platform": OWN,
    "mlperf.division": To("submission.division"),
    "mlperf.status": To("submission.status"),
    "data.name": Only(("cosmo",), "synthetic data comes from leaving data.dir out"),
    "data.data_dir": OWN,
    "data.stage_dir": OWN,
    "data.compression": NoEffect("compression is detected from each file's first bytes"),
    "data.n_train": To("data.train_samples"),
    "data.n_valid": To("data.eval_samples"),
    "data.sample_shape": To("data.sample_shape"),
    "data.samples_per_file": Only((1,), "a file must hold one sample, as the official ones do"),
    "data.batch_size": To("batch_size"),
    "data.n_epochs": To("max_epochs"),
    "data.apply_log": To("hparams.apply_log"),
    "data.shard": Only((True,), "the samples are always sharded over the ranks"),
    "data.shuffle_train": Only((True,), "the training samples are always shuffled"),
    "data.shuffle_valid": NoEffect("the order of validation does not change its result"),
    "data.shuffle_buffer_size": NoEffect("each epoch shuffles all the samples"),
    "data.n_parallel_reads": _PIPELINE,
    "data.prefetch": _PIPELINE,
    "model.name": Only(("cosmoflow",), "there is no other network here"),
    "model.input_shape": NoEffect("the network follows the samples' shape"),
    "model.target_size": Only((4,), "a sample has four targets"),
    **{
        f"model.{name}": To(f"hparams.{name}")
        for name in ("conv_size", "kernel_size", "n_conv_layers", "fc1_size", "fc2_size", "l2", "dropout")
    },
    "model.hidden_activation": Only(("LeakyReLU",), "the rules fix the activation, and so does mlhpc"),
    "model.pooling_type": Only(("MaxPool3D", "MaxPooling3D"), "the rules fix the pooling, and so does mlhpc"),
    "optimizer.name": _ONLY_SGD,
    "optimizer.momentum": To("hparams.momentum"),
    "optimizer.nesterov": Only((False,), "Nesterov's momentum is not offered"),
    "optimizer.lr": OWN,
    "optimizer.learning_rate": OWN,
    **{
        f"lr_schedule.{name}": To(f"{_SCHEDULE}.{name}")
        for name in ("base_lr", "base_batch_size", "n_warmup_epochs", "decay_schedule")
    },
    "lr_schedule.scaling": OWN,
    "train.loss": Only(("mse", "mean_squared_error"), "the loss is the mean squared error"),
    "train.metrics": NoEffect("the mean absolute error is always reported"),
    "train.target_mae": To("target"),
    "train.early_stopping_patience": NoEffect("a run ends only at its target or after max_epochs"),
}

RECORDS: dict[str, Rule] = {
    "opt_name": _ONLY_SGD,
    "sgd_opt_momentum": To("hparams.momentum"),
    "dropout": To("hparams.dropout"),
    "opt_weight_decay": To("hparams.l2"),
    "opt_learning_rate_warmup_epochs": To(f"{_SCHEDULE}.n_warmup_epochs"),
    "opt_base_learning_rate": OWN,
    "opt_learning_rate_warmup_factor": OWN,
    "opt_learning_rate_decay_boundary_epochs": OWN,
    "opt_learning_rate_decay_factor": OWN,
}


def _read_file(translation: Translation, rest: list[str]) -> set[str]:
    """Read the file that the first word beside the flags names, and return its sections."""
    path = Path(rest.pop(0)) if rest and not rest[0].startswith("-") else None
    refuse_words(translation, rest, FLAGS)
    if path is None and _USUAL_FILE.is_file():
        path = _USUAL_FILE
        translation.warnings.append(f"no YAML file is named, so {path} is read, as by the reference")
    if path is None:
        return set()
    given = keys_of_file(path, yaml_text.read_mapping(path), KEYS)
    add_keys(translation, given, KEYS)
    sections = {name.partition(".")[0] for name, (value, _) in given.items() if value is not None}
    if "data" in sections:
        warn_of_assumed(translation, "data.apply_log")
    return sections


def _schedule(translation: Translation, sections: set[str]) -> None:
    """Set the rates. As in the reference, a section that leaves out momentum, scaling or decay has none."""
    plain: dict[str, Any] = {"scaling": "none", "n_warmup_epochs": 0, "decay_schedule": {}}
    rates: list[str] = [name for name in ("optimizer.lr", "optimizer.learning_rate") if name in translation.given]
    if "optimizer" in sections and "optimizer.momentum" not in translation.given:
        translation.values["hparams.momentum"] = 0.0
        translation.warnings.append("the file gives no optimizer.momentum, so there is none, as in Keras")
    if "optimizer" in sections and "lr_schedule" not in sections:
        translation.values |= {f"{_SCHEDULE}.{name}": value for name, value in plain.items()}
        translation.values[f"{_SCHEDULE}.base_lr"] = _KERAS_RATE
        for name in rates[:1]:
            translation.apply(name, To(f"{_SCHEDULE}.base_lr"))
        translation.warnings.append("the file has no lr_schedule, so the rate is constant")
        return
    for name in rates:
        source = translation.source(name)
        translation.no_effect[source if source.startswith("-") else name] = "the schedule overrides it there too"
    if "lr_schedule" in sections:
        for name, value in plain.items():
            translation.values.setdefault(f"{_SCHEDULE}.{name}", value)
        if not is_among(translation.value("lr_schedule.scaling"), None, False):
            translation.apply("lr_schedule.scaling", To(f"{_SCHEDULE}.scaling"))
            warn_of_assumed(translation, "lr_schedule.base_batch_size")
        warn_of_assumed(translation, "lr_schedule.base_lr")


def _folders(translation: Translation) -> None:
    for name, key in (("output_dir", "out"), ("data.data_dir", "data.dir"), ("data.stage_dir", "data.stage_dir")):
        value, source = translation.value(name), translation.source(name)
        if isinstance(value, str):
            value = os.path.expandvars(value)
            if unset := re.search(r"\$\{?\w+\}?", value):
                translation.warnings.append(f"{source} holds {unset[0]}, which is not set here; give {key} to train")
        if name in translation.given:
            translation.set(key, value, source)


def _resume(translation: Translation) -> None:
    """Look for a checkpoint in the output folder, as the reference does."""
    out = translation.values.get("out")
    saved = {
        int(match[1]): path
        for path in (Path(out).glob("checkpoint-*.h5") if out else ())
        if (match := re.fullmatch(r"checkpoint-([0-9]+)\.h5", path.name))
    }
    if out and os.path.isfile(Path(out, CONFIG_FILE)) and os.path.isfile(Path(out, "mllog.txt")):
        translation.values["resume"] = True
    elif saved:
        translation.set("weights", saved[max(saved)], "--resume")
        translation.warnings.append(
            f"--resume gives only the weights of {saved[max(saved)]}: optimiser, schedule and epochs start afresh"
        )
    else:
        translation.no_effect["--resume"] = "the output folder holds no checkpoint; resume=true continues a run"


def _command(translation: Translation, words: Sequence[str]) -> None:
    sections = _read_file(translation, read_flags(translation, words, FLAGS))
    translation.values |= {"seed": 0, "checkpoint.every": 1}
    if is_among(translation.value("lr_schedule.scaling"), None, False) and "lr_schedule" in sections:
        translation.ignore("lr_schedule.base_batch_size", "the rate is not scaled")
    apply_tables(translation, by_name(FLAGS) | KEYS)
    _schedule(translation, sections)
    _folders(translation)
    for name in ("org", "platform"):
        set_identity(translation, f"submission.{name}", f"mlperf.{name}")
    for name in ("--omp-num-threads", "--intra-threads"):
        if is_among(translation.value(name), 0):
            translation.no_effect[name] = "0 leaves the choice open"
        elif name in translation.given:
            translation.apply(name, To("threads"))
    if "--resume" in translation.given:
        _resume(translation)
    if "train.target_mae" not in translation.given:
        translation.warnings.append(
            "the run stops at the official target, which the reference does only with train.target_mae; "
            "target=0 trains for all of max_epochs"
        )
    translation.values["precision"] = "fp16" if "--amp" in translation.given else "fp32"


def _borrow_rates(translation: Translation, log: Log, batch: float) -> None:
    """Turn the logged peak, and its ratio to the first rate, into a base_lr and a whole base_batch_size."""
    peak = log.number("opt_base_learning_rate")
    warms_up = translation.values.get(f"{_SCHEDULE}.n_warmup_epochs")
    ratio = log.number("opt_learning_rate_warmup_factor") if warms_up else 1.0
    choices = []
    for scaling, power in (("linear", 1), ("sqrt", 0.5)):
        base = max(1, round(batch / max(ratio, 1e-6) ** (1 / power)))
        choices.append((round(abs((batch / base) ** power / ratio - 1), 9), scaling, base, (batch / base) ** power))
    miss, scaling, base, scale = min(choices)
    settings = {"base_lr": float(f"{peak / scale:.15g}"), "scaling": scaling, "base_batch_size": base}
    translation.values |= {f"{_SCHEDULE}.{name}": value for name, value in settings.items()}
    if miss:
        translation.warnings.append(f"the peak rate is the log's, but the warm-up factor is {scale:.4g}, not {ratio:g}")


def _factors(translation: Translation, boundaries: list[int], logged: Any) -> list[Any]:
    """Return the decay factors. The reference logs only the largest, so the others come from a preset, or halve."""
    factors = logged if isinstance(logged, list) else [logged]
    if len(factors) != 1 or len(boundaries) <= 1:
        return factors if boundaries else []
    key, description = f"{_SCHEDULE}.decay_schedule", translation.description
    largest = (translation.converted(key, {0: factors[0]}, "opt_learning_rate_decay_factor") or {0: 1.0})[0]
    guess, origin = [largest / 2**place for place in range(len(boundaries))], "by halving it"
    for preset in description.preset_names:
        known = schema.flat(loader.combine(description, [{"preset": preset}]))[key]
        if preset != "mini" and sorted(known) == boundaries and max(known.values()) == largest:
            guess, origin = [known[boundary] for boundary in boundaries], f"from the preset {preset}"
            break
    translation.warnings.append(
        f"the log gives only the largest decay factor; {guess[1:]} are assumed, {origin}. Check the submitter's config"
    )
    return guess


def _rate_at_start(log: Log, epoch: int) -> float | None:
    rates = log.epochs.get(epoch, {}).get("lr")
    rate = rates[0] if isinstance(rates, list) and rates else rates
    return rate if isinstance(rate, float) else None


def _log(translation: Translation, log: Log) -> None:
    log.require("global_batch_size", *(key for key in RECORDS if "learning_rate" in key))
    batch = log.number("global_batch_size")
    borrow(translation, log, RECORDS, batch)
    warn_of_unlogged(translation, log, RECORDS, ("dropout", "opt_weight_decay"))
    _borrow_rates(translation, log, batch)

    logged, source = translation.given["opt_learning_rate_decay_boundary_epochs"]
    try:
        boundaries = [int(str(boundary)) for boundary in (logged if isinstance(logged, list) else [logged])]
    except ValueError:
        raise InputError(f"{source} must be a list of epochs, not {logged!r}") from None
    factors = _factors(translation, boundaries, translation.value("opt_learning_rate_decay_factor"))
    if len(factors) != len(boundaries):
        raise InputError(f"{log.path} gives {len(boundaries)} decay boundaries, but {len(factors)} factors")

    # NVIDIA's PyTorch code, which alone logs each epoch's rate, has its own units for the decay and the boundaries.
    l2 = translation.values.get("hparams.l2")
    if any(_rate_at_start(log, epoch) for epoch in log.epochs):
        if l2:
            translation.values["hparams.l2"] = l2 / 2
            translation.warnings.append(f"this is a log of NVIDIA's PyTorch code: its weight decay {l2} is l2 {l2 / 2}")
        rate = _rate_at_start(log, min(boundaries, default=0) + 1)
        if boundaries and not math.isclose(rate or 0, log.number("opt_base_learning_rate"), rel_tol=1e-6):
            earlier = [boundary - 1 for boundary in boundaries]
            translation.warnings.append(
                f"it decays an epoch earlier than the reference: {boundaries} is {earlier} here"
            )
            boundaries = earlier
    elif translation.value("opt_name") != "SGD":
        translation.warnings.append(
            "this is not the reference's log, but weight decay and boundaries are read as the reference means them; "
            "other code may log twice l2, and decay an epoch earlier"
        )
    translation.set(f"{_SCHEDULE}.decay_schedule", dict(zip(boundaries, factors, strict=True)), source)


TRANSLATOR = Translator(_command, _log)
