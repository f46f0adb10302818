"""How a run is optimised: the benchmark's own recipe, with the `optim` settings in place of any part of it."""

import math
import re
from typing import Any

from torch import nn, optim

from mlhpc.core.benchmark.base import Benchmark
from mlhpc.core.config import schema
from mlhpc.errors import InputError

# A benchmark's MLLOG records that are no longer true once its schedule, or its optimiser, has been replaced.
_SCHEDULE_RECORDS = re.compile(r"opt_lr|opt_.*learning_rate.*|scheduler_.*")
_OPTIMIZER_RECORDS = re.compile(r"opt_(name|weight_decay|momentum|amsgrad|betas|eps|adam_.*)")


def _own_optimizer(benchmark: Benchmark[Any], parameters: list[nn.Parameter], model: nn.Module) -> optim.Optimizer:
    built, trained = benchmark.optimizer(parameters, model), set(parameters)
    if any(each.requires_grad and each not in trained for group in built.param_groups for each in group["params"]):
        raise InputError(
            f"{type(benchmark).__name__}.optimizer has a parameter that is not the model's, so it would be neither "
            "trained nor saved; make it an attribute of the model"
        )
    return built


def optimizer(benchmark: Benchmark[Any], parameters: list[nn.Parameter], model: nn.Module) -> optim.Optimizer:
    asked = benchmark.settings.optim
    if asked.name is None:
        return _own_optimizer(benchmark, parameters, model)
    options: dict[str, Any] = {}
    if asked.weight_decay is not None:
        options["weight_decay"] = asked.weight_decay
    if asked.name == "SGD":
        options["momentum"] = 0.9 if asked.momentum is None else asked.momentum
    elif asked.betas is not None:
        options["betas"] = tuple(asked.betas)
    return getattr(optim, asked.name)(parameters, **options)


def named_rates(benchmark: Benchmark[Any]) -> list[float]:
    """Return the hyperparameters whose names mark them as the learning rate, such as `start_lr`."""
    values = schema.flat(benchmark.settings.hparams)
    return [value for key, value in values.items() if schema.RATE_NAME.fullmatch(key.rpartition(".")[2])]


def learning_rate(benchmark: Benchmark[Any], update: int, epoch: int, updates_in_run: int) -> float:
    """Return the rate of an update. `update` and `epoch` count from 0, and the run is `max_epochs` long."""
    asked = benchmark.settings.optim
    if asked.lr is None:
        return benchmark.learning_rate(update, epoch)
    if update < asked.warmup_updates:
        return asked.lr * (update + 1) / asked.warmup_updates
    if asked.schedule == "constant":
        return asked.lr
    length = max((asked.total_updates or updates_in_run) - asked.warmup_updates, 1)
    share = min((update - asked.warmup_updates) / length, 1)
    return asked.final_lr + (asked.lr - asked.final_lr) * (1 + math.cos(math.pi * share)) / 2


def clip_norm(benchmark: Benchmark[Any]) -> float | None:
    asked = benchmark.settings.optim.clip_norm
    return (benchmark.clip_norm() if asked is None else asked) or None


def average_decay(benchmark: Benchmark[Any]) -> float | None:
    asked = benchmark.settings.optim.average_decay
    return (benchmark.average_decay() if asked is None else asked) or None


def hyperparameters(benchmark: Benchmark[Any]) -> dict[str, Any]:
    """Return the MLLOG records of the recipe as it is applied. A record that is None is not logged."""
    asked, records = benchmark.settings.optim, benchmark.hyperparameters()
    if asked.name is not None:
        records = {key: value for key, value in records.items() if not _OPTIMIZER_RECORDS.fullmatch(key)}
    if asked.lr is not None:
        records = {key: value for key, value in records.items() if not _SCHEDULE_RECORDS.fullmatch(key)}
        records["opt_base_learning_rate"] = asked.lr
        records["opt_learning_rate_schedule"] = asked.schedule
        records["opt_learning_rate_warmup_steps"] = asked.warmup_updates
        if asked.schedule == "cosine":
            records["opt_end_learning_rate"] = asked.final_lr
            records["opt_learning_rate_total_steps"] = asked.total_updates
    norm, decay = clip_norm(benchmark), average_decay(benchmark)
    if norm or benchmark.clip_norm():
        records.update(opt_gradient_clipping=norm is not None, opt_gradient_clip_norm=norm)
    if decay or benchmark.average_decay():
        records.update(swa_enabled=decay is not None, swa_decay_rate=decay)
    return records


def optimizer_records(benchmark: Benchmark[Any], built: optim.Optimizer) -> dict[str, Any]:
    """Return the MLLOG records of the optimiser that `hyperparameters` does not already have."""
    if benchmark.settings.optim.name is None:
        records = benchmark.optimizer_records(built)
    else:
        records = {f"opt_{name}": built.defaults.get(name) for name in ("weight_decay", "momentum", "betas", "eps")}
        records["opt_name"] = type(built).__name__
    logged = hyperparameters(benchmark)
    return {key: value for key, value in records.items() if key not in logged and value is not None}
