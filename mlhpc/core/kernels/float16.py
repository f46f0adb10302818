"""float16 products on a CPU. Few have instructions for them, and PyTorch's own loops are tens of times slower.

They are worked out in float32 and rounded, which is what a GPU's tensor cores give. A GPU's default precision can thus
be tried without one.
"""

import contextlib
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from mlhpc.core.distributed.device import Hardware

_aten = torch.ops.aten
_PRODUCTS = {
    operator.default for operator in (_aten.mm, _aten.addmm, _aten.bmm, _aten.convolution, _aten.convolution_backward)
}


class _InFloat32(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _PRODUCTS or args[0].dtype != torch.float16:
            return func(*args, **(kwargs or {}))
        result = func(*tree_map_only(Tensor, Tensor.float, args), **(kwargs or {}))
        return tree_map_only(Tensor, Tensor.half, result)


def fast_products(hardware: Hardware, is_compiled: bool) -> contextlib.AbstractContextManager[object]:
    """Return the context for forward and backward passes. `torch.compile` does nothing inside a dispatch mode."""
    if hardware.precision != "fp16" or hardware.on_gpu or is_compiled:
        return contextlib.nullcontext()
    return _InFloat32()
