"""The settings that tuning tries, given what the fastest trial so far ran with."""

from collections.abc import Callable, Mapping
from typing import Any

from mlhpc.core.config.settings import Batching
from mlhpc.diagnose.bench.task import Answer

Changes = dict[str, Any]  # by dotted key
Propose = Callable[[Answer], list[Changes]]

SPLIT = ("batch_size", "hparams.gradient_accumulation_frequency")
KEYS = (
    *("precision", "gpu.tf32", "compile", "gpu.graphs", "channels_last"),
    *("threads", "data.workers", "eval_batch_size", *SPLIT, "data.on_device"),
)
_PLAIN = {"precision": "fp32", "gpu.tf32": False, "compile": False, "gpu.graphs": False}


def to_plain(settings: Mapping[str, Any]) -> Changes:
    """Return the changes that make these settings plain float32."""
    changes = {key: value for key, value in _PLAIN.items() if settings[key] != value}
    return changes | ({"channels_last": None} if settings["channels_last"] is not None else {})


def with_less_memory(batching: Batching, eval_batch_size: int) -> list[Changes]:
    """Return the changes that put the same updates into smaller batches: first of half the size, then of one sample."""
    share = batching.size * batching.accumulation
    half = max(count for count in range(1, max(batching.size // 2, 1) + 1) if share % count == 0)
    return [
        {**dict(zip(SPLIT, (size, share // size), strict=True)), "eval_batch_size": min(size, eval_batch_size)}
        for size in dict.fromkeys((half, 1))
        if size < max(batching.size, eval_batch_size)
    ]


def _on_gpu(best: Answer) -> bool:
    return bool(best.size["settings"]["device"] != "cpu")


def _precision(best: Answer) -> list[Changes]:
    if not _on_gpu(best):
        return [{"precision": "bf16"}, {"precision": "fp32"}]
    return [{"precision": "bf16"}, {"precision": "fp16"}, {"precision": "fp32", "gpu.tf32": True}]


def _switch(key: str) -> Propose:
    return lambda best: [{key: not best.size["settings"][key]}]


def _layout(best: Answer) -> list[Changes]:
    return [{"channels_last": best.size["settings"]["channels_last"] is False}]


def _threads(best: Answer) -> list[Changes]:
    threads, cores = best.size["settings"]["threads"], best.size["hardware"]["cores_per_rank"]
    return [{"threads": count} for count in ([1] if _on_gpu(best) else [cores, threads // 2]) if count]


def _workers(best: Answer) -> list[Changes]:
    workers, cores = best.size["settings"]["data.workers"], best.size["hardware"]["cores_per_rank"]
    return [{"data.workers": count} for count in (min(2 * workers, 2 * cores) or 1, workers // 2)]


def _split(best: Answer) -> list[Changes]:
    """Move a rank's share of an update between the batch and the accumulation. Batch norm would notice that."""
    size, share = best.size["batch_size"], best.size["batch_size"] * best.size["accumulation"]
    if best.has_batch_norm:
        return []
    fitting = [count for count in range(1, share + 1) if share % count == 0]
    larger, smaller = [count for count in fitting if count > size], [count for count in fitting if count < size]
    sizes = larger[: 3 if _on_gpu(best) else 1] + smaller[-1:]
    return [dict(zip(SPLIT, (count, share // count), strict=True)) for count in sizes]


def _validation_batch(best: Answer) -> list[Changes]:
    size = best.size["settings"]["eval_batch_size"]
    return [{"eval_batch_size": factor * size} for factor in ((2, 4) if _on_gpu(best) else (2,))]


def _on_device(best: Answer) -> list[Changes]:
    return [{"data.on_device": True}] if best.work["shapes"] else []


def in_order(start: Answer) -> list[Propose]:
    """Return what proposes the trials, with the likeliest gain for its time first."""
    compiling = _switch("compile")
    if _on_gpu(start):
        first = [_precision, _switch("gpu.graphs"), _split, _layout, _workers]
        return [*first, compiling, _validation_batch, _threads, _on_device]
    # A processor that has bfloat16 uses it by default. Elsewhere it is emulated, which is slow.
    return [_threads, _layout, _workers, _split, _validation_batch, compiling, _precision, _on_device]
