"""DeepLabv3+ with an Xception encoder, under the reference's parameter names.

Unlike the reference, it takes any input whose sides are multiples of 16: the pooled branch is broadcast, not tiled to
a fixed size. The reference's decoder initialiser is never called, so PyTorch's defaults stand there.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import relu_
from torch.utils.checkpoint import checkpoint

from mlhpc.benchmarks.deepcam.batch_norm import BatchNorm
from mlhpc.benchmarks.deepcam.data import CLASSES
from mlhpc.core.distributed.device import autocast_type, full_precision
from mlhpc.core.kernels.convolution import convolve

_MIDDLE_BLOCKS = range(4, 20)
_ATROUS_RATES = (1, 6, 12, 18)
_WORTH_REMAKING = 2**22  # bytes of an activation


class Convolution(nn.Conv2d):
    def forward(self, x: Tensor) -> Tensor:
        if self.groups > 1:
            return super().forward(x)
        return convolve(x, self.weight, self.stride[0], self.dilation[0])


class Doubling(nn.ConvTranspose2d):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, 3, stride=2, padding=1, output_padding=1, bias=False)

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        return convolve(x, self.weight, stride=2, transposed=True)


def _conv(inputs: int, outputs: int, kernel: int, stride: int = 1, dilation: int = 1, groups: int = 1) -> nn.Conv2d:
    return Convolution(inputs, outputs, kernel, stride, dilation * (kernel // 2), dilation, groups, bias=False)


def _norm_and_relu(channels: int) -> list[nn.Module]:
    return [BatchNorm(channels), nn.ReLU(inplace=True)]


class Separable(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int = 1, dilation: int = 1) -> None:
        super().__init__()
        self.conv1 = _conv(inputs, inputs, 3, stride, dilation, groups=inputs)
        self.pointwise = _conv(inputs, outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_cpu:
            return self._plain(x)
        if self.conv1.dilation != (1, 1):
            # In bfloat16, oneDNN 3.12 reads unset memory for the weight gradient of a dilated depthwise convolution.
            with full_precision(x.device):
                x = self.conv1(x.float())
            return self.pointwise(x)
        if x.requires_grad and x.nbytes >= _WORTH_REMAKING and not autocast_type(x.device):
            # Only the depthwise half runs again: it has few operations, and its output is large.
            return checkpoint(self._plain, x, use_reentrant=False, preserve_rng_state=False)
        return self._plain(x)

    def _plain(self, x: Tensor) -> Tensor:
        return self.pointwise(self.conv1(x))


class Widening(nn.Module):
    """Blocks 1, 2, 3 and 20. No ReLU comes before their last convolution, and no batch norm after it."""

    def __init__(self, inputs: int, between: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.skip, self.skipbn = _conv(inputs, outputs, 1, stride), BatchNorm(outputs)
        first = [Separable(inputs, between), *_norm_and_relu(between)]
        self.rep = nn.Sequential(
            *first, Separable(between, outputs), BatchNorm(outputs), Separable(outputs, outputs, stride)
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.rep(x).add_(self.skipbn(self.skip(x)))


class Middle(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        layers = [layer for _ in range(3) for layer in (Separable(width, width), *_norm_and_relu(width))]
        self.rep = nn.Sequential(*layers[:-1])

    def forward(self, x: Tensor) -> Tensor:
        return self.rep(x).add_(x)


class Xception(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = _conv(channels, 32, 3, stride=2), BatchNorm(32)
        self.conv2, self.bn2 = _conv(32, 64, 3), BatchNorm(64)
        self.block1, self.block2 = Widening(64, 128, 128, stride=2), Widening(128, 256, 256, stride=2)
        self.block3 = Widening(256, 728, 728, stride=2)
        for number in _MIDDLE_BLOCKS:
            self.add_module(f"block{number}", Middle(728))
        self.block20 = Widening(728, 728, 1024, stride=1)
        self.conv3, self.bn3 = Separable(1024, 1536, dilation=2), BatchNorm(1536)
        self.conv4, self.bn4 = Separable(1536, 1536, dilation=2), BatchNorm(1536)
        self.conv5, self.bn5 = Separable(1536, 2048, dilation=2), BatchNorm(2048)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        x = relu_(self.bn2(self.conv2(relu_(self.bn1(self.conv1(x))))))
        x = low_level = relu_(self.block1(x))  # the reference taps it earlier, but then rectifies it in place
        for number in range(2, 20):
            x = relu_(getattr(self, f"block{number}")(x))
        x = self.block20(x)
        for convolution, norm in ((self.conv3, self.bn3), (self.conv4, self.bn4), (self.conv5, self.bn5)):
            x = relu_(norm(convolution(x)))
        return x, low_level


class Atrous(nn.Module):
    def __init__(self, rate: int) -> None:
        super().__init__()
        self.atrous_convolution, self.bn = _conv(2048, 256, 1 if rate == 1 else 3, dilation=rate), BatchNorm(256)

    def forward(self, x: Tensor) -> Tensor:
        return relu_(self.bn(self.atrous_convolution(x)))


class Affine(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weights, self.bias = nn.Parameter(torch.ones(channels, 1, 1)), nn.Parameter(torch.zeros(channels, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        return (self.weights * x + self.bias).to(x.dtype)


class GlobalPool(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.global_average_pool = nn.Sequential(nn.AdaptiveAvgPool2d(1), _conv(2048, 256, 1), Affine(256), nn.ReLU())

    def forward(self, x: Tensor) -> Tensor:
        return self.global_average_pool(x)


class Bottleneck(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.aspp1, self.aspp2, self.aspp3, self.aspp4 = map(Atrous, _ATROUS_RATES)
        self.global_avg_pool = GlobalPool()
        self.conv, self.bn = _conv(1280, 256, 1), BatchNorm(256)

    def forward(self, x: Tensor) -> Tensor:
        branches = [branch(x) for branch in (self.aspp1, self.aspp2, self.aspp3, self.aspp4)]
        pooled = torch.empty_like(branches[0]).copy_(self.global_avg_pool(x))  # in their layout, for the join to keep
        return relu_(self.bn(self.conv(torch.cat([*branches, pooled], dim=1))))


class Decoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.deconv1 = nn.Sequential(Doubling(256, 256), *_norm_and_relu(256), Doubling(256, 256), *_norm_and_relu(256))
        self.conv1 = nn.Sequential(
            _conv(304, 256, 3), *_norm_and_relu(256), _conv(256, 256, 3), *_norm_and_relu(256), nn.Conv2d(256, 256, 1)
        )
        self.deconv2 = nn.Sequential(Doubling(256, 256), *_norm_and_relu(256))
        self.last_deconv = nn.Sequential(Doubling(256, CLASSES))

    def forward(self, x: Tensor, low_level: Tensor) -> Tensor:
        x = self.deconv2(self.conv1(torch.cat([self.deconv1(x), low_level], dim=1)))
        with full_precision(x.device):  # in 16 bits, close logits would tie before the argmax
            return self.last_deconv(x.float())


class DeepLab(nn.Module):
    def __init__(self, channels: int, channels_last: bool = False) -> None:
        super().__init__()
        self.xception_features, self.bottleneck = Xception(channels), Bottleneck()
        self.conv2, self.bn2 = _conv(128, 48, 1), BatchNorm(48)
        self.upsample = Decoder()
        for name, layer in self.named_modules():
            if isinstance(layer, nn.Conv2d) and (name.startswith("xception") or name.endswith("atrous_convolution")):
                nn.init.kaiming_normal_(layer.weight)
        self._layout = torch.channels_last if channels_last else torch.contiguous_format
        self.to(memory_format=self._layout)  # type: ignore[call-overload]

    def forward(self, x: Tensor) -> Tensor:
        """Return the logits of normalised fields of [batch, channel, row, column]."""
        features, low_level = self.xception_features(x.contiguous(memory_format=self._layout))
        return self.upsample(self.bottleneck(features), relu_(self.bn2(self.conv2(low_level))))
