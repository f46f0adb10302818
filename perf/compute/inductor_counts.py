"""What Inductor would make of a training step for an H100, found without one. All of this uses private interfaces."""

import contextlib
import types
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch._prims_common import suggest_memory_format
from torch.utils._pytree import tree_map_only

from mlhpc.benchmarks.oc20.graph import DYNAMIC_AXES
from mlhpc.core.benchmark.base import Batch, Benchmark
from mlhpc.core.kernels.tracing import Trace

_CUDA = torch.device("cuda", 0)
_H100 = types.SimpleNamespace(
    name="H100",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    warp_size=32,
    total_memory=80 * 2**30,
    L2_cache_size=50 * 2**20,
    gcnArchName="H100",
)
_STUBS = {
    "torch.cuda._lazy_init": None,
    "torch.cuda.device_count": 1,
    "torch.cuda.current_device": 0,
    "torch.cuda._get_device_properties": _H100,
    "torch._inductor.scheduler.has_triton": True,
}


@contextlib.contextmanager
def keeping_layout() -> Iterator[None]:
    """Have fake convolutions give channels last if they are given it, as cuDNN does and a torch without it does not."""

    def output_layout(x: Tensor, weight: Tensor, backend: Any) -> torch.memory_format:
        layout = torch.channels_last if weight.dim() == 4 else torch.channels_last_3d
        return layout if layout in map(suggest_memory_format, (x, weight)) else torch.contiguous_format

    # Fake tensors share a cache of results, which would give the layouts of an earlier count.
    with (
        mock.patch("torch._C._conv_determine_backend_memory_format", output_layout),
        mock.patch("torch._subclasses.fake_tensor.FakeTensorMode.cache", {}),
    ):
        yield


def trace_step(benchmark: Benchmark[Any], model: nn.Module, batch: Batch) -> Trace:
    """Trace both passes as one graph. For the convolutional models, `torch.compile` would make one of each."""
    (piece,) = benchmark.pieces(batch)
    held = getattr(benchmark, "_constants", ())  # DeepCAM's. A trace may use no tensor but its inputs
    constants = {f"constant{index}": value for index, value in enumerate(held) if value is not None}

    def passes(inputs: Batch) -> list[Any]:
        vars(benchmark)["_constants"] = [inputs.get(f"constant{index}") for index in range(len(held))]
        with benchmark.hardware.autocast():
            total = benchmark.loss(model, dict(inputs)).total
        parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        return [total.detach(), *torch.autograd.grad(total, parameters, inputs["factor"])]

    inputs = {**piece, **constants, "factor": torch.empty((), device="meta")}
    return Trace(passes, model, inputs, {name: DYNAMIC_AXES.get(name, 0) for name in inputs})


class _Scheduled(BaseException):
    pass


def schedule(trace: Trace) -> dict[str, float]:
    """Return the calls and the bytes of Inductor's schedule for the trace."""
    from torch._inductor.compile_fx import compile_fx

    options = {"force_disable_caches": True, "compile_threads": 1, "use_joint_graph_passes": False}
    try:
        with torch.no_grad():
            compile_fx(trace.graph, list(trace.arguments), _schedule_for_cuda, options)
    except _Scheduled as scheduled:
        return scheduled.args[0]
    raise AssertionError("Inductor was not reached")


def _schedule_for_cuda(graph: torch.fx.GraphModule, inputs: list[Any], **_: Any) -> None:
    """Take over once the graph is decomposed, which a torch without CUDA can do only on the meta device."""
    from torch._inductor.compile_fx import record_original_output_strides
    from torch._inductor.debug import DebugContext
    from torch._inductor.graph import GraphLowering
    from torch._inductor.virtualized import V

    def moved_to_cuda(tensor: Tensor) -> Tensor:
        with tensor.fake_mode:
            return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=_CUDA)

    with contextlib.ExitStack() as stack:
        for target, value in _STUBS.items():
            stack.enter_context(mock.patch(target, return_value=value, create=True))
        inputs = tree_map_only(Tensor, moved_to_cuda, inputs)
        for node in graph.graph.nodes:
            node.meta["val"] = tree_map_only(Tensor, moved_to_cuda, node.meta.get("val"))
            if "device" in node.kwargs:
                node.update_kwarg("device", _CUDA)
        graph.recompile()
        record_original_output_strides(graph)
        mode = inputs[0].fake_mode
        lowering = GraphLowering(graph, inputs, mode.shape_env, graph_id=0, is_inference=True)
        stack.enter_context(V.set_graph_handler(lowering))
        stack.enter_context(DebugContext())
        lowering.run(*inputs)
        lowering.init_wrapper_code()
        lowering._update_scheduler()
        moved, per_call, _ = lowering.count_bytes()
    raise _Scheduled({"calls": sum(elements > 0 for _, elements in per_call), "gb": moved / 1e9})
