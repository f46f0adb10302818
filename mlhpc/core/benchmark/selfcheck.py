"""Trying a plug-in's `loss` and `score` before its run: a mean in place of a sum would go unnoticed."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from mlhpc.core.benchmark.base import Benchmark, Loss
from mlhpc.core.data.source import Data, Sample, Source
from mlhpc.errors import InputError

_MOST_SAMPLES = 16
_DROPOUT = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout)
_PARTS = {"loss": ("total", "weight"), "score": ("loss", "metric", "weight")}
_FORMS = {"loss": "mlhpc.Loss(total, weight)", "score": "mlhpc.Totals(loss, metric, weight)"}


def _kind(value: Any) -> str:
    return f"a tensor of shape {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"


def _numbers(method: str, given: Any, where: str) -> list[float]:
    parts = _PARTS[method]
    if not (isinstance(given, Loss) if method == "loss" else isinstance(given, tuple | list) and len(given) == 3):
        raise InputError(f"{where} must return {_FORMS[method]}, not {_kind(given)}")
    numbers = []
    for part, value in zip(parts, given, strict=False):
        if not (value.dim() == 0 if isinstance(value, Tensor) else isinstance(value, Real)):
            raise InputError(f"{where} gives {_kind(value)} as its {part}; sum it over the batch, to one number")
        numbers.append(float(value.detach() if isinstance(value, Tensor) else value))
    if method == "loss" and not (isinstance(given.total, Tensor) and given.total.requires_grad):
        raise InputError(f"{where} gives a total without a gradient; keep it a tensor, with no .item() or .detach()")
    return numbers


def _sums(
    benchmark: Benchmark[Any], model: nn.Module, method: str, samples: Sequence[Sample], where: str
) -> list[float]:
    batch = {name: tensor.to(benchmark.hardware.device) for name, tensor in benchmark.collate(samples).items()}
    with torch.set_grad_enabled(method == "loss"), benchmark.hardware.autocast():
        rows = [_numbers(method, getattr(benchmark, method)(model, piece), where) for piece in benchmark.pieces(batch)]
    return [sum(column) for column in zip(*rows, strict=True)]


def _try(benchmark: Benchmark[Any], model: nn.Module, method: str, source: Source, size: int) -> None:
    """Check that repeating the samples doubles each sum, as it doubles the weight. No batch exceeds `size`."""
    where = f"{type(benchmark).__name__}.{method}"
    model.train(method == "loss")
    for module in model.modules():
        if isinstance(module, _DROPOUT):
            module.eval()
    doubles = size >= (4 if method == "loss" else 2)  # in training, batch norm needs two samples
    count = min(size // 2 if doubles else size, _MOST_SAMPLES)
    samples = [source.read(index % source.count) for index in range(count)]
    once = _sums(benchmark, model, method, samples, where)
    if not doubles:
        return
    twice = _sums(benchmark, model, method, samples * 2, where)
    for part, single, double in zip(_PARTS[method], once[:-1], twice, strict=False):
        if twice[-1] > once[-1] and single and math.isfinite(single) and math.isclose(single, double, rel_tol=1e-4):
            raise InputError(
                f"{where} gives a mean as its {part}: it stays {single:.4g} when the batch is doubled. "
                'mlhpc divides by the weight itself, so give the sum, with .sum() or reduction="sum"'
            )


def check(benchmark: Benchmark[Any], model: nn.Module, data: Data) -> None:
    """Try the methods that are not the suite's own. The model and torch's generators are left as they were."""
    trials = [
        (method, source, size)
        for method, source, size in (
            ("loss", data.train, benchmark.batching.size),
            ("score", data.validation, benchmark.settings.eval_batch_size),
        )
        if source is not None and not str(getattr(benchmark, method).__module__).startswith("mlhpc.")
    ]
    if not trials:
        return
    buffers = {name: value.clone() for name, value in model.named_buffers() if not nn.parameter.is_lazy(value)}
    modes = [(module, module.training) for module in model.modules()]
    device = benchmark.hardware.device
    with torch.random.fork_rng([device] if benchmark.hardware.on_gpu else [], device_type=device.type):
        for trial in trials:
            _try(benchmark, model, *trial)
    with torch.no_grad():
        for name, value in model.named_buffers():
            if name in buffers:
                value.copy_(buffers[name])
    for module, training in modes:
        module.training = training
