"""Convolutions of width 3 with half the multiplications, for float32 on a CPU.

Winograd's F(4, 3) is applied along the first spatial axis alone: four planes of output then take six convolutions of
one plane each, where they would take twelve. These are still large enough for oneDNN to run them at its full rate,
which the many small products of a transform along every axis are not. The transforms cost about two bits, which
bfloat16 cannot spare.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from mlhpc.core.kernels.geometry import Geometry

_TILE, _POINTS = 4, 6


def _transforms(points: Sequence[float]) -> tuple[Tensor, Tensor, Tensor]:
    """Return the input, kernel and output transforms that evaluate polynomials at these points and infinity."""

    def evaluation(terms: int) -> Tensor:
        rows = [[point**power for power in range(terms)] for point in points]
        return torch.tensor([*rows, [0] * (terms - 1) + [1]], dtype=torch.float64)

    return torch.linalg.inv(evaluation(_POINTS)).T.float(), evaluation(3).float(), evaluation(_TILE).float()


_INPUT, _KERNEL, _OUTPUT = _transforms([0, 1, -1, 0.5, -2])  # these round less than the usual 2 and -2


def suits(x: Tensor, weight: Tensor, dilation: int) -> bool:
    """Tell whether Winograd is faster here. It needs many channels, and tiles that do not stick out far."""
    covered = math.ceil(x.shape[2] / (_TILE * dilation)) * _TILE * dilation
    return (
        x.dtype == weight.dtype == torch.float32
        and set(weight.shape[2:]) == {3}
        and min(weight.shape[:2]) >= 32
        and covered <= 1.25 * x.shape[2]
    )


class _Tiling:
    """With a dilation, each run of that many planes is treated as one."""

    def __init__(self, x: Tensor, dilation: int) -> None:
        self.samples, _, self.planes, *self.sides = x.shape
        self.dilation, self.tiles = dilation, math.ceil(self.planes / (_TILE * dilation))
        self.runs, rest = math.ceil(self.planes / dilation), len(self.sides)
        self.geometry = Geometry([0, *[dilation] * rest], [1, *[dilation] * rest])  # of the six convolutions

    def _windows(self, matrix: Tensor) -> Iterator[tuple[int, int, slice, Tensor]]:
        """Yield each sample and tile, the runs that it covers, and the columns of `matrix` that miss the padding."""
        width = matrix.shape[1]
        for sample in range(self.samples):
            for tile in range(self.tiles):
                first = _TILE * tile - (width - _TILE) // 2
                low, high = max(first, 0), min(first + width, self.runs)
                yield sample, tile, slice(low, high), matrix[:, low - first : high - first]

    def spread(self, x: Tensor, matrix: Tensor) -> Tensor:
        """Transform to [point, plane, channel, 1, *sides]: a batch of planes per point, channel last in memory."""
        rows = x.movedim(1, -1).reshape(self.samples, self.planes, -1)
        if missing := self.runs * self.dilation - self.planes:
            rows = functional.pad(rows, (0, 0, 0, missing))
        rows = rows.reshape(self.samples, self.runs, -1)
        points = x.new_empty(_POINTS, self.samples, self.tiles, rows.shape[2])
        for sample, tile, runs, columns in self._windows(matrix):
            torch.mm(columns, rows[sample, runs], out=points[:, sample, tile])
        return points.view(_POINTS, -1, 1, *self.sides, x.shape[1]).movedim(-1, 2)

    def gather(self, points: Sequence[Tensor], matrix: Tensor) -> Tensor:
        """Apply the transpose of `spread`."""
        channels = points[0].shape[1]
        flat = [point.movedim(1, -1).reshape(self.samples, self.tiles, -1) for point in points]
        overlapping = matrix.shape[1] > _TILE
        rows = (flat[0].new_zeros if overlapping else flat[0].new_empty)(self.samples, self.runs, flat[0].shape[2])
        for sample, tile, runs, columns in self._windows(matrix):
            stacked = torch.stack([point[sample, tile] for point in flat])
            rows[sample, runs].addmm_(columns.T, stacked, beta=int(overlapping))
        return rows.view(self.samples, -1, *self.sides, channels)[:, : self.planes].movedim(-1, 1)


def _kernels(weight: Tensor) -> Tensor:
    """Return the transformed kernels, as [point, output, input, 1, *sides]."""
    taps = weight.movedim(1, -1).transpose(0, 1)
    return (_KERNEL @ taps.reshape(3, -1)).view(_POINTS, len(weight), 1, *taps.shape[2:]).movedim(-1, 2)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, dilation: int) -> Tensor:
        ctx.save_for_backward(x, weight)  # its transform is half as large again, and cheap to make anew
        ctx.tiling = tiling = _Tiling(x, dilation)
        pairs = zip(tiling.spread(x, _INPUT), _kernels(weight), strict=True)
        return tiling.gather([tiling.geometry.forward(*pair) for pair in pairs], _OUTPUT)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        (x, weight), tiling = ctx.saved_tensors, ctx.tiling
        gradients, inputs, kernels = tiling.spread(gradient, _OUTPUT), tiling.spread(x, _INPUT), _kernels(weight)
        triples = zip(gradients, inputs, kernels, strict=True)
        for_kernels = torch.stack([tiling.geometry.weight_gradient(*triple).movedim(1, -1) for triple in triples])
        for_taps = (_KERNEL.T @ for_kernels.view(_POINTS, -1)).view(3, len(weight), *for_kernels.shape[3:])
        for place, point, kernel in zip(inputs, gradients, kernels, strict=True):
            place.copy_(tiling.geometry.input_gradient(point, place, kernel))  # the inputs are spent
        del gradients, triples, point
        return tiling.gather(inputs.unbind(), _INPUT), for_taps.transpose(0, 1).movedim(-1, 1), None


def convolve(x: Tensor, weight: Tensor, dilation: int = 1) -> Tensor:
    return _Convolution.apply(x, weight, dilation)
