"""The operators, bytes and FLOP of a GPU's training step in float16, counted on meta tensors, so without a GPU.

Operators exclude views and allocations; some launch several kernels. Bytes are each operator's inputs plus its outputs.
The roofline takes, per operator, the longest of 600 TFLOP/s, 2.7 TB/s and 2 microseconds. `compiled` is the step as
Inductor would schedule it for an H100, which takes minutes to find out. The CPU times that belong beside these counts
come from `python -m perf loop` and `python -m perf pipeline`.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from mlhpc.benchmarks.oc20 import buckets
from mlhpc.core.benchmark.base import Batch, Benchmark
from mlhpc.core.config import loader, registry
from mlhpc.core.config.settings import Batching
from mlhpc.core.step.train_step import TrainStep
from mlhpc.diagnose.assess.operations import FlopCounter
from perf import harness
from perf.compute import inductor_counts, meta_gpu

aten = torch.ops.aten
_FREE = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided, aten._unsafe_view)
# These do not read their first argument.
_OVERWRITING = (aten.copy_, aten._foreach_copy_, aten.zero_, aten.fill_, aten.new_ones, aten.new_zeros, aten.zeros_like)
_FIELDS = {"shape": [768, 1152, 16], "minval": [0.0] * 16, "maxval": [1.0] * 16}
_FRAME = buckets.Bucket(atoms=81, edges=2947)  # the mean of 1,357 real frames


class CountedStep(NamedTuple):
    benchmark: str
    batch_size: int
    facts: dict[str, Any]
    pairs: Sequence[str]
    ranks: int = 1


CASES = {
    "cosmoflow": CountedStep("cosmoflow", 1, {"shape": [128, 128, 128, 4]}, ["preset=rcp-512"]),
    "deepcam": CountedStep("deepcam", 8, _FIELDS, ["preset=rcp-256"]),
    "deepcam_group": CountedStep("deepcam", 1, _FIELDS, ["preset=rcp-2048", "hparams.batchnorm_group_size=2"], ranks=2),
    "oc20": CountedStep("oc20", 16, {}, ["preset=rcp-1024"]),
}


def _bytes(tree: Any) -> int:
    return sum(leaf.nbytes for leaf in tree_leaves(tree) if isinstance(leaf, Tensor))


class Traffic(FlopCounter):
    """Adds operators, bytes and the roofline to the count of FLOP."""

    operators, bytes, seconds = 0, 0, 0.0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before, kwargs = self.total, kwargs or {}
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if (
            func.is_view
            or func.namespace != "aten"
            or func.overloadpacket in _FREE
            or torch.Tag.inplace_view in func.tags
        ):
            return result
        read = args[1:] if func.overloadpacket in _OVERWRITING else args
        written = result
        if result is None:  # a multi-tensor operator, which works in place
            written = [value for value, formal in zip(args, func._schema.arguments, strict=False) if formal.is_write]
        moved = _bytes([read, {key: value for key, value in kwargs.items() if key != "out"}, written])
        self.operators += 1
        self.bytes += moved
        self.seconds += max((self.total - before) / 600e12, moved / 2.7e12, 2e-6)
        return result

    def figures(self) -> dict[str, float]:
        return {"operators": self.operators, "gb": self.bytes / 1e9}


@contextlib.contextmanager
def counting() -> Iterator[Traffic]:
    with meta_gpu.Kernels(), Traffic() as traffic:
        yield traffic


@dataclasses.dataclass
class OnMeta:
    """A benchmark with its model and a batch, on the stand-in for a GPU."""

    case: CountedStep
    precision: str = "fp16"

    def __post_init__(self) -> None:
        case, description = self.case, registry.find(self.case.benchmark)
        settings, self.group = loader.load(description, None, list(case.pairs)), meta_gpu.MetaGroup(case.ranks)
        hardware, batching = meta_gpu.MetaHardware(precision=self.precision), Batching(case.ranks, case.batch_size, 1)
        self.benchmark: Benchmark[Any] = description.benchmark()(settings, case.facts, batching, hardware, self.group)
        with torch.device("meta"):
            self.model: nn.Module = self.benchmark.model()
        self.model.to("meta")
        if case.benchmark == "oc20":
            joined = buckets.padded([], buckets.Bucket(*(case.batch_size * size for size in _FRAME)))
            self._arrays = {f"0/{name}": torch.from_numpy(array) for name, array in joined.items()}
        else:
            sample = self.benchmark.collate([self.benchmark.made_up(np.random.RandomState(0))])
            self._arrays = {name: one.expand(case.batch_size, *one.shape[1:]) for name, one in sample.items()}

    def batch(self) -> Batch:
        return {name: torch.empty(like.shape, dtype=like.dtype, device="meta") for name, like in self._arrays.items()}


@meta_gpu.imitating()
def eager_counts(case: CountedStep) -> dict[str, Any]:
    """Count the second step. The first makes constants and the optimiser's state."""
    on_meta = OnMeta(case)
    step = TrainStep(on_meta.benchmark, on_meta.model)
    getattr(on_meta.benchmark, "_constants", None)  # DeepCAM sends them from the host, once
    for batch in (on_meta.batch(), on_meta.batch()):
        on_meta.group.collectives = 0
        with counting() as passes:
            step.accumulate(batch)
        gradients = list(step.gradients.sums)
        with counting() as update:
            step.update(0.001)
    for parameter, gradient in zip(step.parameters, gradients, strict=True):
        parameter.grad = gradient
    with counting() as optimizer:
        step.optimizer.step()
    with counting() as validation, torch.no_grad(), on_meta.benchmark.hardware.autocast():
        on_meta.benchmark.score(on_meta.model.eval(), *on_meta.benchmark.pieces(on_meta.batch()))
    return {
        "batch_size": case.batch_size,
        "forward_and_backward": {**passes.figures(), "gflop": passes.total / 1e9},
        "update": update.figures(),
        "optimizer_alone": optimizer.figures(),
        "roofline_ms": 1000 * (passes.seconds + update.seconds),
        "validation": validation.figures(),
        "collectives": on_meta.group.collectives,
        "gradients_mb": _bytes(gradients) / 1e6,
        "to_the_device_mb_per_sample": _bytes(on_meta.batch()) / case.batch_size / 1e6,
    }


def compiled_counts(case: CountedStep) -> dict[str, float]:
    with meta_gpu.imitating():
        on_meta = OnMeta(case)
        trace = inductor_counts.trace_step(on_meta.benchmark, on_meta.model, on_meta.batch())
    return inductor_counts.schedule(trace)


def main(argv: Sequence[str]) -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--eager-only", action="store_true", help="leave out Inductor's counts")
    args = parser.parse_args(argv)
    table = {}
    for name, case in CASES.items():
        if case.benchmark in args.only:
            table[name] = eager_counts(case)
            if not args.eager_only and case.ranks == 1:
                table[name]["compiled"] = compiled_counts(case)
                if case.benchmark != "oc20":
                    with inductor_counts.keeping_layout():
                        table[name]["compiled_in_cudnn_layout"] = compiled_counts(case)
    harness.report({"counts": table}, args.json)
