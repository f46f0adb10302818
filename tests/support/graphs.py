"""A stand-in for CUDA graphs on a CPU: the same operators on the same memory, with every Python value frozen."""

import contextlib
import dataclasses
import types

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves

from mlhpc.core.distributed.device import Hardware

_FORBIDDEN = "operation not permitted when stream is capturing"


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _written(function, args, kwargs):
    if function is torch.ops.aten.native_batch_norm.default:  # its schema hides that it updates the statistics
        return _tensors(args[3:5])
    given = {**dict(zip((argument.name for argument in function._schema.arguments), args, strict=False)), **kwargs}
    names = [each.name for each in function._schema.arguments if each.alias_info and each.alias_info.is_write]
    return _tensors([given.get(name) for name in names])


class Graph(TorchDispatchMode):
    """A real capture runs nothing. This one must, to learn the shapes, so it undoes what it wrote."""

    def __init__(self):
        super().__init__()
        self.calls, self.undo, self.replays, self.is_reset = [], [], 0, False

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default):
            raise RuntimeError(_FORBIDDEN)
        written = _written(function, args, kwargs)
        self.undo += [(tensor.data, tensor.data.clone()) for tensor in written]
        result = function(*args, **kwargs)
        is_view = function.is_view and function.overloadpacket is not torch.ops.aten.to  # which may also copy
        if "profiler" not in str(function) and not is_view and torch.Tag.inplace_view not in function.tags:
            self.calls.append((function, args, kwargs, [] if written and not _is_norm(function) else _tensors(result)))
        return result

    @torch.no_grad()
    def replay(self):
        assert not self.is_reset
        self.replays += 1
        for function, args, kwargs, outputs in self.calls:
            for output, value in zip(outputs, _tensors(function(*args, **kwargs)), strict=False):
                output.data.copy_(value)

    def reset(self):
        if isinstance(_get_current_dispatch_mode(), Graph):
            raise RuntimeError(_FORBIDDEN)
        self.is_reset = True


def _is_norm(function):
    return function is torch.ops.aten.native_batch_norm.default


@dataclasses.dataclass(frozen=True)
class GraphHardware(Hardware):
    graphs: bool = True
    captured: list = dataclasses.field(default_factory=list)

    @property
    def module(self):
        return types.SimpleNamespace(graph_pool_handle=tuple, synchronize=lambda device: None)

    def new_graph(self):
        self.captured.append(Graph())
        return self.captured[-1]

    @contextlib.contextmanager
    def capturing(self, graph, pool=None):
        with graph:
            yield
        for tensor, before in reversed(graph.undo):
            tensor.copy_(before)
        graph.undo.clear()
