"""The factor by which the loss is multiplied before the backward pass, and its removal from the gradients."""

from typing import Any

import torch
from torch import Tensor

from mlhpc.core.config.settings import Batching
from mlhpc.core.distributed.device import Hardware

_GROWTH, _BACKOFF, _GROWTH_INTERVAL = 2.0, 0.5, 2000  # as in torch's GradScaler


class LossScaler:
    """Divides the summed loss by the global batch size. That is all that float32 and bfloat16 need."""

    def __init__(self, batching: Batching, hardware: Hardware) -> None:
        self._may_read_back = not (hardware.on_gpu or hardware.graphs)
        self._global_size = batching.effective
        self.factor = torch.tensor(1 / batching.effective, device=hardware.device)

    def unscale(self, gradients: list[Tensor], count: Tensor, overflowed: Tensor) -> None:
        """Turn the summed gradients of `count` samples into their mean."""
        if self._may_read_back and count.item() == self._global_size:  # as it mostly is, which saves a pass
            return
        if gradients:
            torch._foreach_mul_(gradients, self._global_size / count.clamp(min=1))

    def state(self) -> dict[str, Any]:
        return {}

    def restore(self, state: dict[str, Any]) -> None:
        pass


class DynamicLossScaler(LossScaler):
    """Keeps float16 gradients in range. Its state lives on the device, and no step reads it back.

    The loss is divided only by the rank's own batch size, so that gradients underflow no sooner on many ranks than on
    one. The rest of the division is done in float32, after the all-reduce.
    """

    def __init__(self, batching: Batching, hardware: Hardware, initial_scale: float) -> None:
        super().__init__(batching, hardware)
        self.factor.fill_(initial_scale / batching.size)
        self._clean_updates = torch.zeros((), dtype=torch.int32, device=hardware.device)

    def unscale(self, gradients: list[Tensor], count: Tensor, overflowed: Tensor) -> None:
        """Also set `overflowed` to 1 if a gradient is not finite, and adapt the factor.

        An overflow on one rank is in every rank's sum, so all decide alike.
        """
        inverse = (self.factor * count.clamp(min=1)).reciprocal_()
        torch._amp_foreach_non_finite_check_and_unscale_(gradients, overflowed, inverse)
        torch._amp_update_scale_(self.factor, self._clean_updates, overflowed, _GROWTH, _BACKOFF, _GROWTH_INTERVAL)

    def state(self) -> dict[str, Any]:
        """Return the state under GradScaler's keys. Its `scale` is that of the mean over the global batch."""
        return {"scale": self.factor.item() * self._global_size, "_growth_tracker": self._clean_updates.item()}

    def restore(self, state: dict[str, Any]) -> None:
        if state:
            self.factor.fill_(state["scale"] / self._global_size)
            self._clean_updates.fill_(state["_growth_tracker"])
