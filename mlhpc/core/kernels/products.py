"""Matrix products by the faster of PyTorch's two libraries, and convolutions' weight gradients made of them."""

import functools
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from mlhpc.core.distributed.device import cpu_fact

_LEAST_MULTIPLICATIONS = 4e6  # to pay for oneDNN's slower call
_PATCH_BYTES = 2**23  # at a time, so that they stay in the cache


@functools.cache
def has_avx512() -> bool:
    return torch.backends.cpu.get_cpu_capability() == "AVX512"


@functools.cache
def _mkl_is_slow() -> bool:
    """MKL leaves AVX-512 unused on AMD's processors."""
    return has_avx512() and cpu_fact("vendor_id") == "AuthenticAMD" and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def prefers_onednn(left: Tensor, right: Tensor) -> bool:
    return (
        left.is_cpu
        and _mkl_is_slow()
        and left.dtype == right.dtype == torch.float32
        and left.numel() * right.shape[1] >= _LEAST_MULTIPLICATIONS
    )


def product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """left @ right + bias, not for autograd."""
    if not prefers_onednn(left, right):
        return left @ right if bias is None else torch.addmm(bias, left, right)
    if bias is None and not left.is_contiguous() and len(left) > right.shape[1]:
        return product(right.T, left.T).T  # the left one gets copied, so let it be the smaller
    return torch.ops.mkldnn._linear_pointwise(left, right.T, bias, "none", [], "")


def correlate(
    fixed: Tensor, sliding: Tensor, kernel: Sequence[int], stride: int, padding: Sequence[int], dilation: Sequence[int]
) -> Tensor:
    """The weight gradient of a convolution that took `sliding` and whose output's gradient is `fixed`.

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
