"""CosmoFlow's network.

Bias and LeakyReLU commute with max pooling, so here they follow it, on an eighth of the data. The files are channel
last, as Keras is; a permuted view hands them to the convolutions, and back to the flatten, without a copy.
"""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from mlhpc.benchmarks.cosmoflow.data import TARGETS
from mlhpc.benchmarks.cosmoflow.pooling import pool, pooled_in_slabs, slab_depth
from mlhpc.benchmarks.cosmoflow.settings import CosmoFlowHparams
from mlhpc.core.distributed.device import full_precision
from mlhpc.core.kernels.convolution import convolve
from mlhpc.errors import InputError

_SLOPE = 0.3
_OUTPUT_SCALE = 1.2


def normalised(counts: Tensor, apply_log: bool) -> Tensor:
    """Return the network's input in float32: 16-bit floats would round large counts, and 32767 + 1 overflows int16."""
    x = counts.to(torch.float32, copy=True)
    return x.log1p_() if apply_log else x.div_(x.mean((1, 2, 3, 4), keepdim=True))


class CosmoFlowNet(nn.Module):
    def __init__(self, shape: Sequence[int], hparams: CosmoFlowHparams, channels_last: bool = True) -> None:
        super().__init__()
        *sides, channels = shape
        depth = hparams.n_conv_layers
        if min(sides) < 2**depth:
            raise InputError(
                f"samples of shape {tuple(shape)} are too small for {depth} poolings; "
                f"use sides of {2**depth} or more, or lower hparams.n_conv_layers"
            )
        widths = [channels, *(hparams.conv_size * 2**layer for layer in range(depth))]
        sizes = [widths[-1] * math.prod(side >> depth for side in sides), hparams.fc1_size, hparams.fc2_size]
        self.convolutions = nn.ModuleList(
            nn.Conv3d(inputs, outputs, hparams.kernel_size) for inputs, outputs in itertools.pairwise(widths)
        )
        self.hidden = nn.ModuleList(nn.Linear(inputs, outputs) for inputs, outputs in itertools.pairwise(sizes))
        self.head = nn.Linear(sizes[-1], TARGETS)
        self.dropout = nn.Dropout(hparams.dropout)
        for name, parameter in self.named_parameters():
            (nn.init.zeros_ if name.endswith("bias") else nn.init.xavier_uniform_)(parameter)
        self._layout = torch.channels_last_3d if channels_last else torch.contiguous_format
        self.convolutions.to(memory_format=self._layout)  # type: ignore[call-overload]

    def _pooled_convolution(self, x: Tensor, weight: Tensor) -> Tensor:
        width = weight.shape[2]
        if x.is_cpu and x.shape[2] < width:
            # In bfloat16, oneDNN 3.12 reads unset memory for the weight gradient of an input this shallow.
            with full_precision(x.device):
                return pool(functional.conv3d(x.float(), weight, padding="same"))
        if width % 2 == 0:
            return pool(functional.conv3d(x, weight, padding="same"))
        if self._layout is torch.channels_last_3d and (planes := slab_depth(x, weight)):
            return pooled_in_slabs(x, weight, planes)
        return pool(convolve(x, weight))

    def forward(self, x: Tensor) -> Tensor:
        """Predict the four parameters from normalised [batch, side, side, side, channel]."""
        x = x.permute(0, 4, 1, 2, 3).contiguous(memory_format=self._layout)
        for layer in self.convolutions:
            assert isinstance(layer, nn.Conv3d) and layer.bias is not None
            x = self._pooled_convolution(x, layer.weight)
            x = functional.leaky_relu_(x + layer.bias.to(x.dtype).view(-1, 1, 1, 1), _SLOPE)
        x = x.permute(0, 2, 3, 4, 1).flatten(1)
        for layer in self.hidden:
            x = self.dropout(functional.leaky_relu(layer(x), _SLOPE))
        with full_precision(x.device):  # the metric hovers near its target
            return _OUTPUT_SCALE * torch.tanh(self.head(x.float()))
