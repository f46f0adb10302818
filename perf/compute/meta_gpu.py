"""A stand-in for a GPU: meta tensors, with CUDA's autocast, layouts and own kernels imitated.

Meta tensors hold no values, so a step that reads one back, or has a shape that depends on one, raises here.
"""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from mlhpc.core.distributed.collectives import Group
from mlhpc.core.distributed.device import Hardware

META = torch.device("meta")
aten = torch.ops.aten

# Those of autocast's lists for CUDA that the benchmarks meet.
_IN_16_BITS = {"conv2d", "conv3d", "convolution", "linear", "matmul", "__matmul__", "mm", "bmm", "addmm"}
_IN_32_BITS = {"sum", "norm", "pow", "__pow__", "rsqrt", "reciprocal", "cross_entropy"}


class _Autocast(TorchFunctionMode):
    """Casts as CUDA would, while the CPU's autocast flags say that it is on. Those leave meta tensors alone."""

    def __init__(self) -> None:
        super().__init__()
        self._cast_weights: dict[Tensor, Tensor] = {}

    def _lowered(self, tensor: Tensor) -> Tensor:
        if tensor.dtype != torch.float32:
            return tensor
        if not (tensor.is_leaf and tensor.requires_grad):
            return tensor.to(torch.get_autocast_dtype("cpu"))
        if tensor not in self._cast_weights:
            self._cast_weights[tensor] = tensor.to(torch.get_autocast_dtype("cpu"))
        return self._cast_weights[tensor]

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name == "dropout" and kwargs["training"] and kwargs["p"]:
            return torch.native_dropout(args[0], kwargs["p"], True)[0]
        if torch.is_autocast_enabled("cpu") and name in _IN_16_BITS:
            args = tree_map_only(Tensor, self._lowered, args)
        elif torch.is_autocast_enabled("cpu") and name in _IN_32_BITS and args[0].dtype.itemsize == 2:
            args = (args[0].float(), *args[1:])
        return function(*args, **kwargs)


@dataclasses.dataclass(frozen=True)
class MetaHardware(Hardware):
    device: torch.device = META
    on_gpu = True

    def memory_bytes(self) -> int:
        return 80 * 10**9  # an H100's

    def record_event(self) -> None:
        return None

    @contextlib.contextmanager
    def autocast(self) -> Iterator[None]:
        with super().autocast(), _Autocast():
            yield


class MetaGroup(Group):
    """Rank 0 of several, which counts its collectives."""

    def __init__(self, size: int) -> None:
        super().__init__(device=META)
        self.size, self.collectives = size, 0

    def all_reduce(self, tensor: Tensor, op: str = "sum") -> Tensor:
        self.collectives += 1
        return tensor

    def all_gather(self, tensor: Tensor) -> Tensor:
        self.collectives += 1
        return tensor.new_empty((self.size, *tensor.shape))


def _per_channel(x: Tensor, count: int) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape[1], dtype=torch.float32) for _ in range(count))


# Operators without a meta kernel.
_KERNELS = {
    aten.batch_norm_stats: lambda x, *_: _per_channel(x, 2),
    aten.batch_norm_gather_stats_with_counts: lambda x, *_: _per_channel(x, 2),
    aten.batch_norm_elemt: lambda x, *_: torch.empty_like(x),
    aten.batch_norm_backward_reduce: lambda x, *_: _per_channel(x, 4),
    aten.batch_norm_backward_elemt: lambda x, *_: torch.empty_like(x),
    aten._amp_update_scale_: lambda scale, *_: scale,
    aten._fused_sgd_: lambda *_, **__: None,
}


def _channels_last(tensor: Tensor) -> Tensor:
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1) if tensor.dim() > 3 else tensor


class Kernels(TorchDispatchMode):
    """Runs what only a GPU has, and refuses what would make a GPU fail or the host wait."""

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is aten._to_copy.default and kwargs.get("non_blocking"):  # the step's scalars, which arrive later
            return torch.zeros(args[0].shape)
        tensors = [leaf for leaf in tree_leaves([args, kwargs]) if isinstance(leaf, Tensor) and leaf.dim()]
        if not all(tensor.is_meta for tensor in tensors):
            raise RuntimeError(f"{function} got a tensor of the host's")
        result = _KERNELS.get(function.overloadpacket, function)(*args, **kwargs)
        if function.overloadpacket in (aten.convolution, aten.convolution_backward):  # cuDNN keeps the layout
            return tree_map_only(Tensor, _channels_last, result)
        return result


@contextlib.contextmanager
def imitating() -> Iterator[None]:
    """Let the meta device pass for one that has autocast and fused optimisers."""

    def as_cpu(function: Any) -> Any:
        def patched(device_type: str, *args: Any, **kwargs: Any) -> Any:
            return function("cpu" if device_type == "meta" else device_type, *args, **kwargs)

        return patched

    with contextlib.ExitStack() as patches:
        for owner, name in (
            (torch, "autocast"),
            (torch.amp, "autocast"),  # as activation checkpoints call it
            (torch, "get_autocast_dtype"),
            (torch.amp, "is_autocast_available"),
        ):
            patches.enter_context(mock.patch.object(owner, name, as_cpu(getattr(owner, name))))
        is_enabled = torch.is_autocast_enabled
        patches.enter_context(
            mock.patch("torch.is_autocast_enabled", lambda *kind: as_cpu(is_enabled)(*kind) if kind else is_enabled())
        )
        patches.enter_context(mock.patch("torch.optim.adam._device_dtype_check_for_fused"))
        yield
