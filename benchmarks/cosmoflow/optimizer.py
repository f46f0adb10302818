"""SGD as Keras has it. PyTorch's keeps the rate out of the momentum, which differs as soon as the rate changes."""

from typing import Any

import torch


class KerasSGD(torch.optim.Optimizer):
    """v <- momentum v - lr (gradient + weight_decay w), then w <- w + v."""

    _step_supports_amp_scaling = True  # the fused kernel does nothing while `found_inf` is 1
    found_inf: torch.Tensor | None = None

    def __init__(self, groups: list[dict[str, Any]], momentum: float) -> None:
        super().__init__(groups, {"lr": 0.0, "momentum": momentum, "weight_decay": 0.0})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            if not weights:
                continue
            for weight in weights:
                if not self.state[weight]:
                    self.state[weight]["velocity"] = torch.zeros_like(weight)
            changes = [weight.grad for weight in weights]  # the gradients are overwritten
            if group["weight_decay"]:
                torch._foreach_add_(changes, weights, alpha=group["weight_decay"])
            torch._foreach_mul_(changes, -group["lr"])  # in a graph the rate is a tensor
            # With the rate inside the gradient, PyTorch's SGD at a rate of -1 is Keras's.
            torch._fused_sgd_(
                weights,
                changes,
                [self.state[weight]["velocity"] for weight in weights] if group["momentum"] else [],
                weight_decay=0.0,
                momentum=group["momentum"],
                lr=-1.0,
                dampening=0.0,
                nesterov=False,
                maximize=False,
                is_first_step=False,
                found_inf=self.found_inf,
            )
