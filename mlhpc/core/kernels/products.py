"""Matrix products by the faster of PyTorch's two libraries, and convolutions' weight gradients made of them."""

import functools
import itertools
import os
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from mlhpc.cluster.node import cpu_fact

_LEAST_MULTIPLICATIONS = 4e6  # to pay for oneDNN's slower call
_PATCH_BYTES = 2**23  # at a time, so that they stay in the cache
_CACHED_KERNELS = 48  # enough for the layers of one batch


def limit_kernel_caches() -> None:
    """Have oneDNN keep few kernels, for a model whose shapes never repeat. It reads these when it is first used.

    Its two caches would otherwise fill with a thousand kernels each, which take and pin more than a gigabyte.
    """
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, str(_CACHED_KERNELS))


@functools.cache
def has_avx512() -> bool:
    return torch.backends.cpu.get_cpu_capability() == "AVX512"


@functools.cache
def _mkl_is_slow() -> bool:
    """Return whether MKL leaves AVX-512 unused here, as it does on AMD's processors."""
    return has_avx512() and cpu_fact("vendor_id") == "AuthenticAMD" and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def _is_large(multiplications: int) -> bool:
    """Tell whether a size is large. A symbolic size always is, since comparing it would specialise the trace."""
    return isinstance(multiplications, torch.SymInt) or multiplications >= _LEAST_MULTIPLICATIONS


def prefers_onednn(left: Tensor, right: Tensor) -> bool:
    return (
        left.is_cpu
        and _mkl_is_slow()
        and left.dtype == right.dtype == torch.float32
        and _is_large(left.numel() * right.shape[1])
    )


def product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return left @ right + bias, outside autograd."""
    if not prefers_onednn(left, right):
        return left @ right if bias is None else torch.addmm(bias, left, right)
    if bias is None and not left.is_contiguous() and left.shape[0] > right.shape[1]:
        return product(right.T, left.T).T  # the left one gets copied, so let it be the smaller
    return _onednn_product(left, right, bias)


@torch.library.custom_op("mlhpc::onednn_product", mutates_args=())
def _onednn_product(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    """Multiply through oneDNN. This is a custom operator, since Inductor needs oneDNN's matrix to be constant."""
    return torch.ops.mkldnn._linear_pointwise(left, right.T, bias, "none", [], "")


_onednn_product.register_fake(lambda left, right, bias: left.new_empty(left.shape[0], right.shape[1]))


def correlate(
    fixed: Tensor, sliding: Tensor, kernel: Sequence[int], stride: int, padding: Sequence[int], dilation: Sequence[int]
) -> Tensor:
    """Return the weight gradient of a convolution that took `sliding` and whose output's gradient is `fixed`.

    oneDNN's own runs at a sixth to two thirds of a product's rate where the layer is wide, strided or on AVX2.
    """
    if stride == 1 and sliding.shape[1] > fixed.shape[1] and sliding.shape[2:] == fixed.shape[2:]:
        swapped = correlate(sliding, fixed, kernel, stride, padding, dilation)  # has the smaller patches
        return swapped.transpose(0, 1).flip(list(range(2, fixed.dim())))
    fixed, sliding = fixed.movedim(1, -1), sliding.movedim(1, -1)
    if kernel[0] == 1:  # samples and planes are then alike, and few planes can share a product
        fixed, sliding = fixed.flatten(0, 1)[None], sliding[:, ::stride].flatten(0, 1)[None]
    steps = [1 if kernel[0] == 1 else stride, *[stride] * (len(kernel) - 1)]
    spans = [(size - 1) * gap + 1 for size, gap in zip(kernel, dilation, strict=True)]
    sides = [width for width in reversed(padding[1:]) for _ in range(2)]
    columns = sliding.shape[-1] * torch.Size(kernel).numel()
    planes = max(1, _PATCH_BYTES // (sliding.itemsize * columns * fixed.shape[2:-1].numel()))

    total = torch.zeros(fixed.shape[-1], columns)
    for sample, first in itertools.product(range(len(fixed)), range(0, fixed.shape[1], planes)):
        part = fixed[sample, first : first + planes]
        low = first * steps[0] - padding[0]
        high = low + (len(part) - 1) * steps[0] + spans[0]
        patches = sliding[sample, max(low, 0) : high]
        patches = functional.pad(patches, (0, 0, *sides, max(-low, 0), max(high - sliding.shape[1], 0)))
        for axis, (span, step, gap) in enumerate(zip(spans, steps, dilation, strict=True)):
            patches = patches.unfold(axis, span, step)[..., ::gap]
        total += product(part.flatten(0, -2).T, patches.movedim(len(kernel), -1).reshape(-1, columns))
    return total.view(len(total), *kernel, -1).movedim(-1, 1)
