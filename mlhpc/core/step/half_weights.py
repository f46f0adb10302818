"""16-bit copies of weights, refreshed by one kernel. Autocast takes two for each weight, one in either direction."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import nn

from mlhpc.core.distributed.device import Hardware, autocast_type


class HalfWeights:
    """Stands in for the `weight` of each layer during the forward pass. The gradients then arrive at the copies."""

    def __init__(self, layers: Sequence[nn.Module], hardware: Hardware) -> None:
        with hardware.autocast():
            dtype = autocast_type(hardware.device)
        self._layers = layers if dtype else []
        self._weights = [layer.get_parameter("weight") for layer in self._layers]
        self._copies = [nn.Parameter(torch.empty_like(weight, dtype=dtype)) for weight in self._weights]

    def __len__(self) -> int:
        return len(self._copies)

    def substituted(self, parameters: Sequence[nn.Parameter]) -> list[nn.Parameter]:
        """Return the parameters, with its copy in place of each that has one."""
        copies = dict(zip(self._weights, self._copies, strict=True))
        return [copies.get(parameter, parameter) for parameter in parameters]

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        if self._copies:
            with torch.no_grad():
                torch._foreach_copy_(self._copies, self._weights)  # type: ignore[arg-type]
        self._install(self._copies)
        try:
            yield
        finally:
            self._install(self._weights)

    def _install(self, weights: Sequence[nn.Parameter]) -> None:
        for layer, weight in zip(self._layers, weights, strict=True):
            layer._parameters["weight"] = weight
