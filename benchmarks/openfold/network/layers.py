"""Linear layers with AlphaFold's initialisation, and the means by which large activations are kept cheap."""

import math
from collections.abc import Callable, Sequence
from typing import Literal, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from mlhpc.core.distributed.device import full_precision

T = TypeVar("T")
Init = Literal["lecun", "relu", "glorot", "normal", "gate", "zero"]

MASKED = -3e4  # added to the logit of a masked key. float16 holds it, and a row without any key stays finite
_CUT_DEVIATION = 0.87962566103423978  # of a unit normal that is cut at two deviations
_VALUES_PER_THREAD = 2**18  # in a chunk of rows, so that a module's intermediate results stay in the cache
_LEAST_TO_RECOMPUTE = 2**16  # values; for fewer, the bookkeeping costs more than the memory is worth


class Projection(nn.Linear):
    def __init__(self, inputs: int, outputs: int, init: Init = "lecun", bias: bool = True) -> None:
        self._init = init
        super().__init__(inputs, outputs, bias)

    def reset_parameters(self) -> None:
        if self._init in ("gate", "zero"):
            nn.init.zeros_(self.weight)
        elif self._init == "glorot":
            nn.init.xavier_uniform_(self.weight)
        elif self._init == "normal":
            nn.init.normal_(self.weight, std=self.in_features**-0.5)
        else:
            variance = (2 if self._init == "relu" else 1) / self.in_features
            deviation = math.sqrt(variance) / _CUT_DEVIATION
            nn.init.trunc_normal_(self.weight, std=deviation, a=-2 * deviation, b=2 * deviation)
        if self.bias is not None:
            nn.init.constant_(self.bias, 1.0 if self._init == "gate" else 0.0)


class Norm(nn.LayerNorm):
    """Keeps its input's type. Autocast would widen it to float32, though the kernel sums in float32 anyway."""

    def forward(self, input: Tensor) -> Tensor:
        if input.dtype == self.weight.dtype:
            return super().forward(input)
        with full_precision(input.device):
            weight, bias = self.weight.to(input.dtype), self.bias.to(input.dtype)
            return functional.layer_norm(input, self.normalized_shape, weight, bias, self.eps)


def stacked(*layers: nn.Linear) -> tuple[Tensor, Tensor]:
    """Return the weight and bias that apply several layers to one input in a single product."""
    biases: list[Tensor] = [
        layer.weight.new_zeros(layer.out_features) if layer.bias is None else layer.bias for layer in layers
    ]
    return torch.cat(tuple(layer.weight for layer in layers)), torch.cat(biases)


def key_bias(mask: Tensor, dtype: torch.dtype) -> Tensor:
    return ((1 - mask) * MASKED).to(dtype)


def chunk_rows(values: Tensor) -> list[int]:
    """Return how many rows of [B, rows, ...] to compute at a time. A GPU takes all.

    Each chunk is a row shorter than the one before. glibc gives a freed aligned block only to a smaller request, so
    equal chunks would leave a hole for each of their intermediate results.
    """
    left = values.shape[1]
    if not values.is_cpu or torch.compiler.is_compiling():
        return [left]
    fitting = _VALUES_PER_THREAD * torch.get_num_threads() * left // values.numel()
    size = max(fitting, math.isqrt(2 * left) + 1)
    sizes: list[int] = []
    while left:
        sizes.append(min(size - len(sizes), left))
        left -= sizes[-1]
    return sizes


def chunks(values: Tensor, sizes: list[int] | None = None, dim: int = 1) -> Sequence[Tensor]:
    sizes = sizes or chunk_rows(values)
    return [values] if len(sizes) == 1 else values.split(sizes, dim)


def joined(parts: Sequence[Tensor], dim: int = 1) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), dim)


def lean(function: Callable[..., T], *inputs: Tensor) -> T:
    """Run operations that are cheap to repeat, and keep only `inputs` for the backward pass.

    That pass repeats them, but stops before a final product, which needs its operands and not its result.
    """
    if not torch.is_grad_enabled() or inputs[0].numel() < _LEAST_TO_RECOMPUTE or torch.compiler.is_compiling():
        return function(*inputs)
    return checkpoint(function, *inputs, use_reentrant=False, preserve_rng_state=False)


def one_hot(tokens: Tensor, classes: int) -> Tensor:
    """Encode in float32. Unlike torch's own function, this never reads the tokens back to check them."""
    return (tokens[..., None] == torch.arange(classes, device=tokens.device)).float()
