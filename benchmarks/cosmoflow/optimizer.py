"""SGD as Keras has it. PyTorch's keeps the rate out of the momentum, which differs as soon as the rate changes."""

from typing import Any

import torch


class KerasSGD(torch.optim.Optimizer):
    """v <- momentum v - lr (gradient + weight_decay w), then w <- w + v."""

    def __init__(self, groups: list[dict[str, Any]], momentum: float) -> None:
        super().__init__(groups, {"lr": 0.0, "momentum": momentum, "weight_decay": 0.0})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights = group["params"]
            for weight in weights:
                if not self.state[weight]:
                    self.state[weight]["velocity"] = torch.zeros_like(weight)
            velocities = [self.state[weight]["velocity"] for weight in weights]
            changes = [weight.grad for weight in weights]  # the gradients are spent
            if group["weight_decay"]:
                torch._foreach_add_(changes, weights, alpha=group["weight_decay"])
            torch._foreach_mul_(changes, group["lr"])  # in a CUDA graph the rate is a tensor
            torch._foreach_mul_(velocities, group["momentum"])
            torch._foreach_sub_(velocities, changes)
            torch._foreach_add_(weights, velocities)
