"""DeepCAM in eager float32 PyTorch, layer by layer, over a dictionary of weights under the reference's names."""

from collections.abc import Callable
from pathlib import Path

import h5py
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as f

_FREQUENCIES = (0.986267818390377, 0.0004578708870701058, 0.01327431072255291)


def loader(root: Path) -> Callable[[Path], list[Tensor]]:
    """Return a function that reads a file into a batch of one."""
    channels = list(range(16))
    with h5py.File(root / "stats.h5") as file:
        shift, high = (file["climate"][name][channels].reshape(-1, 1, 1) for name in ("minval", "maxval"))
    scale = 1 / (high - shift)

    def load(path: Path) -> list[Tensor]:
        with h5py.File(path) as file:
            fields, labels = file["climate/data"][..., channels], file["climate/labels_0"][...].astype(np.int64)
        return torch.utils.data.default_collate([(scale * (fields.transpose(2, 0, 1) - shift), labels)])

    return load


class PlainDeepLab:
    def __init__(self, weights: dict[str, Tensor], training: bool = True) -> None:
        self.w, self.training = (
            {name: value.clone(memory_format=torch.contiguous_format) for name, value in weights.items()},
            training,
        )
        self.parameters = {
            name: value.requires_grad_()
            for name, value in self.w.items()
            if ".running" not in name and "tracked" not in name
        }

    def conv(self, x: Tensor, name: str, stride: int = 1, dilation: int = 1) -> Tensor:
        weight = self.w[f"{name}.weight"]
        padding, groups = dilation * (weight.shape[2] // 2), x.shape[1] // weight.shape[1]
        return f.conv2d(x, weight, self.w.get(f"{name}.bias"), stride, padding, dilation, groups)

    def separable(self, x: Tensor, name: str, stride: int = 1, dilation: int = 1) -> Tensor:
        return self.conv(self.conv(x, f"{name}.conv1", stride, dilation), f"{name}.pointwise")

    def transposed(self, x: Tensor, name: str) -> Tensor:
        return f.conv_transpose2d(x, self.w[f"{name}.weight"], None, 2, 1, 1)

    def norm(self, x: Tensor, name: str) -> Tensor:
        parts = (self.w[f"{name}.bn.{part}"] for part in ("running_mean", "running_var", "weight", "bias"))
        return f.batch_norm(x, *parts, training=self.training)

    def block(self, x: Tensor, number: int) -> Tensor:
        name = f"xception_features.block{number}"
        main = self.norm(self.separable(x, f"{name}.rep.0"), f"{name}.rep.1").relu_()
        main = self.norm(self.separable(main, f"{name}.rep.3"), f"{name}.rep.4")
        if 4 <= number < 20:
            return self.norm(self.separable(main.relu_(), f"{name}.rep.6"), f"{name}.rep.7").add_(x).relu_()
        stride = 2 if number < 4 else 1
        main = self.separable(main, f"{name}.rep.5", stride)
        main += self.norm(self.conv(x, f"{name}.skip", stride), f"{name}.skipbn")
        return main.relu_() if number < 4 else main

    def __call__(self, x: Tensor) -> Tensor:
        for number in (1, 2):
            x = self.conv(x, f"xception_features.conv{number}", stride=3 - number)
            x = self.norm(x, f"xception_features.bn{number}").relu_()
        x = early = self.block(x, 1)
        for number in range(2, 21):
            x = self.block(x, number)
        for number in (3, 4, 5):
            x = self.separable(x, f"xception_features.conv{number}", dilation=2)
            x = self.norm(x, f"xception_features.bn{number}").relu_()

        branches = []
        for number, rate in enumerate((1, 6, 12, 18), 1):
            branch = self.conv(x, f"bottleneck.aspp{number}.atrous_convolution", dilation=rate)
            branches.append(self.norm(branch, f"bottleneck.aspp{number}.bn").relu_())
        pool = "bottleneck.global_avg_pool.global_average_pool"
        pooled = (
            self.w[f"{pool}.2.weights"] * self.conv(f.adaptive_avg_pool2d(x, 1), f"{pool}.1") + self.w[f"{pool}.2.bias"]
        )
        x = torch.cat([*branches, pooled.relu_().repeat(1, 1, *x.shape[2:])], 1)
        x = self.norm(self.conv(x, "bottleneck.conv"), "bottleneck.bn").relu_()

        for index in (0, 3):
            x = self.norm(self.transposed(x, f"upsample.deconv1.{index}"), f"upsample.deconv1.{index + 1}").relu_()
        x = torch.cat([x, self.norm(self.conv(early, "conv2"), "bn2").relu_()], 1)
        for index in (0, 3):
            x = self.norm(self.conv(x, f"upsample.conv1.{index}"), f"upsample.conv1.{index + 1}").relu_()
        x = self.transposed(self.conv(x, "upsample.conv1.6"), "upsample.deconv2.0")
        return self.transposed(self.norm(x, "upsample.deconv2.1").relu_(), "upsample.last_deconv.0")

    def loss(self, inputs: Tensor, labels: Tensor) -> Tensor:
        weights = torch.tensor(_FREQUENCIES, device=inputs.device) ** -0.125
        return f.cross_entropy(self(inputs), labels, weights, reduction="none").mean()
