"""Compiling a whole function of a model and a batch, its backward passes included, once for batches of any size.

`torch.compile` refuses a loss that is itself a gradient. `make_fx` records the operators that such a function runs, and
Inductor compiles that record. The compiler's modules take seconds to import, so they are imported late.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mlhpc.core.distributed.device import full_precision
from mlhpc.errors import InputError

Tensors = dict[str, Tensor]
Function = Callable[[Tensors], Sequence[Any]]


class _Bound(nn.Module):
    """Lets `functional_call` replace the model's tensors while the function runs."""

    def __init__(self, function: Function, model: nn.Module) -> None:
        super().__init__()
        self.model, self.forward = model, function


def _sum_without_limit(x: Tensor, dim: list[int] | None = None, keepdim: bool = False, dtype: Any = None) -> Any:
    """Sum in a way that suits any size. Inductor's float32 sum for CPUs is specialised at 4,096 terms."""
    axes = dim or range(x.dim())
    if dtype is torch.float64 or not x.is_floating_point() or all(isinstance(x.shape[axis], int) for axis in axes):
        return NotImplemented
    if x.dim() == 2 and dim == [0]:  # a bias's gradient
        return (x.new_ones(1, x.shape[0]) @ x).view([1, -1] if keepdim else [-1]).to(dtype or x.dtype)
    return torch.sum(x, dim, keepdim, dtype=torch.float64).to(dtype or x.dtype)


class Trace:
    """The operators that `function` runs. The first `dynamic_axes[name]` sizes of each input are symbols."""

    def __init__(self, function: Function, model: nn.Module, example: Tensors, dynamic_axes: Mapping[str, int]) -> None:
        from torch._dynamo.source import LocalSource
        from torch._subclasses import FakeTensorMode
        from torch.fx.experimental.proxy_tensor import make_fx
        from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext

        bound = _Bound(function, model)
        state = {**dict(bound.named_parameters()), **dict(bound.named_buffers())}
        self.state, self.shapes = list(state.values()), ShapeEnv(duck_shape=False)
        mode = FakeTensorMode(shape_env=self.shapes)

        def symbolic(name: str, tensor: Tensor) -> Tensor:
            axes = [
                DimDynamic.DYNAMIC if axis < dynamic_axes[name] else DimDynamic.STATIC for axis in range(tensor.dim())
            ]
            return mode.from_tensor(tensor, source=LocalSource(name), symbolic_context=StatelessSymbolicContext(axes))

        def flat(*tensors: Tensor) -> Any:
            inputs = dict(zip(example, tensors[len(state) :], strict=True))
            return tuple(torch.func.functional_call(bound, dict(zip(state, tensors, strict=False)), (inputs,)))

        self.inputs = {name: symbolic(name, tensor.clone()) for name, tensor in example.items()}
        self.arguments = [
            *(mode.from_tensor(tensor, static_shapes=True) for tensor in self.state),
            *self.inputs.values(),
        ]
        sums = [torch.ops.aten.sum.default, torch.ops.aten.sum.dim_IntList] if self.state[0].is_cpu else []
        with mode:
            self.graph = make_fx(flat, dict.fromkeys(sums, _sum_without_limit))(*self.arguments)


class Compiled:
    """Calls `function` as one compiled graph, which is made at the first call.

    Inputs with a size of 0 or 1, or too large for the kernels' 32-bit indices, run without it. The function must depend
    on nothing that changes but its inputs and the model's tensors, and must change none of them.
    """

    def __init__(self, function: Function, model: nn.Module, dynamic_axes: Mapping[str, int]) -> None:
        self._function, self._model, self._dynamic_axes = function, model, dynamic_axes
        self._kernel: Any = None

    def __call__(self, inputs: Tensors) -> Sequence[Any]:
        inputs = {name: inputs[name] for name in self._dynamic_axes}
        sizes = self._dynamic_sizes(inputs)
        if min(sizes) < 2:
            return self._function(inputs)
        if self._kernel is None:
            self._compile(inputs)
        if self._guards and not self._shapes.evaluate_guards_expression(self._guards, sizes):
            return self._function(inputs)
        with torch.no_grad(), full_precision(self._state[0].device):  # the graph holds autocast's casts
            return self._kernel(*self._state, *inputs.values())

    def _dynamic_sizes(self, inputs: Tensors) -> list[Any]:
        return [size for name, axes in self._dynamic_axes.items() for size in inputs[name].shape[:axes]]

    def _compile(self, example: Tensors) -> None:
        from torch import _inductor
        from torch.fx.experimental.symbolic_shapes import is_concrete_int

        trace = Trace(self._function, self._model, example, self._dynamic_axes)
        if any(map(is_concrete_int, self._dynamic_sizes(trace.inputs))):  # no other batch would be compiled
            raise InputError(
                f"compile=true needs a trace for batches of any size, and torch {torch.__version__} has fixed their "
                "sizes; upgrade torch, or set compile=false"
            )
        self._state, self._shapes = trace.state, trace.shapes
        with torch.no_grad(), full_precision(self._state[0].device):
            self._kernel = _inductor.compile(trace.graph, list(trace.arguments))
        self._guards = self._shapes.produce_guards_expression(self._dynamic_sizes(trace.inputs))


def require_compiler(device: torch.device) -> None:
    """Compile a tiny function, and refuse the run if this node cannot."""
    try:
        torch.compile(lambda x: x + 1, fullgraph=True)(torch.zeros(2, device=device))
    except RuntimeError as error:
        cause = next((line for line in str(error).splitlines() if line.strip() and not line.endswith(":")), "")
        needed = "a C++ compiler (g++, or $CXX)" if device.type == "cpu" else "Triton and a C compiler (gcc, or $CC)"
        raise InputError(
            f"compile=true needs {needed}, and a trial failed here ({cause}); install that, or set compile=false"
        ) from None
