"""Driving any torch optimiser: the rates of its groups, skipping an update, and restoring its state."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, optim

# These say how an optimiser is implemented, which belongs to this device and not to the one that saved its state.
_OWN_KEYS = ("params", "lr", "fused", "foreach", "capturable")


class OptimizerDriver:
    """Drives an optimiser. With `on_device`, an update can be skipped or captured without a host sync."""

    def __init__(self, optimizer: optim.Optimizer, on_device: bool, named_rates: Sequence[float]) -> None:
        self.optimizer, self._ratios = optimizer, _rate_ratios(optimizer, named_rates)
        if on_device and type(optimizer) in (optim.Adam, optim.AdamW, optim.SGD):
            self.skips_on_device = _fuse(optimizer)
        else:  # GradScaler's protocol: the optimiser's kernels do nothing while its `found_inf` is 1
            self.skips_on_device = on_device and getattr(optimizer, "_step_supports_amp_scaling", False)

    def set_rate(self, rate: float | Tensor) -> None:
        for group, ratio in zip(self.optimizer.param_groups, self._ratios, strict=True):
            group["lr"] = rate if ratio == 1 else rate * ratio

    def step(self, skip: Tensor | None) -> None:
        """Update the weights, unless `skip` is 1. Only an optimiser that cannot skip by itself makes the host wait."""
        if self.skips_on_device:
            vars(self.optimizer).update(grad_scale=None, found_inf=skip)
        elif skip is not None and skip.item():
            return
        self.optimizer.step()

    def restore(self, state: dict[str, Any]) -> None:
        groups = [
            {**own, **{key: value for key, value in saved.items() if key not in _OWN_KEYS}}
            for own, saved in zip(self.optimizer.state_dict()["param_groups"], state["param_groups"], strict=True)
        ]
        self.optimizer.load_state_dict({"state": state["state"], "param_groups": groups})
        for parameter, moments in self.optimizer.state.items():
            for name, value in moments.items():
                # Fused kernels walk memory in order, so moments need their parameter's layout.
                if isinstance(value, Tensor) and value.shape == parameter.shape and value.dim():
                    moments[name] = torch.empty_like(parameter).copy_(value)
        _start_momenta(self.optimizer)


def _rate_ratios(optimizer: optim.Optimizer, named_rates: Sequence[float]) -> list[float]:
    """Return each group's rate over that of the group which follows the schedule.

    That is one which names no rate itself, or else one which has a rate of the settings, or else the fastest. The
    first two hold the very same object, which a rate that is only equal by chance does not.
    """
    rates = [group.get("lr") or 0 for group in optimizer.param_groups]
    bases = (base for base in (optimizer.defaults.get("lr"), *named_rates) if any(rate is base for rate in rates))
    base = next(filter(None, bases), max(rates))
    return [float(rate / base) if base else 1.0 for rate in rates]


def _fuse(optimizer: optim.Optimizer) -> bool:
    """Switch torch's Adam, AdamW or SGD to its fused kernel, where that does the same. Return whether it did."""
    groups = optimizer.param_groups
    if any(group.get("dampening") for group in groups):
        return False
    if any(parameter.dtype != torch.float32 for group in groups for parameter in group["params"]):
        return False
    for group in groups:
        group.update(fused=True, foreach=False)
    _start_momenta(optimizer)
    return True


def _start_momenta(optimizer: optim.Optimizer) -> None:
    """Give fused SGD its momenta. If its first step were skipped, it would go on with unset memory."""
    for group in optimizer.param_groups:
        if isinstance(optimizer, optim.SGD) and group["fused"] and group["momentum"] and not group["dampening"]:
            for parameter in group["params"]:
                optimizer.state[parameter].setdefault("momentum_buffer", torch.zeros_like(parameter))
